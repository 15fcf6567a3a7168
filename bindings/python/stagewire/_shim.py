"""Finds or compiles the C++ shim for the installed torch, and loads it.

PyTorch's C++ interface has no stable ABI. A shim built for another version can load and then
misread tensors, so everything that it depends on goes into its file's name.
"""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

from stagewire._errors import BuildError
from stagewire._names import SHIM_MODULE

_PACKAGE = Path(__file__).parent
_LIBRARY = _PACKAGE / "lib" / "libstagewire.so"
_SHARED = _PACKAGE / "compiled"  # every user of the package looks here first
_FLAGS = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-shared", "-s"]


def _chosen_cache() -> Path | None:
    chosen = os.environ.get("STAGEWIRE_CACHE_DIR", "").strip()
    if chosen.lower() in ("0", "1", "off", "on", "no", "yes", "false", "true"):
        raise BuildError(f"STAGEWIRE_CACHE_DIR is {chosen!r}, but must be a directory")
    return Path(chosen).expanduser().absolute() if chosen else None


def _caches() -> list[Path]:
    """The user's own directory, unless this user has no home."""
    if chosen := _chosen_cache():
        return [chosen]
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    with contextlib.suppress(RuntimeError):
        return [Path(base).expanduser() / "stagewire"]
    return []


def _sources() -> list[Path]:
    return sorted([*(_PACKAGE / "shim").glob("*.?pp"), _PACKAGE / "include" / "stagewire.h"])


def _file_name() -> str:
    build = (
        torch.__version__,
        torch.version.git_version,
        torch.version.cuda,
        torch.version.hip,
        torch.version.debug,
        torch.compiled_with_cxx11_abi(),
        sysconfig.get_config_var("SOABI"),
        _FLAGS,
    )
    digest = hashlib.sha256(repr(build).encode())
    for source in _sources():
        digest.update(source.read_bytes())
    return f"shim-torch{torch.__version__}-{digest.hexdigest()[:16]}.so"


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def _missing_tool() -> str | None:
    """What compiling needs and this machine lacks, and how to get it."""
    if not shutil.which(_compiler()[0]):
        return (
            f"a C++20 compiler is needed, and {_compiler()[0]!r} was not found. Install g++, or "
            "name a compiler in CXX."
        )
    headers = sysconfig.get_path("include")
    if not os.path.exists(f"{headers}/Python.h"):
        return (
            f"Python.h is not in {headers}. Install this Python's headers (python3-dev on Debian "
            "and Ubuntu)."
        )
    return None


def include_directories() -> list[Path]:
    python_headers = Path(sysconfig.get_path("include"))
    torch_headers = Path(torch.__file__).parent / "include"
    directories = [torch_headers, torch_headers / "torch/csrc/api/include", python_headers]
    if not (torch_headers / "pybind11").exists():  # conda-forge packages it separately
        directories.append(Path(sys.prefix) / "include")
    return directories


def _compile(output: Path) -> None:
    command = [
        *_compiler(),
        *_FLAGS,
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{directory}" for directory in include_directories()),
        *(f"-I{_PACKAGE / folder}" for folder in ("include", "shim")),
        *("-x", "c++", "-", "-o", str(output)),
        *(f"-L{directory}" for directory in (_LIBRARY.parent, Path(torch.__file__).parent / "lib")),
        *("-lstagewire", "-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]
    print(f"stagewire: compiling its shim for torch {torch.__version__}, once", file=sys.stderr)
    # One translation unit: nearly all the time goes to torch's headers.
    unit = "".join(f'#include "{path.name}"\n' for path in _sources() if path.suffix == ".cpp")
    result = subprocess.run(
        command, input=unit, capture_output=True, text=True, errors="replace", cwd=output.parent
    )
    if result.returncode != 0:
        raise BuildError(f"compiling the shim failed:\n{shlex.join(command)}\n{result.stderr}")


def _publish(path: Path, make: Callable[[Path], object]) -> None:
    """Has one of the processes that ask make the file, which appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The kernel drops the lock with its holder, so a killed build blocks nobody.
    with path.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.access(path, os.R_OK):
            return
        prefix = f"draft-{path.stem}-"
        for abandoned in path.parent.glob(f"{prefix}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as scratch:
            temporary = Path(scratch) / path.name
            make(temporary)
            if path.parent == _SHARED:
                _add_to_package(temporary, path)
            temporary.replace(path)


def _add_to_package(temporary: Path, path: Path) -> None:
    """Whoever can read the package can read this, whatever the umask, and pip uninstalls it."""
    shutil.copymode(_LIBRARY, temporary)
    if _SHARED.stat().st_uid == os.geteuid():
        shutil.copymode(_PACKAGE, _SHARED)
    site = _PACKAGE.parent
    for record in site.glob("stagewire-*.dist-info/RECORD"):
        with record.open("a") as file:
            for added in path, path.with_suffix(".lock"):
                file.write(f"{added.relative_to(site)},,\n")


def _describe(directory: Path) -> str:
    with contextlib.suppress(OSError):
        names = [path.name.removeprefix("shim-torch") for path in directory.glob("shim-torch*.so")]
        if versions := sorted({name.rpartition("-")[0] for name in names}):
            return f"{directory} (which has other builds, for torch {', '.join(versions)})"
    return str(directory)


def _none_fits(name: str, obstacle: str) -> BuildError:
    places = " or ".join(map(_describe, [_SHARED, *_caches()]))
    python = sysconfig.get_python_version()
    return BuildError(
        f"no shim for torch {torch.__version__} on Python {python} ({name}) is in {places}, and "
        f"none can be compiled: {obstacle} Or run `stagewire build` when you make this "
        "environment, or install a wheel that `./dev wheel` made for this torch and Python."
    )


def build() -> Path:
    """Return the compiled shim's path, compiling it if there is none."""
    name = _file_name()
    for directory in _SHARED, *_caches():
        if os.access(directory / name, os.R_OK):
            return directory / name
    if missing := _missing_tool():
        raise _none_fits(name, missing)
    refusals = []
    for directory in _caches() if _chosen_cache() else [*_caches(), _SHARED]:
        try:
            _publish(directory / name, _compile)
            return directory / name
        except OSError as error:
            refusals.append(f"{directory} ({error.strerror})")
    advice = "Name a writable directory in STAGEWIRE_CACHE_DIR."
    raise _none_fits(name, f"cannot write to {' or '.join(refusals)}. {advice}")


def store() -> Path:
    """As build(), but leave the shim in STAGEWIRE_CACHE_DIR, or else beside the package."""
    built = build()
    path = (_chosen_cache() or _SHARED) / built.name
    try:
        if not os.access(path, os.R_OK):
            _publish(path, functools.partial(shutil.copy, built))
    except OSError as error:
        refusal = f"cannot write to {path.parent} ({error.strerror})"
        if _chosen_cache():
            raise BuildError(f"{refusal}, which STAGEWIRE_CACHE_DIR names") from None
        print(f"stagewire: {refusal}, so other users will not find this shim", file=sys.stderr)
        return built
    return path


@functools.cache
def load() -> ModuleType:
    spec = importlib.util.spec_from_file_location(SHIM_MODULE, build())
    assert spec
    assert spec.loader
    # Loaded first, so that the cached shim need not know where the package is installed.
    ctypes.CDLL(str(_LIBRARY))
    shim = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(shim)
    sys.modules[SHIM_MODULE] = shim
    return shim

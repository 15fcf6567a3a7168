"""Installing outside the checkout."""

import shutil
import sys
import zipfile

import pytest
from harness import ROOT, run
from stagewire import _shim

# ./dev has installed an optimised build. This takes a fifth of its time.
QUICKLY = {"SKBUILD_CMAKE_BUILD_TYPE": "Debug"}


@pytest.fixture
def repository(tmp_path_factory):
    """A git repository of the sources as they are now."""
    copy = tmp_path_factory.mktemp("repository")
    for name in ("backend", "bindings", "c_api"):
        shutil.copytree(ROOT / name, copy / name)
    for name in (".gitignore", "CMakeLists.txt", "LICENSE", "README.md", "dev", "pyproject.toml"):
        shutil.copy(ROOT / name, copy)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *command, cwd=copy)
    return copy


@pytest.fixture
def cache(tmp_path):
    """Settings under which the user's cache has the shim, so that no test compiles it again."""
    directory = tmp_path / "cache" / "stagewire"
    directory.mkdir(parents=True)
    shutil.copy(_shim.build(), directory)
    return {"XDG_CACHE_HOME": str(directory.parent), "STAGEWIRE_CACHE_DIR": ""}


def install(site, *arguments):
    pip = sys.executable, "-m", "pip"
    run(*pip, "install", "--no-deps", "--target", site, *arguments, environment=QUICKLY)


def check_the_demo(site, settings):
    options = {"environment": {"PYTHONPATH": str(site)} | settings, "cwd": site.parent}
    where = run(sys.executable, "-c", "import stagewire; print(stagewire.__file__)", **options)
    assert where.stdout.startswith(str(site))
    demo = run(site / "bin" / "stagewire", "demo", "--device=cpu", "--steps=3", **options)
    assert "tokens per second" in demo.stdout


def test_the_demo_runs_from_a_git_url(repository, tmp_path, cache):
    install(tmp_path / "site", "--no-build-isolation", f"git+{repository.as_uri()}")
    check_the_demo(tmp_path / "site", cache)


@pytest.mark.exhaustive  # it installs the tools for wheels into a new environment
def test_the_demo_runs_from_a_manylinux_wheel_with_no_compiler_and_no_home(
    repository, tmp_path, cache
):
    tools = {"PYTHON": sys.executable, "STAGEWIRE_VENV": str(tmp_path / "tools"), "PYTHONPATH": ""}
    run(repository / "dev", "wheel", sys.executable, environment=QUICKLY | cache | tools)
    (wheel,) = repository.glob("dist/stagewire-*-py3-none-manylinux*.whl")
    files = [name for name in zipfile.ZipFile(wheel).namelist() if not name.endswith("/")]
    assert [name for name in files if "compiled/" in name or ".libs" in name] == [
        f"stagewire/compiled/{_shim.build().name}"
    ]
    install(tmp_path / "site", wheel)
    bare = {"HOME": "/proc/nowhere", "XDG_CACHE_HOME": "", "STAGEWIRE_CACHE_DIR": "", "CXX": "none"}
    check_the_demo(tmp_path / "site", bare)


def test_importing_torch_registers_the_name_and_loads_nothing_else():
    probe = (
        "import sys, torch;"
        "print(torch.distributed.Backend.STAGEWIRE, 'stagewire._shim' in sys.modules)"
    )
    assert run(sys.executable, "-c", probe).stdout.split() == ["stagewire", "False"]

"""Takes the headers of CUDA, NCCL and NVML from NVIDIA's wheels, and prints their folder."""

import fcntl
import hashlib
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

CACHE = Path(__file__).resolve().parents[2] / "build" / "sim"
PACKAGES = [
    "nvidia-cuda-runtime==13.2.86",
    "nvidia-cuda-crt==13.2.86",
    "nvidia-nccl-cu13==2.32.3",
    "nvidia-nvml-dev==13.2.86",
]


def cached(name, key, make):
    """A path that `make(draft)` fills once for each key, however many processes ask at once."""
    path = CACHE / f"{name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with (CACHE / f"{name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                with tempfile.TemporaryDirectory(prefix="draft-", dir=CACHE) as drafts:
                    draft = Path(drafts) / name
                    draft.mkdir()
                    make(draft)
                    draft.rename(path)
    return path


def _download(folder):
    wheels = folder.parent
    pip = sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"
    command = *pip, "download", "--no-deps", "--only-binary=:all:", "--dest", wheels, *PACKAGES
    subprocess.run(command, check=True, stdout=sys.stderr)
    for path in wheels.glob("*.whl"):
        with zipfile.ZipFile(path) as wheel:
            for member in wheel.infolist():
                member.filename = member.filename.partition("/include/")[2]
                if member.filename:
                    wheel.extract(member, folder)
    # nccl.h includes these and uses nothing in them. The real ones need another package.
    for name in ("cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h"):
        (folder / name).write_text("")


def folder():
    return cached("headers", PACKAGES, _download)


if __name__ == "__main__":
    print(folder())

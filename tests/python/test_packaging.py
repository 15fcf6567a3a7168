"""Installing outside the checkout, and the documented examples."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT, run, torchrun

EXAMPLES = ROOT / "docs" / "examples"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the sources as they are now."""
    copy = tmp_path_factory.mktemp("repository")
    for name in ("backend", "bindings", "c_api"):
        shutil.copytree(ROOT / name, copy / name)
    for name in (".gitignore", "CMakeLists.txt", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, copy)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *command, cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installation(repository, tmp_path, source):
    pip = sys.executable, "-m", "pip"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        (requirement,) = tmp_path.glob("stagewire-*-py3-none-linux_*.whl")
    else:
        requirement = f"git+{repository.as_uri()}"
    site = tmp_path / "site"
    run(*pip, "install", "--no-deps", "--target", site, requirement)
    options = {"environment": {"PYTHONPATH": str(site)}, "cwd": tmp_path}
    where = run(sys.executable, "-c", "import stagewire; print(stagewire.__file__)", **options)
    assert where.stdout.startswith(str(site))
    demo = run(site / "bin" / "stagewire", "demo", "--device=cpu", "--steps=3", **options)
    assert "tokens per second" in demo.stdout


def test_importing_torch_registers_the_name_and_loads_nothing_else():
    probe = (
        "import sys, torch;"
        "print(torch.distributed.Backend.STAGEWIRE, 'stagewire._shim' in sys.modules)"
    )
    assert run(sys.executable, "-c", probe).stdout.split() == ["stagewire", "False"]


def test_a_c_program_builds_against_the_installed_library(tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    run("cmake", "-S", ROOT, "-B", build, "-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_INSTALL_LIBDIR=lib")
    run("cmake", "--build", build, "--parallel", 2)
    run("cmake", "--install", build, "--prefix", prefix)

    run("cmake", "-S", EXAMPLES, "-B", tmp_path / "user", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "user")
    search_path = {"PKG_CONFIG_PATH": str(prefix / "lib" / "pkgconfig")}
    flags = run(
        "pkg-config", "--cflags", "--libs", "stagewire", environment=search_path
    ).stdout.split()
    run(
        "cc",
        "-std=c11",
        "-pedantic-errors",
        EXAMPLES / "ping_pong.c",
        *flags,
        "-o",
        tmp_path / "by_hand",
    )

    def play(rank):
        program = [tmp_path / "user" / "ping_pong", tmp_path / "by_hand"][rank]
        return run(
            program, tmp_path, rank, environment={"LD_LIBRARY_PATH": str(prefix / "lib")}
        ).stdout

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(play, range(2))) == [
            f"rank {rank} counted to 10\n" for rank in range(2)
        ]


def test_the_python_example():
    output = torchrun(2, EXAMPLES / "two_stages.py").stdout
    assert "rank 1 received [0.0, 1.0, 2.0, 3.0]" in output
    assert "could not receive float16[4] from rank 0 with tag 7: rank 0 sent float32[4]" in output

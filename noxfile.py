"""Every task that a contributor or CI runs: `python3 noxfile.py -s NAME`, or `nox -s NAME`."""

import ctypes
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PACKAGES = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))
NOX = "nox>=2025.2.9"
TORCH = "2.13.0"
CUDA_TORCHES = ["2.6.0", "2.10.0", TORCH, "2.14.1"]
NO_GPU = "tests-cuda needs an NVIDIA GPU, and found none. `-s tests` runs the suites on the CPU."


def has_gpu() -> bool:
    """Ask the driver itself, since no torch is installed yet."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    started = driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0
    return bool(started and count.value)


def run_with_own_nox() -> int:
    """Install nox into `.nox/`, unless it is there already, and run this file again with it."""
    if any(argument.startswith("tests-cuda") for argument in sys.argv) and not has_gpu():
        sys.exit(NO_GPU)
    home = ROOT / ".nox" / "_nox"
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists() or subprocess.call([python, "-c", "import nox"]) != 0:
        subprocess.check_call([sys.executable, "-m", "venv", "--clear", home])
        subprocess.check_call([python, "-m", "pip", "install", "--quiet", NOX])
    return subprocess.call([python, __file__, *sys.argv[1:]])


if __name__ == "__main__" and importlib.util.find_spec("nox") is None:
    sys.exit(run_with_own_nox())

import nox  # noqa: E402

nox.needs_version = NOX.removeprefix("nox")
nox.options.default_venv_backend = "virtualenv"  # uv would ignore pip's settings and local wheels.
nox.options.reuse_venv = "yes"


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(nox.project.load_toml(ROOT / "pyproject.toml"), name)


def install(session: nox.Session, group_name: str, torch: str = f"torch=={TORCH}") -> None:
    """Install the packages and a dependency group; with `--no-venv`, use the checkout as it is."""
    if session.venv_backend == "none":
        paths = [*(str(package / "src") for package in PACKAGES), os.environ.get("PYTHONPATH")]
        session.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        return
    session.install(torch)  # First and alone, so that nothing else picks another build.
    session.install(*group(group_name), *(f"--editable={package}" for package in PACKAGES))


@nox.session
def tests(session: nox.Session) -> None:
    """Run every suite on the CPU. Arguments after `--` go to pytest."""
    install(session, "test")
    session.run("python", "-m", "pytest", *session.posargs)


@nox.session(name="tests-cuda", default=False)
@nox.parametrize("torch", ["installed"] if "--no-venv" in sys.argv else CUDA_TORCHES)
def tests_cuda(session: nox.Session, torch: str) -> None:
    """Run every suite on the GPU, with the tests that only a GPU can run."""
    if not has_gpu():
        session.error(NO_GPU)
    install(session, "test", f"torch==={torch}")  # `==` would also accept a `+cpu` build.
    session.run("python", "-m", "pytest", "--device=cuda", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check the style and format of all code."""
    session.install(*group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def typecheck(session: nox.Session) -> None:
    """Check the source with mypy in strict mode."""
    install(session, "typecheck")
    session.run("python", "-m", "mypy")


@nox.session(default=False)
def bench(session: nox.Session) -> None:
    """Measure against the peers. Arguments after `--` select scripts by a part of their path."""
    install(session, "bench")
    for script in sorted(ROOT.glob("packages/*/benchmarks/bench_*.py")):
        path = script.relative_to(ROOT).as_posix()
        if any(word in path for word in session.posargs or [""]):
            session.run("python", path)


@nox.session(default=False)
def demo(session: nox.Session) -> None:
    """Kill a training run twice, and show that it ends with the same bits."""
    install(session, "demo")
    session.run("python", "docs/examples/demo.py")


if __name__ == "__main__":
    os.chdir(ROOT)
    nox.main()

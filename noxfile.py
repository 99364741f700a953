"""Every task that a contributor or CI runs: `python3 noxfile.py -s NAME`, or `nox -s NAME`."""

import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PACKAGES = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))
NOX = "nox>=2025.2.9"
TORCH = "2.13.0"
RELEASED = "e9b777a"  # The latest release. `api` compares with it.
# Python and torch. The first entry also has every dependency at its declared floor.
MATRIX = [("3.10", "2.6"), ("3.11", "2.10"), ("3.12", "2.13"), ("3.13", "2.14")]
CUDA_TORCHES = ["2.6.0", "2.10.0", TORCH, "2.14.1"]
# These test the repository, its packaging and its demo. One version of torch is enough for them.
REPOSITORY_TESTS = [
    f"tests-integration/test_{n}.py" for n in ("commands", "installs", "repository")
]
# These need no fork, no POSIX signal and no /proc.
PORTABLE_TESTS = [
    *(f"packages/ckptio/tests/format/test_{name}.py" for name in ("damage", "format", "partial")),
    "packages/ckptio/tests/training/test_rng.py",
    *(f"packages/statecache/tests/test_{name}.py" for name in ("cacher", "restore")),
    "packages/depcheck",
    "packages/schedcb",
    *(f"tests-integration/test_stored_{name}.py" for name in ("ckptio", "schedcb")),
]
SERVERS = ROOT / ".nox" / "_servers"
ON_THE_CPU = "--device=cpu"
SIMULATED = "--device=simulated"
SIMULATION = ROOT / ".nox" / "_simulated"
SIMULATED_TORCH = "2.14.1"
NO_GPU = (
    "tests-cuda needs an NVIDIA GPU, and found none. `-s tests` runs the suites on the CPU, and "
    f"`-- {SIMULATED}` runs this session on a simulated GPU."
)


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
    wants_gpu = any(argument.startswith("tests-cuda") for argument in sys.argv)
    if wants_gpu and {ON_THE_CPU, SIMULATED}.isdisjoint(sys.argv) and not has_gpu():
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
nox.options.error_on_missing_interpreters = True


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(nox.project.load_toml(ROOT / "pyproject.toml"), name)


def floors() -> list[str]:
    """Return a pin of each dependency and extra to the oldest version that a package allows."""
    pins = set()
    for package in PACKAGES:
        project = nox.project.load_toml(package / "pyproject.toml")["project"]
        for requirements in (
            project["dependencies"],
            *project.get("optional-dependencies", {}).values(),
        ):
            for requirement in requirements:
                if floor := re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", requirement):
                    pins.add(f"{floor[1]}=={floor[2]}")
    return sorted(pins | {f"pytorch-{pin}" for pin in pins if pin.startswith("lightning==")})


def use_checkout(session: nox.Session) -> None:
    """Make the packages importable without installing them."""
    paths = [*(str(package / "src") for package in PACKAGES), os.environ.get("PYTHONPATH")]
    session.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def install(
    session: nox.Session, group_name: str, torch: str = f"torch=={TORCH}", *options: str
) -> None:
    """Install the packages and a dependency group; with `--no-venv`, use the checkout as it is."""
    if session.venv_backend == "none":
        use_checkout(session)
        return
    session.env["PYTHONDONTWRITEBYTECODE"] = ""  # Cache bytecode, since pip skips compiling it.
    session.install(torch)  # First and alone, so that nothing else picks another build.
    editables = (f"--editable={package}" for package in PACKAGES)
    # Name torch again, or a dependency that wants a newer one would replace it.
    session.install(torch, "--no-compile", *options, *group(group_name), *editables)
    if group_name.startswith("test"):
        # The parts that are tested need no torchvision, which may not fit torch.
        session.install("--no-compile", "--no-deps", "timm", "litdata")


def simulate_gpus(session: nox.Session) -> None:
    """Put torch's CUDA build, on a simulated runtime, in front of the session's own torch."""
    session.run("python", "-m", "testkit.simulated_cuda.build", SIMULATION, SIMULATED_TORCH)
    for name, folder in ("PYTHONPATH", "python"), ("LD_LIBRARY_PATH", "lib"):
        rest = session.env.get(name) or os.environ.get(name)
        session.env[name] = os.pathsep.join(filter(None, [str(SIMULATION / folder), rest]))


def server_settings() -> dict[str, str]:
    """Return the environment variables that point to what `servers` has installed."""
    settings = {"PATH": os.pathsep.join([str(SERVERS / "bin"), os.environ["PATH"]])}
    if (library := SERVERS / "lib" / "libfuse3.so").exists():
        settings["FUSE_LIBRARY_PATH"] = str(library)
    return settings


def pytest(session: nox.Session, *options: str) -> None:
    """Run pytest with the arguments after `--`, in which a package's name selects its tests."""
    folders = {package.name: f"packages/{package.name}" for package in PACKAGES}
    words = session.posargs
    arguments = [
        word if before in ("-k", "-m") else folders.get(word, word)
        for before, word in zip(["", *words], words, strict=False)
    ]
    # Idle threads spin, and would take the cores from the other workers and the tests' children.
    env = {"OMP_NUM_THREADS": "1", **server_settings()}
    session.run("python", "-m", "pytest", *options, *arguments, env=env)


IN_PARALLEL = "--numprocesses=auto", "--maxprocesses=4", "--dist=loadgroup"
WITHOUT_REPOSITORY = [f"--ignore={path}" for path in REPOSITORY_TESTS]


@nox.session(default=False, venv_backend="none")
def servers(session: nox.Session) -> None:
    """Install MinIO, Azurite and libfuse for the tests of stores and mounts, with micromamba."""
    if (SERVERS / "bin" / "azurite-blob").exists():
        return
    programs = ["minio-server", "nodejs=22", *(["libfuse3"] if sys.platform == "linux" else [])]
    create = "micromamba", "create", "-yq", "-p", SERVERS, "-c", "conda-forge"
    session.run(*create, *programs, external=True)
    npm = "npm", "install", "--global", "--silent", f"--prefix={SERVERS}"
    session.run(*npm, "azurite@3.37.0", env=server_settings(), external=True)


def provide_servers(session: nox.Session) -> None:
    if shutil.which("micromamba"):
        servers(session)
    elif not SERVERS.exists():
        session.warn("Without micromamba there is no MinIO or Azurite, so their tests will skip.")


@nox.session(default=False)
def models(session: nox.Session) -> None:
    """Download GPT-2 into Hugging Face's cache, for the test that takes real weights."""
    session.install("huggingface-hub")
    session.run("hf", "download", "openai-community/gpt2", "config.json", "model.safetensors")


@nox.session
def tests(session: nox.Session) -> None:
    """Run every suite on the CPU. After `--` come a package's name or arguments for pytest."""
    install(session, "test-recent")
    provide_servers(session)
    if SIMULATED in session.posargs:
        simulate_gpus(session)
    pytest(session, *IN_PARALLEL)


@nox.session(default=False, venv_backend="none")
def quick(session: nox.Session) -> None:
    """Run `tests`, in its environment, without those that are marked `slow`."""
    session.notify("tests", ["-m", "not slow", *session.posargs])


@nox.session(name="tests-cpu", default=False, venv_backend="micromamba|virtualenv")
@nox.parametrize("python,torch", MATRIX, ids=[torch for _, torch in MATRIX])
def tests_cpu(session: nox.Session, torch: str) -> None:
    """Run the suites on this version of torch."""
    if session.venv_backend == "micromamba":
        session.conda_install(f"pytorch-cpu={torch}", channel="conda-forge")
    pins = Path(session.create_tmp(), "constraints.txt")
    is_oldest = torch == MATRIX[0][1]
    pins.write_text("\n".join(floors() if is_oldest else []))
    install(
        session, "test" if is_oldest else "test-recent", f"torch=={torch}.*", f"--constraint={pins}"
    )
    pytest(session, *IN_PARALLEL, *WITHOUT_REPOSITORY)


def cuda_torches() -> list[str]:
    if SIMULATED in sys.argv:
        return [SIMULATED_TORCH]
    return ["installed"] if "--no-venv" in sys.argv else CUDA_TORCHES


@nox.session(name="tests-cuda", default=False)
@nox.parametrize("torch", cuda_torches())
def tests_cuda(session: nox.Session, torch: str) -> None:
    """Run the suites on the GPU, with the tests that only a GPU can run."""
    if SIMULATED in session.posargs:
        session.notify("tests", session.posargs)  # Its environment has all else that they need.
        return
    if ON_THE_CPU not in session.posargs and not has_gpu():
        session.error(NO_GPU)
    # `==` would also accept a `+cpu` build.
    install(session, "test" if torch == CUDA_TORCHES[0] else "test-recent", f"torch==={torch}")
    pytest(session, "--device=cuda", *WITHOUT_REPOSITORY)


@nox.session(name="tests-portable", default=False)
def tests_portable(session: nox.Session) -> None:
    """Run the tests that are meant for macOS and Windows too."""
    install(session, "test")
    pytest(session, *PORTABLE_TESTS)


@nox.session
def lint(session: nox.Session) -> None:
    """Check the style and format of all code, and that imports follow the layers."""
    session.install(*group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    use_checkout(session)
    session.run("lint-imports", "--no-cache")


@nox.session
def typecheck(session: nox.Session) -> None:
    """Check the source with mypy in strict mode."""
    install(session, "typecheck")
    session.run("python", "-m", "mypy")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/, and fail on any warning."""
    session.install(*group("docs"))
    session.run("mkdocs", "build", "--strict")


@nox.session(default=False)
def api(session: nox.Session) -> None:
    """Fail if a public API breaks that of the last release, or of the revision after `--`."""
    session.install(*group("api"))
    session.run("python", "tools/compare_api.py", *(session.posargs or [RELEASED]))


@nox.session(default=False)
def build(session: nox.Session) -> None:
    """Build into dist/ the wheel and sdist for the tag after `--`, such as ckptio-v0.1.0."""
    session.install(*group("build"))
    shutil.rmtree(ROOT / "dist", ignore_errors=True)
    session.run("python", "tools/build_release.py", *session.posargs)


@nox.session(default=False)
def release(session: nox.Session) -> None:
    """Build for the tag after `--`, and attach the files to a new GitHub release of it."""
    build(session)
    files = [*ROOT.glob("dist/*.whl"), *ROOT.glob("dist/*.tar.gz")]
    options = "--verify-tag", "--notes-file=dist/notes.md"
    session.run("gh", "release", "create", *session.posargs, *options, *files, external=True)


@nox.session(default=False, venv_backend="micromamba")
def workflows(session: nox.Session) -> None:
    """Check the GitHub workflows with actionlint."""
    session.conda_install("actionlint", channel="conda-forge")
    session.run("actionlint")


@nox.session(default=False)
def bench(session: nox.Session) -> None:
    """Measure against the peers. Arguments after `--` select scripts by a part of their path."""
    install(session, "bench", f"torch==={TORCH}" if has_gpu() else f"torch=={TORCH}")
    provide_servers(session)
    for script in sorted(ROOT.glob("packages/*/benchmarks/bench_*.py")):
        path = script.relative_to(ROOT).as_posix()
        if any(word in path for word in session.posargs or [""]):
            session.run("python", path, env=server_settings())


@nox.session(default=False)
def fuzz(session: nox.Session) -> None:
    """Fuzz ckptio's parsers with atheris, five minutes each. After `--` come libFuzzer's flags."""
    install(session, "fuzz")
    for target in "zip", "pickle", "legacy", "safetensors":
        flags = "-max_total_time=300", *session.posargs
        session.run("python", "tools/fuzz.py", target, session.cache_dir / "corpus", *flags)


@nox.session(default=False)
def demo(session: nox.Session) -> None:
    """Kill a training run and a trial of a sweep, and show that they end with the same bits."""
    install(session, "demo")
    session.run("python", "docs/examples/demo.py", "--sweep")


if __name__ == "__main__":
    os.chdir(ROOT)
    nox.main()

"""Fill a folder with torch's CUDA build and the simulated runtime: `build.py FOLDER TORCH_VERSION`.

A process then runs on the simulation if it has FOLDER/python first in PYTHONPATH, and FOLDER/lib in
LD_LIBRARY_PATH.
"""

import collections
import re
import shutil
import subprocess
import sys
from pathlib import Path

from testkit.simulated_cuda import RUNTIME

_HEADERS = "nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88"
_NVIDIAS_LIBRARY = re.compile(r"NEEDED +(lib(?:cu|nv|nccl)\S+)")
# The others of NVIDIA's symbols carry their library's name as their version.
_UNVERSIONED_SYMBOL = re.compile(r"cu[A-Z]|cusparseLt|p?nccl|nvshmem")
_NVIDIAS_VERSION = re.compile(r"lib(cu|nv)|NVSHMEM")


def build(folder: Path, torch_version: str) -> None:
    if sys.platform != "linux" or not all(map(shutil.which, ("cc", "nm", "objdump"))):
        sys.exit("The simulated GPU needs Linux, with a C compiler (cc) and binutils.")
    _install(folder / "python", f"torch==={torch_version}")  # `==` would also take a CPU build.
    _install(folder / "headers", *_HEADERS)
    _register_kernels(folder / "python")
    torch_libraries = list(folder.glob("python/torch/lib/*.so"))
    _compile(folder, torch_libraries)
    needed = _NVIDIAS_LIBRARY.findall(_output("objdump", "--private-headers", *torch_libraries))
    for name in {*needed, "libcuda.so.1"}:
        (folder / "lib" / name).symlink_to(RUNTIME)


def _install(target: Path, *requirements: str) -> None:
    """Unpack these distributions, without the gigabytes of libraries that they depend on."""
    record = target / "requirements.txt"
    if record.exists() and record.read_text().split() == list(requirements):
        return
    shutil.rmtree(target, ignore_errors=True)
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"
    subprocess.run([*pip, f"--target={target}", *requirements], check=True)
    record.write_text("\n".join(requirements))


def _register_kernels(site: Path) -> None:
    """Have `import torch` load them in any process, as it loads a device's plugin."""
    plugin = site / "simulated_cuda-0.dist-info"
    plugin.mkdir(exist_ok=True)
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: simulated-cuda\nVersion: 0\n")
    entry_point = "simulated_cuda = testkit.simulated_cuda.kernels:install"
    (plugin / "entry_points.txt").write_text(f"[torch.backends]\n{entry_point}\n")


def _compile(folder: Path, torch_libraries: list[Path]) -> None:
    """Build one library that has every symbol of NVIDIA's that torch needs."""
    by_version = collections.defaultdict(set)
    for symbol in _output("nm", "--dynamic", "--undefined-only", "-j", *torch_libraries).split():
        name, _, version = symbol.partition("@")
        if _NVIDIAS_VERSION.match(version) or (not version and _UNVERSIONED_SYMBOL.match(name)):
            by_version[version].add(name)
    stubs = ["int simulated_gap(const char *name);"]
    for name in sorted(set().union(*by_version.values())):
        stubs.append(f'__attribute__((weak)) int {name}() {{ return simulated_gap("{name}"); }}')
    versions = [f"{v} {{ {'; '.join(names)}; }};" for v, names in by_version.items() if v]
    output = folder / "lib"
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    (output / "stubs.c").write_text("\n".join(stubs))
    (output / "versions.map").write_text("\n".join(versions))
    command: list[str | Path] = [
        "cc",
        "-shared",
        "-fPIC",
        "-pthread",
        "-Wall",
        f"-I{folder}/headers/nvidia/cu13/include",
        f"-Wl,--version-script={output}/versions.map",
        Path(__file__).with_name("runtime.c"),
        output / "stubs.c",
        f"-o{output / RUNTIME}",
    ]
    subprocess.run(command, check=True)


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


if __name__ == "__main__":
    build(Path(sys.argv[1]), sys.argv[2])

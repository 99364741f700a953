"""Import names, distribution names, and the well-known cases in which they differ."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    Exported = TypeVar("Exported")

ALIASES = {
    "Bio": "biopython",
    "Crypto": "pycryptodome",
    "MySQLdb": "mysqlclient",
    "OpenGL": "PyOpenGL",
    "OpenSSL": "pyOpenSSL",
    "PIL": "pillow",
    "absl": "absl-py",
    "attr": "attrs",
    "azure.storage.blob": "azure-storage-blob",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python",
    "dateutil": "python-dateutil",
    "docx": "python-docx",
    "dotenv": "python-dotenv",
    "faiss": "faiss-cpu",
    "fast_tokenizer": "fast-tokenizer-python",
    "fitz": "pymupdf",
    "git": "GitPython",
    "google.auth": "google-auth",
    "google.cloud.bigquery": "google-cloud-bigquery",
    "google.cloud.storage": "google-cloud-storage",
    "google.protobuf": "protobuf",
    "grpc": "grpcio",
    "hydra": "hydra-core",
    "ignite": "pytorch-ignite",
    "jwt": "PyJWT",
    "mpl_toolkits": "matplotlib",
    "open_clip": "open-clip-torch",
    "paddle": "paddlepaddle",
    "pkg_resources": "setuptools",
    "pptx": "python-pptx",
    "pynvml": "nvidia-ml-py",
    "pywt": "PyWavelets",
    "ruamel.yaml": "ruamel.yaml",
    "serial": "pyserial",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "umap": "umap-learn",
    "win32api": "pywin32",
    "yaml": "PyYAML",
    "zmq": "pyzmq",
    "zope.interface": "zope-interface",
}
# Well-known modules whose distribution on the index has the same name.
_SAME_NAME = {
    "accelerate",
    "boto3",
    "datasets",
    "diffusers",
    "einops",
    "fsspec",
    "h5py",
    "jax",
    "lightning",
    "matplotlib",
    "mlflow",
    "numba",
    "numpy",
    "onnx",
    "onnxruntime",
    "optuna",
    "pandas",
    "peft",
    "psutil",
    "pyarrow",
    "pydantic",
    "pytest",
    "ray",
    "requests",
    "rich",
    "safetensors",
    "scipy",
    "sentencepiece",
    "tensorboard",
    "tensorflow",
    "tiktoken",
    "timm",
    "tokenizers",
    "torch",
    "torchaudio",
    "torchmetrics",
    "torchvision",
    "tqdm",
    "transformers",
    "wandb",
}
# Namespace packages that many distributions share. Each distribution is named after its
# subpackage: `google.cloud.storage` comes from google-cloud-storage.
_NAMESPACES = {
    "azure",
    "azure.ai",
    "azure.keyvault",
    "azure.mgmt",
    "azure.storage",
    "backports",
    "google",
    "google.cloud",
    "jaraco",
    "ruamel",
    "sphinxcontrib",
    "zope",
}
_GENERIC_WORDS = {"py", "python"}
# Modules that their distribution has dropped, with the versions that still have them.
DROPPED = {"pkg_resources": "setuptools<82"}
FOR_FILES = "Check a file with `depcheck -r FILE`, and a project with `depcheck --project DIR`"


def public(obj: Exported) -> Exported:
    """Make pickles name a function or class as `depcheck.NAME`, whichever module defines it.

    `__init__.py` can't do this for them all, because it imports most modules only on demand.
    """
    obj.__module__ = "depcheck"
    return obj


def is_import_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def is_distribution_name(text: str) -> bool:
    bare = text.replace("-", "").replace("_", "").replace(".", "")
    return text.isascii() and bare.isalnum() and text[0].isalnum() and text[-1].isalnum()


def with_parents(name: str) -> list[str]:
    """Return `["a", "a.b", "a.b.c"]` for `"a.b.c"`."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def normalize(name: str) -> str:
    """Return the canonical spelling of a distribution name or an extra."""
    return "-".join(filter(None, name.lower().replace("_", "-").replace(".", "-").split("-")))


def alias_of(module: str) -> str | None:
    return next((ALIASES[name] for name in with_parents(module) if name in ALIASES), None)


def is_well_known(module: str) -> bool:
    """Say whether the tables have this module's distribution, so that its name is no guess."""
    return alias_of(module) is not None or module.partition(".")[0] in _SAME_NAME


def distribution_for(module: str) -> str:
    """Guess the name of a module's distribution. Return "" for a shared namespace."""
    package = next((name for name in with_parents(module) if name not in _NAMESPACES), "")
    return alias_of(module) or package.replace(".", "-")


def share_a_word(module: str, distribution: str) -> bool:
    """Say whether the module's name or its alias shares a word with the distribution's name.

    For example, cv2 matches opencv-contrib-python through its alias, opencv-python.
    """
    words = set(normalize(f"{module}-{alias_of(module) or ''}").split("-")) - _GENERIC_WORDS
    theirs = normalize(distribution).split("-")
    return any(word in words or word.removeprefix("py") in words for word in theirs)

"""Tell from a file's first bytes which format it has, or what it is in place of a checkpoint."""

import codecs
import enum
import re

from ckptio._base.errors import unreadable
from ckptio._format.zip import spec
from ckptio._storage.source import Source

_HEAD_BYTES = 512
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_MARKS = (_LEGACY_MAGIC.to_bytes(10, "little"), str(_LEGACY_MAGIC).encode())
_TAR = re.compile(rb".{257}ustar", re.DOTALL)
_LEGACY_TAR_MEMBERS = (b"././@PaxHeader\0", b"sys_info\0", b"pickle\0", b"tensors\0", b"storages\0")

_TEXT = rb"(?:\xef\xbb\xbf)?\s*"
_FETCH_AGAIN = "Check the address and your access to it, and download it again."
_UNPACK = "Unpack it first."
_OTHER_FORMATS = [
    (rb"\Z", "is empty", "The write or the download never began."),
    (rb"(?:P|PK|PK\x03)\Z", "is cut off after its first bytes", "Copy it again."),
    (
        _TEXT + rb"version https://(?:git-lfs|hawser)",
        "is a git-LFS pointer",
        "Run `git lfs pull` to get the real file.",
    ),
    (_TEXT + rb"(?i:<(?:!doctype|!--|html|head|body|h1|title))", "is an HTML page", _FETCH_AGAIN),
    (_TEXT + rb"<(?:\?xml|Error)", "is an XML document, such as an error reply", _FETCH_AGAIN),
    (_TEXT + rb'\{\s*"', "is JSON text, such as an index or an error reply", _FETCH_AGAIN),
    (rb"\x1f\x8b", "is a gzip file", _UNPACK),
    (rb"BZh\d", "is a bzip2 file", _UNPACK),
    (rb"\xfd7zXZ", "is an xz file", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "is a zstd file", _UNPACK),
    (_TAR.pattern, "is a tar archive", _UNPACK),
    (rb"\x93NUMPY", "is a NumPy array file", "Open it with numpy.load."),
    (rb"\x89HDF", "is an HDF5 file", "Open it with h5py."),
    (rb"GGUF", "is a GGUF model", "Open it with the gguf package."),
    (rb"\x80[\x02-\x05]", "is a plain pickle", "If you trust it, open it with pickle.load."),
    (rb"\0+\Z", "starts with zeros, as after a power cut during a write", "Load an earlier one."),
]


class Format(enum.Enum):
    ZIP = enum.auto()
    LEGACY = enum.auto()  # torch before 1.6
    LEGACY_TAR = enum.auto()  # torch's first releases; torchvision's oldest weights
    SAFETENSORS = enum.auto()


def identify(source: Source) -> Format:
    head = source.read(0, min(source.size, _HEAD_BYTES))
    if head.startswith((spec.LOCAL_MAGIC, spec.END_MAGIC)):
        return Format.ZIP
    if any(mark in head[:32] for mark in _LEGACY_MARKS):
        return Format.LEGACY
    if _TAR.match(head) and head.startswith(_LEGACY_TAR_MEMBERS):
        return Format.LEGACY_TAR
    if head[7:9] == b"\0{":  # The top byte of the header's length, then its JSON.
        return Format.SAFETENSORS
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # PowerShell's `>` writes this.
        head = head.decode("utf-16", errors="replace").encode() or head
    for pattern, what, advice in _OTHER_FORMATS:
        if re.match(pattern, head, re.DOTALL):
            raise unreadable(source.name, f"{what}, not a checkpoint. {advice}")
    problem = f"is not a checkpoint, or its start is damaged: it begins with {head[:32]!r}."
    raise unreadable(source.name, problem)

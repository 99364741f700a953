"""Find and parse metadata with `importlib.metadata`. It is slow to import, so import this late."""

import importlib.metadata
import os
from pathlib import Path

from depcheck._files import read_text


class Reader(importlib.metadata.Distribution):
    """Parses one metadata folder. Unlike `PathDistribution`, it survives a stray byte or a BOM."""

    def __init__(self, path: str) -> None:
        self.path = path

    def headers(self) -> dict[str, list[str]]:
        if not any(map(self.read_text, ["METADATA", "PKG-INFO", ""])):
            return {}  # Newer versions of importlib would raise.
        headers: dict[str, list[str]] = {}
        fields = self.metadata
        for field in set(fields):
            headers[field.lower()] = [" ".join(each.split()) for each in fields.get_all(field, [])]
        # An egg has its requirements in another file.
        return headers | {"requires-dist": headers.get("requires-dist") or self.requires or []}

    def read_text(self, filename: str) -> str:
        text = read_text(os.path.join(self.path, filename) if filename else self.path)
        # The description after the headers is most of the parser's work.
        return text.partition("\n\n")[0] if filename == "METADATA" else text

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(os.path.dirname(self.path), path)


def entries_in(root: str) -> list[str]:
    """Return the names of the metadata folders in an entry of `sys.path`."""
    # No public attribute names the folder, and `metadata["Name"]` would parse every distribution.
    paths = (getattr(each, "_path", None) for each in importlib.metadata.distributions(path=[root]))
    return sorted({path.name for path in paths if path})


def forget_listings() -> None:
    """Clear importlib's listings, as `importlib.invalidate_caches` does only from 3.11.9 on."""
    importlib.metadata.MetadataPathFinder().invalidate_caches()

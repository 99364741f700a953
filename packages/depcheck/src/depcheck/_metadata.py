"""What installers record about a distribution."""

from __future__ import annotations

import os

from depcheck._files import read_bytes, read_lines, read_text, traversable
from depcheck._names import normalize


class Distribution:
    """One `.dist-info` or `.egg-info` in the folder `root`. Each file is read when it is needed."""

    def __init__(self, root: str, entry: str) -> None:
        self.root = root
        self.path = os.path.join(root, entry)
        self._headers: dict[str, list[str]] | None = None
        self._record: str | None = None
        stem = (os.path.basename(root) if entry == "EGG-INFO" else entry).rpartition(".")[0]
        name, _, version = stem.partition("-")
        if version and not version[0].isdigit():  # The hyphen may be a part of the name.
            name = self.headers.get("name", [name])[0]
            version = ""
        self.key = normalize(name)
        self._named_version = version.partition("-")[0] or None

    @property
    def headers(self) -> dict[str, list[str]]:
        """The metadata's fields, by their names in lower case; none if it is only a leftover."""
        if self._headers is None:
            from depcheck._importlib_compat import Reader

            self._headers = Reader(self.path).headers()
        return self._headers

    @property
    def name(self) -> str:
        """The name as its author spells it."""
        stated = self.headers.get("name", [""])[0]
        return stated if normalize(stated) == self.key else self.key

    @property
    def version(self) -> str | None:
        return self.headers.get("version", [""])[0] or self._named_version

    @property
    def installer(self) -> str:
        return "".join(read_lines(self._file("INSTALLER"))[:1])

    @property
    def is_from_an_index(self) -> bool:
        """False if pip or uv took it from a folder, a file or a URL."""
        # conda's packages keep this file from the machine that built them.
        return self.installer == "conda" or not read_bytes(self._file("direct_url.json"))

    @property
    def top_level(self) -> list[str]:
        return [line.replace("/", ".") for line in read_lines(self._file("top_level.txt"))]

    @property
    def extras(self) -> set[str]:
        """The extras that it declares, or that its requirements mention."""
        import re

        markers = " ".join(self.requirements)
        mentioned = re.findall(r"""\bextra\s*==\s*["']([^"']+)""", markers)
        return set(map(normalize, self.headers.get("provides-extra", []) + mentioned))

    @property
    def requirements(self) -> list[str]:
        return self.headers.get("requires-dist", [])

    @property
    def has_record(self) -> bool:
        return "," in self._record_text()

    def records(self, path: str) -> bool:
        """Say whether it installed this file, or a file below a path that ends in a slash."""
        return f"\n{path}{'' if path.endswith('/') else ','}" in self._record_text()

    def files(self) -> dict[str, str]:
        """Return each installed file's path from `root`, and its digest or ""."""
        import csv  # importlib's `files` leaves out those that are gone, from Python 3.12 on.

        rows = csv.reader(read_text(self._file("RECORD")).replace("\\", "/").split("\n"))
        return {row[0].removeprefix("./"): row[1].strip() for row in rows if row[1:] and row[0]}

    def digest_of(self, path: str) -> str:
        return self._record_text().partition(f"\n{path},")[2].partition(",")[0].strip()

    def project_folder(self) -> str | None:
        """Return the source folder if this is an editable install."""
        text = read_text(self._file("direct_url.json"))
        if "editable" not in text:
            return None
        import json
        from urllib.parse import unquote, urlsplit

        try:
            origin = json.loads(text)
            is_editable = origin["dir_info"]["editable"]
            path = urlsplit(origin["url"]).path
        except (ValueError, LookupError, TypeError):
            return None
        return unquote(path.lstrip("/") if os.name == "nt" else path) if is_editable else None

    def added_folders(self) -> list[str]:
        """Return what its `.pth` files put on `sys.path`."""
        paths = (os.path.join(self.root, name) for name in self.files() if name.endswith(".pth"))
        lines = (
            line
            for path in paths
            if os.path.dirname(path) == self.root
            for line in read_lines(path)
        )
        folders = (line for line in lines if not line.startswith(("import ", "import\t")))
        return [os.path.join(self.root, folder) for folder in folders]

    def _file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def _record_text(self) -> str:
        # It is searched as text, since parsing torch's 12,000 rows would double a check's time.
        if self._record is None:
            text = f"\n{read_text(self._file('RECORD'))}".replace("\\", "/")
            self._record = text.replace('"', "").replace("\n./", "\n")
        return self._record


def distributions_in(root: str) -> list[Distribution]:
    from depcheck._importlib_compat import entries_in

    # pip puts "~" before the name of what it is about to remove, and sometimes leaves it there.
    return [Distribution(root, entry) for entry in entries_in(root) if not entry.startswith("~")]


def has_digest(path: str, digest: str) -> bool:
    """Say whether a file is the one that a RECORD describes by `digest`."""
    import binascii
    import hashlib

    algorithm, _, expected = digest.partition("=")
    known = hashlib.algorithms_guaranteed - {"shake_128", "shake_256"}
    if algorithm not in known or not traversable(path).is_file():
        return False
    found = hashlib.new(algorithm, read_bytes(path), usedforsecurity=False).digest()
    encoded = binascii.b2a_base64(found).decode().rstrip("=\n").replace("+", "-").replace("/", "_")
    return expected.rstrip("=") in (encoded, found.hex())

"""Build the wheel, the sdist and the notes that a tag names, into dist/.

Usage, from the repository's root: python tools/build_release.py TAG [OPTIONS FOR build]
"""

import re
import subprocess
import sys
from pathlib import Path


def main(tag: str = "", *options: str) -> None:
    name, _, version = tag.partition("-v")
    names = sorted({path.name for path in Path("packages").iterdir()} - {"testkit"})
    if name not in names or not version:
        sys.exit(f"A tag is PACKAGE-vVERSION with one of {names}; got {tag!r}.")
    package = Path("packages", name)
    source = package / "src" / name / "__init__.py"
    if f'\n__version__ = "{version}"\n' not in source.read_text("utf-8"):
        sys.exit(f"{source} does not set __version__ to {version!r}. Mend it, or the tag.")
    changelog = package / "CHANGELOG.md"
    section = rf"^## {re.escape(version)}\n(.*?)(?=^## |\Z)"
    if not (notes := re.search(section, changelog.read_text("utf-8"), re.MULTILINE | re.DOTALL)):
        sys.exit(f"{changelog} has no section '## {version}'. Add one.")
    subprocess.check_call([sys.executable, "-m", "build", "--outdir=dist", *options, package])
    Path("dist/notes.md").write_text(notes[1].strip() + "\n", "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])

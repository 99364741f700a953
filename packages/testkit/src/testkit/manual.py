"""The checkout's packages, the pages of its manual, and the code on them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[4]
PUBLISHED = sorted({path.parent.name for path in ROOT.glob("packages/*/src")} - {"testkit"})
PAGES = sorted([ROOT / "README.md", *ROOT.glob("packages/*/README.md"), *ROOT.glob("docs/**/*.md")])


def code_blocks(page: Path) -> list[tuple[str, str]]:
    """Return the language and the text of each fenced block."""
    return re.findall(
        r"^ *```(\w*)\n(.*?)^ *```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


def blocks_in(language: str, page: Path) -> list[str]:
    return [text for found, text in code_blocks(page) if found == language]

"""Parse a requirement, whose name may also be an import name."""

from __future__ import annotations

from depcheck._names import is_distribution_name, is_import_name, normalize
from depcheck._text import redact

TYPE_CHECKING = False
if TYPE_CHECKING:
    from packaging.markers import Marker
    from packaging.specifiers import SpecifierSet

_COMPARISONS = ("<", "<=", "==", "!=", ">=", ">")


class Requirement:
    """A PEP 508 requirement.

    For speed, it imports as little of `packaging` as it can: nothing for a bare name, and for
    `name>=1.2,<2` only `packaging.specifiers`, once the specifier is used.
    """

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"A requirement is a string such as 'numpy>=2', not {type(text)}.")
        text = text.strip()
        self.text = redact(text)
        self.extras: list[str] = []
        self._specifier: SpecifierSet | str | None = None
        self.marker: Marker | None = None
        self.url: str | None = None
        end = next((at for at, char in enumerate(text) if char in " \t[(;@<>=!~"), len(text))
        self.name = text[:end]
        rest = text[end:].lstrip(" \t")
        if not (is_import_name(self.name) or is_distribution_name(self.name)):
            raise self._malformed("It must start with the name of a module or a distribution")
        try:
            if rest:
                self._parse(rest)
        except ValueError as error:
            # Don't chain the error: packaging's message repeats the URL, with its password.
            raise self._malformed(redact(str(error).partition("\n")[0])) from None

    @property
    def specifier(self) -> SpecifierSet | None:
        if isinstance(self._specifier, str):
            from packaging.specifiers import SpecifierSet

            self._specifier = SpecifierSet(self._specifier)
        return self._specifier

    def applies(self, extra: str = "") -> bool:
        try:
            return self.marker is None or self.marker.evaluate({"extra": extra})
        except (KeyError, ValueError) as error:
            raise self._malformed(f"Its marker can't be evaluated ({error})") from None

    def allows(self, version: str | None) -> bool:
        if not self.specifier:
            return True
        try:
            return version is not None and self.specifier.contains(version, prereleases=True)
        except ValueError:  # Not a PEP 440 version.
            return False

    def named(self, distribution: str) -> str:
        """Format this for an installer, with `distribution` as its name and without the marker."""
        extras = f"[{','.join(self.extras)}]" if self.extras else ""
        return distribution + extras + (f" @ {self.url}" if self.url else str(self.specifier or ""))

    def _parse(self, rest: str) -> None:
        if all(map(_is_plain_comparison, rest.split(","))):
            self._specifier = rest
            return
        from packaging import requirements

        parsed = requirements.Requirement(f"name {rest}")
        self.extras = sorted(set(map(normalize, parsed.extras)))
        self._specifier = parsed.specifier
        self.marker = parsed.marker
        self.url = parsed.url

    def _malformed(self, problem: str) -> ValueError:
        return ValueError(
            f"{self.text!r} is not a requirement. {problem}. "
            "Write one like 'yaml', 'ray[tune]>=2.43' or 'name @ URL'."
        )


def _is_plain_comparison(text: str) -> bool:
    operator = text.rstrip("0123456789.")
    return operator.strip(" ") in _COMPARISONS and all(text[len(operator) :].split("."))

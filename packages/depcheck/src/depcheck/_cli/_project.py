"""Check the dependencies, extras and dependency groups of a `pyproject.toml`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from depcheck._cli._declared import Finding, examine, parse, read
from depcheck._names import normalize

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KINDS: dict[type, str] = {dict: "a table", list: "an array", str: "a string"}


class Project:
    """A project's folder, or its `pyproject.toml`. The project need not be installed.

    Attributes:
        dependencies: The findings for its Python version and its dependencies.
        extras: For each extra, those findings and its own.
        groups: The findings for each dependency group.
    """

    def __init__(self, path: Path, *, deep: bool) -> None:
        self._path = path / "pyproject.toml" if path.is_dir() else path
        self._deep = deep
        try:
            self._toml = tomllib.loads(read(self._path))
        except tomllib.TOMLDecodeError as error:
            raise ValueError(f"{self._path} is not valid TOML: {error}.") from error
        if not self._toml.keys() & {"project", "dependency-groups"}:
            raise ValueError(f"{self._path} has no [project] or [dependency-groups] table.")
        self._name = normalize(self._get(str, "project", "name"))
        # These come from a folder, git or a private index. In public, the name may be a stranger's.
        self._private = set(map(normalize, self._get(dict, "tool", "uv", "sources")))
        self.dependencies: list[Finding] = []
        self.dependencies += list(self._dependencies())
        self.extras = {
            name: _unique(*self.dependencies, *self._extra(name, "", set()))
            for name in self._get(dict, "project", "optional-dependencies")
        }
        self.groups = {
            name: _unique(*self._group(name, "", ()))
            for name in self._get(dict, "dependency-groups")
        }

    def _dependencies(self) -> Iterator[Finding]:
        if python := self._get(str, "project", "requires-python"):
            yield from self._requirement(self._place("requires-python"), f"python{python}", set())
        for text in self._get(list, "project", "dependencies"):
            yield from self._requirement(self._place("dependencies"), text, set())
        for field in "dependencies", "optional-dependencies":
            if field in self._get(list, "project", "dynamic"):
                yield Finding(self._place("dynamic"), field, None, "the build computes them")
        if "project" not in self._toml and self._get(dict, "tool", "poetry"):
            yield Finding(
                self._place("tool.poetry"), "dependencies", None, "the format is Poetry's"
            )

    def _extra(self, name: str, place: str, seen: set[str]) -> Iterator[Finding]:
        name, entries = self._named(name, place, "project", "optional-dependencies")
        if name not in seen:
            seen.add(name)
            for text in entries:
                yield from self._requirement(self._place(f"extra {name}"), text, seen)

    def _group(self, name: str, place: str, outer: tuple[str, ...]) -> Iterator[Finding]:
        name, entries = self._named(name, place, "dependency-groups")
        if name in outer:
            raise ValueError(f"{place}: the group {name} includes itself.")
        place = self._place(f"group {name}")
        for entry in entries:
            if isinstance(entry, dict) and isinstance(other := entry.get("include-group"), str):
                yield from self._group(other, place, (*outer, name))
            else:
                yield from self._requirement(place, entry, set())

    def _requirement(self, place: str, text: object, seen: set[str]) -> Iterator[Finding]:
        if not isinstance(text, str):
            raise ValueError(f"{place}: a requirement is a string, not a {type(text).__name__}.")
        wanted = parse(place, text)
        if normalize(wanted.name) != self._name or not wanted.applies():
            finding = examine(place, wanted, deep=self._deep)
            yield finding._replace(fix=None) if normalize(wanted.name) in self._private else finding
            return
        # A project names itself to combine its extras, as in `all = ["mylib[plots,log]"]`.
        yield from self.dependencies
        for extra in wanted.extras:
            yield from self._extra(extra, place, seen)

    def _named(self, name: str, place: str, *table: str) -> tuple[str, list[object]]:
        for key in self._get(dict, *table):
            if normalize(key) == normalize(name):
                return key, self._get(list, *table, key)
        raise ValueError(f"{place}: [{'.'.join(table)}] has no {name!r}.")

    def _get(self, kind: type, *keys: str) -> Any:
        """Return the value at these keys, which must be a `kind`, or an empty one."""
        value = self._get(dict, *keys[:-1]).get(keys[-1], kind()) if keys else self._toml
        if not isinstance(value, kind):
            raise ValueError(f"{self._path}: {'.'.join(keys)} must be {_KINDS[kind]}.")
        return value

    def _place(self, part: str) -> str:
        return f"{self._path}, {part}"


def _unique(*findings: Finding) -> list[Finding]:
    # The text has no marker, so the same text may be needed here once and not needed once.
    return list({(each.text, each.fails): each for each in findings}.values())

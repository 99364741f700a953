"""Fail if a package's public API breaks the one that it had at a git revision.

Usage, from the repository's root: python tools/compare_api.py REVISION [PACKAGE...]
"""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe

MISJUDGED_BY_GRIFFE = {
    # It takes the expression that sets an attribute, as in `self.x = f(x)`, for its value.
    griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE,
    # It counts private bases too, which may move or go. `inheritance` compares the others.
    griffe.BreakageKind.CLASS_REMOVED_BASE,
}
# The deliberate breaks that a changelog lists, each as its kind, its owner's name and its own name.
DELIBERATE: set[tuple[griffe.BreakageKind, str, str]] = {
    (griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT, "CheckpointManager", "keep_best"),
    (griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT, "BaseSchedule", "on_change"),
}


def exists(git_object: str) -> bool:
    asking = ["git", "cat-file", "-e", "--end-of-options", git_object]
    return subprocess.run(asking, capture_output=True).returncode == 0


def published_at(revision: str) -> list[str]:
    listing = ["git", "ls-tree", "--name-only", f"{revision}:packages"]
    return [
        name for name in subprocess.check_output(listing, text=True).split() if name != "testkit"
    ]


def public_classes(module: griffe.Module) -> Iterator[tuple[str, griffe.Class]]:
    for member in module.members.values():
        if not member.is_public:
            continue
        target = member.final_target if isinstance(member, griffe.Alias) else member
        if isinstance(target, griffe.Module):
            yield from public_classes(target)
        elif isinstance(target, griffe.Class):
            yield member.path, target


def inheritance(package: griffe.Module) -> set[tuple[str, str]]:
    """Pair each public class with each of its ancestors that is public or another package's.

    Bases that are computed at run time, as in `class C(*bases)`, go by their source text.
    """
    classes, pairs = dict(public_classes(package)), set()
    for path, cls in classes.items():
        ancestors = cls.mro()
        pairs |= {(path, name) for name, other in classes.items() if other in ancestors}
        pairs |= {
            (path, base.canonical_path)
            for each in [cls, *ancestors]
            for base in each.bases
            if isinstance(base, griffe.Expr)
            and not base.canonical_path.startswith(f"{package.name}.")
        }
    return pairs


def breaks(name: str, revision: str) -> Iterator[str]:
    source = Path("packages", name, "src")
    if not source.is_dir():
        yield f"{name}: the package was removed"
        return
    old = griffe.load_git(name, ref=revision, search_paths=[source], allow_inspection=False)
    new = griffe.load(name, search_paths=[source], allow_inspection=False)
    for change in griffe.find_breaking_changes(old, new):
        owner = change.obj.parent.name if change.obj.parent else ""
        what = change.kind, owner, getattr(change.old_value, "name", "")
        # A method that was another's alias, as in `on_end = on_begin`, counts as an attribute.
        was_alias = change.old_value is griffe.Kind.ATTRIBUTE and change.obj.is_function
        if change.kind not in MISJUDGED_BY_GRIFFE and what not in DELIBERATE and not was_alias:
            yield change.explain(griffe.ExplanationStyle.MARKDOWN)
    for path, base in sorted(inheritance(old.package) - inheritance(new.package)):
        yield f"- `{path}` no longer derives from `{base}`"


def main(revision: str, *names: str) -> None:
    if not exists(f"{revision}:packages"):
        sys.exit(f"{revision!r} is no git revision with a packages folder.")
    published = published_at(revision)
    if unknown := set(names) - set(published):
        sys.exit(f"{revision} has no package {sorted(unknown)}. It has {published}.")
    if found := [line for name in names or published for line in breaks(name, revision)]:
        sys.exit("\n".join([f"These changes break programs written against {revision}:", *found]))
    print(f"No break since {revision} in {', '.join(names or published)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])

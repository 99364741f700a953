"""Inspect code without metadata: a vendored package, or an unrelated file with the same name."""

from __future__ import annotations

import os

from depcheck._files import read_bytes
from depcheck._locate import (
    Module,
    attributes,
    contains_code,
    is_program_folder,
    locate,
    shadowed_by,
)
from depcheck._names import with_parents
from depcheck._owners import installed, owner_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ast


def name_collision(module: Module) -> tuple[str, bool] | None:
    """Detect a file or folder that only shares the package's name, such as the user's `yaml.py`.

    Return an explanation and whether it shadows the real package, or None if it is the package.
    """
    if module.is_namespace and not _is_real_namespace(module):
        return f"the folder {module.folders[0]} is not an installed package", False
    top = locate(module.name.partition(".")[0]) if "." in module.name else module
    if top is None or top.file is None or top.is_standard:
        return None
    # There are four signs of a user's own file: it is a single file, it is in the script's or the
    # working folder, it shadows another module, and it has no `__version__`. Each is also true of
    # some vendored packages, so require three.
    signs = (not top.folders) + is_program_folder(top.roots[0])
    shadowed = shadowed_by(top) if signs else None
    signs += shadowed is not None
    if signs < 2 or owner_of(top) or signs + (declared_version(top.name) is None) < 3:
        return None
    path = top.folders[0] if top.folders else top.file
    if shadowed:
        return f"your own {path} hides {shadowed.file}. Rename your copy", True
    return f"{path} is your own file, and would hide the package. Rename it", False


def declared_version(name: str) -> str | None:
    """Return a module's `__version__`, from its source unless it is imported."""
    value = attributes(name).get("__version__")
    return str(value) if isinstance(value, str) else version_in_source(name)


def version_in_source(name: str, variable: str = "__version__", max_imports: int = 3) -> str | None:
    """Return the `__version__` that a module's files now spell out, or None if they compute it."""
    module = locate(name)
    if module is None or not max_imports or not (module.file or "").endswith(".py"):
        return None
    source = read_bytes(module.file or "")
    if variable.encode() not in source:
        return None
    import ast

    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return None
    versions = (_assigned_by(each, module, variable, max_imports) for each in reversed(statements))
    return next(filter(None, versions), None)


def _assigned_by(
    statement: ast.stmt, module: Module, variable: str, max_imports: int
) -> str | None:
    import ast

    match statement:
        case ast.Assign(targets, ast.Constant(str(value))):
            return value if variable in map(ast.unparse, targets) else None
        case ast.AnnAssign(ast.Name(target), _, ast.Constant(str(value))):
            return value if target == variable else None
        case ast.ImportFrom(source, names, level):
            packages = with_parents(module.name)[: None if module.folders else -1]
            base = packages[-level:][:1] if level else []
            origin = ".".join(filter(None, [*base, source]))
            for each in names:
                if origin and (each.asname or each.name) == variable:
                    return version_in_source(origin, each.name, max_imports - 1)
    return None


def _is_real_namespace(module: Module) -> bool:
    """Tell a namespace package from an empty folder or one of logs, which Python imports too."""
    same_name = installed(module.name, module.roots)
    if same_name and same_name.records(f"{module.name.replace('.', '/')}/__init__.py"):
        return False  # A regular package that has lost its `__init__.py`.
    for folder, root in zip(module.folders, module.roots, strict=True):
        is_user_folder = "." not in module.name and is_program_folder(root)
        if not is_user_folder and contains_code(folder):
            return True
    walk = (step for folder in module.folders for step in os.walk(folder))
    has_files = any(files for path, _, files in walk if not path.endswith("__pycache__"))
    return has_files and owner_of(module) is not None

"""Judge code that no installer answers for: a vendored copy, or something else of that name."""

from __future__ import annotations

import os

from depcheck._files import read_bytes
from depcheck._locate import Module, attributes, hidden_by, holds_code, is_program_folder, locate
from depcheck._names import lineage
from depcheck._owners import installed, owner_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ast


def impostor(module: Module) -> tuple[str, bool] | None:
    """If this is not the package that its name promises, say why, and whether it hides that."""
    if module.is_namespace and not _is_real_namespace(module):
        return f"the folder {module.folders[0]} is no installed package", False
    top = locate(module.name.partition(".")[0]) if "." in module.name else module
    if top is None or top.file is None or top.is_standard:
        return None
    # Each of these four signs is also true of some vendored copies, so it takes three.
    signs = (not top.folders) + is_program_folder(top.roots[0])
    hidden = hidden_by(top) if signs else None
    signs += hidden is not None
    if signs < 2 or owner_of(top) or signs + (declared_version(top.name) is None) < 3:
        return None
    path = top.folders[0] if top.folders else top.file
    if hidden:
        return f"your own {path} hides {hidden.file}. Rename yours", True
    return f"{path} is your own file, and would hide the package. Rename it", False


def declared_version(name: str, variable: str = "__version__", hops: int = 3) -> str | None:
    """Return a module's `__version__`, from its source unless it is imported."""
    if isinstance(value := attributes(name).get(variable), str):
        return str(value)
    module = locate(name)
    if module is None or not hops or not (module.file or "").endswith(".py"):
        return None
    source = read_bytes(module.file or "") or b""
    if variable.encode() not in source:
        return None
    import ast

    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return None
    versions = (_bound_by(each, module, variable, hops) for each in reversed(statements))
    return next(filter(None, versions), None)


def _bound_by(statement: ast.stmt, module: Module, variable: str, hops: int) -> str | None:
    import ast

    match statement:
        case ast.Assign(targets, ast.Constant(str(value))):
            return value if variable in map(ast.unparse, targets) else None
        case ast.AnnAssign(ast.Name(target), _, ast.Constant(str(value))):
            return value if target == variable else None
        case ast.ImportFrom(source, names, level):
            packages = lineage(module.name)[: None if module.folders else -1]
            base = packages[-level:][:1] if level else []
            origin = ".".join(filter(None, [*base, source]))
            for each in names:
                if origin and (each.asname or each.name) == variable:
                    return declared_version(origin, each.name, hops - 1)
    return None


def _is_real_namespace(module: Module) -> bool:
    """Python imports any folder, even an empty one or a folder of logs that has the name."""
    namesake = installed(module.name, module.roots)
    if namesake and namesake.records(f"{module.name.replace('.', '/')}/__init__.py"):
        return False  # A regular package that has lost its `__init__.py`.
    for folder, root in zip(module.folders, module.roots, strict=True):
        is_users = "." not in module.name and is_program_folder(root)
        if not is_users and holds_code(folder):
            return True
    walk = (step for folder in module.folders for step in os.walk(folder))
    has_files = any(files for path, _, files in walk if not path.endswith("__pycache__"))
    return has_files and owner_of(module) is not None

"""Check optional dependencies, import them lazily, and install them safely."""

# Libraries import depcheck every time they start, so this import must be fast. The modules that a
# plain check needs import only what Python has already loaded, which excludes even `typing`. The
# other modules load on demand.
from depcheck._check import check, is_available
from depcheck._status import MissingDependencyError, Status

__all__ = [
    "MissingDependencyError",
    "Status",
    "check",
    "import_object",
    "install",
    "is_available",
    "lazy_import",
    "report",
    "require",
    "requires",
    "swap_attributes",
    "uninstall",
]

__version__ = "0.3.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from depcheck._install import install, uninstall
    from depcheck._lazy import import_object, lazy_import
    from depcheck._report import report
    from depcheck._require import require, requires
    from depcheck._swap import swap_attributes
else:
    _ON_DEMAND = {
        "import_object": "_lazy",
        "install": "_install",
        "lazy_import": "_lazy",
        "report": "_report",
        "require": "_require",
        "requires": "_require",
        "swap_attributes": "_swap",
        "uninstall": "_install",
    }

    def __getattr__(name: str) -> object:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = __import__(f"{__name__}.{_ON_DEMAND[name]}", fromlist=[name])
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

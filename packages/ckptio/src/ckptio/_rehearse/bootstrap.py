"""A rehearsal's `sitecustomize`: install the probe as soon as the script imports ckptio.

Python runs it at start-up, in the script's process and in every Python process below it, so no
manager escapes. It imports no torch, because a script may first set variables that torch reads.
"""

import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any


class _Finder:
    """Finds ckptio where Python would, and has the probe installed once it is imported."""

    is_searching = False

    def find_spec(self, name: str, *_: object) -> Any:
        if name != "ckptio" or self.is_searching:
            return None
        self.is_searching = True
        spec: Any = importlib.util.find_spec(name)
        self.is_searching = False
        if spec is None:  # The script has started another environment's Python.
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            importlib.import_module("ckptio._rehearse.probe").install()

        spec.loader.exec_module = execute_and_patch
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    # Step aside for the sitecustomize that this one hides, if there is one.
    sys.path.remove(os.path.dirname(__file__))
    _own = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, _own)

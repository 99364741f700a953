"""The `depcheck` command."""

from depcheck._cli._main import main

__all__ = ["main"]

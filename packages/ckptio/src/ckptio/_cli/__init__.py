"""The `ckptio` command.

It works on inert stand-ins for a file's objects, so it never runs code from a checkpoint. Only
`rehearse` runs anything: the script that it is given.
"""

from ckptio._cli.commands import main

__all__ = ["main"]

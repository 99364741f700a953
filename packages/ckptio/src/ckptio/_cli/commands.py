"""The `ckptio` command."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ckptio import __version__
from ckptio._base.errors import CorruptCheckpointError, printable
from ckptio._cli import convert, diff
from ckptio._cli.contents import open_contents
from ckptio._cli.leaves import Node, walk
from ckptio._cli.rehearse import RehearsalError, rehearse
from ckptio._manager.folder import Folder
from ckptio._storage.locate import locate
from ckptio._storage.store import Store
from ckptio._training.layout import FileLayout, Layout
from ckptio._training.sharded_layout import ShardedLayout

_FINE, _FOUND, _TROUBLE = 0, 1, 2
_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_EXPECTED_ERRORS = (OSError, ValueError, KeyError, RuntimeError, ImportError)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0 if all is well, 1 for damage or a difference, else 2."""
    options = _parser().parse_args(arguments)
    command: Callable[[argparse.Namespace], int] = options.command
    try:
        return command(options)
    except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except _EXPECTED_ERRORS as error:
        _say(f"ckptio: {error}", to=sys.stderr)
    return _TROUBLE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ckptio",
        description="Look into PyTorch checkpoints, by path or URL, without running their code, "
        "or rehearse a training script's resume.",
        epilog="Exit status: 0 if all is well, 1 for damage or a difference, 2 for other trouble.",
    )
    parser.add_argument("--version", action="version", version=f"ckptio {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(command=command)
        return subparser

    inspect = add("inspect", _inspect)
    inspect.add_argument("file")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    add("verify", _verify).add_argument("paths", nargs="+", metavar="path")
    add("diff", _compare).add_argument("files", nargs=2, metavar="file")
    convert = add("convert", _convert_file)
    convert.add_argument("source")
    convert.add_argument("target", help="safetensors if it ends in .safetensors, else a torch file")
    convert.add_argument(
        "--keys", nargs="+", default=[], metavar="KEY", help="keep only these, as model or a/b/0"
    )
    convert.add_argument("--force", action="store_true", help="replace the target if it exists")
    rehearse = add("rehearse", _rehearse)
    rehearse.usage = "ckptio rehearse [-h] [--saves N] SCRIPT [ARG ...]"
    rehearse.add_argument(
        "--saves", type=int, default=4, metavar="N", help="how many steps it may save (default: 4)"
    )
    # A single argument, or argparse would drop a `--` that follows the script.
    rehearse.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a script and its arguments"
    )
    return parser


def _inspect(options: argparse.Namespace) -> int:
    """Show a file's keys, shapes, dtypes and sizes."""
    with open_contents(options.file) as contents:
        nodes = list(walk(contents.tree))
    tensors = [node.tensor for node in nodes if node.tensor]
    stored = sum({each.storage.claim.key: each.storage.claim.nbytes for each in tensors}.values())
    if options.json:
        entries = [_as_json(node) for node in nodes]
        _say(json.dumps({"tensors": len(tensors), "nbytes": stored, "entries": entries}))
        return _FINE
    for node in nodes:
        key = node.path[-1] if node.path else contents.name
        size = f"  {_size(node.tensor.nbytes)}" if node.tensor else ""
        _say(f"{'  ' * len(node.path)}{key}: {diff.describe(node)}{size}")
    _say(f"{len(tensors):,} tensors, {_size(stored)}")
    return _FINE


def _verify(options: argparse.Namespace) -> int:
    """Check files, or every checkpoint in a folder, for damage."""
    status = _FINE
    for path in options.paths:
        for checkpoint in _checkpoints_at(locate(path, absolute=False)):
            try:
                report = checkpoint.verify()
            except _EXPECTED_ERRORS as error:
                is_damage = isinstance(error, CorruptCheckpointError)
                _say(f"{'DAMAGED' if is_damage else 'ERROR'}: {error}")
                status = max(status, _FOUND if is_damage else _TROUBLE)
            else:
                unchecked = f", {report.unchecked} without a checksum" if report.unchecked else ""
                _say(f"ok: {checkpoint.store} ({report.records} records{unchecked})")
    return status


def _compare(options: argparse.Namespace) -> int:
    """List the tensors and values that differ between two files, and by how much."""
    status = _FINE
    with open_contents(options.files[0]) as left, open_contents(options.files[1]) as right:
        for name, how in diff.differences(left, right):
            _say(f"{name}: {how}")
            status = _FOUND
    return status


def _convert_file(options: argparse.Namespace) -> int:
    """Convert to or from safetensors, or keep only some keys."""
    target = locate(options.target, absolute=False)
    if not options.force and target.kind() is not None:
        raise FileExistsError(f"{target} exists. Pass --force to replace it.")
    with open_contents(options.source) as contents:
        keys = [convert.parse_key(text, contents.tree) for text in options.keys]
        if not str(target).endswith(".safetensors"):
            convert.to_torch(contents, keys, target)
        elif left_out := convert.to_safetensors(contents, keys, target):
            names = ", ".join(left_out[:10]) + (", ..." if len(left_out) > 10 else "")
            _say(f"Left out {len(left_out)} values that are no tensors: {names}", to=sys.stderr)
    return _FINE


def _rehearse(options: argparse.Namespace) -> int:
    """Kill and resume a training script in temporary folders, and name what it does not save."""
    command = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not command:
        raise ValueError("Name the script to rehearse, as in: ckptio rehearse train.py --lr 0.1")
    if not os.path.exists(command[0]):
        raise FileNotFoundError(f"There is no script {command[0]}.")
    if options.saves < 2:
        raise ValueError("--saves must be at least 2: one to resume from, and one to compare.")
    try:
        verdict = rehearse(command, steps=options.saves, progress=lambda t: _say(t, to=sys.stderr))
    except RehearsalError as error:
        for line in error.args:
            _say(line, to=sys.stderr)
        return _TROUBLE
    for line in verdict.lines:
        _say(line)
    return _FINE if verdict.is_exact else _FOUND


def _checkpoints_at(store: Store) -> list[Layout]:
    """Return the checkpoint at `store`, or the checkpoints in that folder."""
    if store.kind() != "directory":
        return [FileLayout(store)]
    if (sharded := ShardedLayout(store)).is_committed():
        return [sharded]
    names = sorted(name for name in store.list_names() if name.endswith(_SUFFIXES))
    found: list[Layout] = [FileLayout(store.child(name)) for name in names]
    found += [step for step in Folder(store).steps().values() if not step.suffix]
    if not found:
        raise FileNotFoundError(f"{store} has no file that ends in {', '.join(_SUFFIXES)}.")
    return found


def _as_json(node: Node) -> dict[str, Any]:
    entry: dict[str, Any] = {"path": [k if type(k) in (str, int) else repr(k) for k in node.path]}
    if node.tensor is None:
        return entry | {"type" if node.is_container else "value": node.text}
    dtype = str(node.tensor.dtype).removeprefix("torch.")
    return entry | {"dtype": dtype, "shape": node.tensor.shape, "nbytes": node.tensor.nbytes}


def _size(nbytes: int) -> str:
    for power, unit in (12, "TB"), (9, "GB"), (6, "MB"), (3, "kB"):
        if nbytes >= 10**power:
            return f"{nbytes / 10**power:.1f} {unit}"
    return f"{nbytes} B"


def _say(line: str, to: Any = None) -> None:
    stream = to or sys.stdout
    encoding = stream.encoding or "utf-8"
    stream.write(printable(line).encode(encoding, "backslashreplace").decode(encoding) + "\n")

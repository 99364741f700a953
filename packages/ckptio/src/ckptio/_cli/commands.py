"""Parse the command line, and run a command. Only those that need torch import it."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ckptio import __version__
from ckptio._cli.output import EXPECTED_ERRORS, FINE, FOUND, TROUBLE, say

if TYPE_CHECKING:
    from ckptio._storage.store import Store

_CHECKPOINT = "a file, a sharded or Hugging Face folder, or a run's folder"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0 if all is well, 1 for damage or a difference, else 2."""
    options = _parser().parse_args(arguments)
    command: Callable[[argparse.Namespace], int] = options.command
    try:
        return command(options)
    except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except EXPECTED_ERRORS as error:
        say(f"ckptio: {error}", to=sys.stderr)
    return TROUBLE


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

    def add_step(subparser: argparse.ArgumentParser, help: str = "", **options: Any) -> None:
        help = f"the step to take from a run's folder (default: the newest){help}"
        subparser.add_argument("--step", type=_count, metavar="N", help=help, **options)

    ls = add("ls", _list)
    ls.add_argument("run", help="a manager's folder")
    ls.add_argument("--json", action="store_true", help="print JSON")
    inspect = add("inspect", _inspect)
    add_step(inspect)
    inspect.add_argument("file", help=_CHECKPOINT)
    inspect.add_argument("--depth", type=_count, metavar="N", help="show only N levels of keys")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    add("verify", _verify).add_argument("paths", nargs="+", metavar="path")
    diff = add("diff", _compare)
    add_step(diff, "; give it twice for one each", action="append")
    diff.add_argument("files", nargs=2, metavar="file", help=_CHECKPOINT)
    convert = add("convert", _convert_file)
    add_step(convert)
    convert.add_argument("source", help=_CHECKPOINT)
    convert.add_argument("target", help="safetensors if it ends in .safetensors, else a torch file")
    convert.add_argument(
        "--keys", nargs="+", default=[], metavar="KEY", help="keep only these, as model or a/b/0"
    )
    convert.add_argument("--force", action="store_true", help="replace the target if it exists")
    export = add("export", _export)
    add_step(export)
    export.add_argument("source", help=_CHECKPOINT)
    export.add_argument("folder", help="where the weights go; its other files stay")
    export.add_argument("--key", help="the model's entry, as model or a/b (default: the only one)")
    export.add_argument("--dtype", help="cast the floating-point tensors, as to bfloat16")
    export.add_argument(
        "--max-shard-size", default="5GB", metavar="SIZE", help="as 500MB or 2GiB (default: 5GB)"
    )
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


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def _list(options: argparse.Namespace) -> int:
    """Show a run's steps: their age, size and metrics, why they are kept, and which went NaN."""
    from ckptio._cli import ls

    ls.show(options.run, in_json=options.json)
    return FINE


def _inspect(options: argparse.Namespace) -> int:
    """Show a checkpoint's keys, shapes, dtypes, sizes and metrics."""
    from ckptio._cli import inspect
    from ckptio._moving import sources
    from ckptio._step.contents.opening import open_contents

    found = sources.choose(_store(options.file), options.step)
    with open_contents(found) as contents:
        inspect.show(contents, sources.metrics_of(found), options.depth, in_json=options.json)
    return FINE


def _verify(options: argparse.Namespace) -> int:
    """Check files, or every checkpoint in a folder and its subfolders, for damage."""
    from ckptio._cli import verify

    return max(map(verify.check, options.paths))


def _compare(options: argparse.Namespace) -> int:
    """List the tensors and values that differ between two checkpoints, and by how much."""
    from ckptio._cli import diff
    from ckptio._step.contents.opening import open_contents

    first, second = diff.choose_two(list(map(_store, options.files)), options.step or [])
    status = FINE
    with open_contents(first) as left, open_contents(second) as right:
        for name, how in diff.differences(left, right):
            say(f"{name}: {how}")
            status = FOUND
    return status


def _convert_file(options: argparse.Namespace) -> int:
    """Make one whole file of a step, convert to or from safetensors, or keep only some keys."""
    from ckptio._cli import convert
    from ckptio._moving import sources
    from ckptio._step.contents.opening import open_contents

    target = _store(options.target)
    if not options.force and target.kind() is not None:
        raise FileExistsError(f"{target} exists. Pass --force to replace it.")
    write = convert.to_safetensors if str(target).endswith(".safetensors") else convert.to_torch
    with open_contents(sources.choose(_store(options.source), options.step)) as contents:
        write(contents, [convert.parse_key(text, contents.tree) for text in options.keys], target)
    return FINE


def _export(options: argparse.Namespace) -> int:
    """Write a model's weights as safetensors shards with an index, for from_pretrained."""
    from ckptio._cli.export import export

    stores = _store(options.source), _store(options.folder)
    export(*stores, options.step, options.key, options.dtype, options.max_shard_size)
    return FINE


def _store(path: str) -> "Store":
    from ckptio._storage.locate import locate

    return locate(path, absolute=False)


def _rehearse(options: argparse.Namespace) -> int:
    """Kill and resume a training script in temporary folders, and name what it does not save."""
    from ckptio._rehearse import RehearsalError, rehearse

    command = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not command:
        raise ValueError("Name the script to rehearse, as in: ckptio rehearse train.py --lr 0.1")
    if not os.path.exists(command[0]):
        raise FileNotFoundError(f"There is no script {command[0]}.")
    if options.saves < 2:
        raise ValueError("--saves must be at least 2: one to resume from, and one to compare.")
    try:
        verdict = rehearse(command, steps=options.saves, progress=lambda t: say(t, to=sys.stderr))
    except RehearsalError as error:
        for line in error.args:
            say(line, to=sys.stderr)
        return TROUBLE
    for line in verdict.lines:
        say(line)
    return FINE if verdict.is_exact else FOUND

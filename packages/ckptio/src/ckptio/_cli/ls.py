"""`ckptio ls`: a run's steps, one to a line. It reads only their metadata, and needs no torch."""

import json
import time
from typing import Any

from ckptio._base.errors import CorruptCheckpointError
from ckptio._cli.output import metrics_text, say, size_text
from ckptio._run.folder import RunFolder
from ckptio._run.naming import MANAGER, TRAINER, Step
from ckptio._run.owned import HOLD
from ckptio._run.retention import LastAndBest
from ckptio._step.metadata import StepMetadata, as_json
from ckptio._storage import leases
from ckptio._storage.locate import locate

_HEADINGS = "step", "age", "size", "kept as", "metrics"


def show(path: str, *, in_json: bool) -> None:
    folder = RunFolder(locate(path, absolute=False), MANAGER)
    kind = folder.store.kind()
    if kind != "directory":
        fact = "is a file. Name a run's folder, or use inspect" if kind else "does not exist"
        raise FileNotFoundError(f"{folder.store} {fact}.")
    resumes = [*folder.journal.resumes(), *RunFolder(folder.store, TRAINER).journal.resumes()]
    steps = folder.steps()
    if not steps:
        folder = RunFolder(folder.store, TRAINER)
        steps = folder.steps()
    metadata = folder.describe(steps)
    reasons = _reasons(folder, metadata) if folder.naming is MANAGER else {}
    rows = [_row(folder, n, step, metadata.get(n), reasons) for n, step in steps.items()]
    frozen = folder.naming.shared_files(folder.store)
    if in_json:
        shared = [{"name": each.name, "nbytes": each.size} for each in frozen.values()]
        entries = [row | {"metrics": as_json(row["metrics"])} for row in rows]
        verdicts = [each._asdict() for each in resumes]
        say(json.dumps({"steps": entries, "frozen": shared, "resumes": verdicts}))
        return
    table = [_HEADINGS, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table if rows else ():
        cells = zip(line, ">>><<", widths, strict=True)
        say("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())
    if not rows:
        say(f"{folder.store} has no steps.")
    for each in frozen.values():
        say(f"{each.name}: {size_text(each.size)} of frozen parameters")
    for resume in resumes:
        rank = f" on rank {resume.rank}" if resume.rank else ""
        reason = f": {resume.reason}" if resume.reason else ""
        age = _age_text(time.time() - resume.time)
        say(f"Resumed from step {resume.step}, {age} ago: {resume.verdict}{rank}{reason}")


def _reasons(folder: RunFolder, steps: dict[int, StepMetadata]) -> dict[str, set[int]]:
    """Apply the settings with which the newest step was saved."""
    stored = steps[max(steps)].retention if steps else {}
    retention = LastAndBest(
        **{name: stored[name] for name in vars(LastAndBest()) if name in stored}
    )
    holds = leases.listed(folder.control, folder.control.list_names(), HOLD)
    reasons = {reason: set(numbers) for reason, numbers in retention.reasons(steps).items()}
    return reasons | {"in use": {each.number for each in holds if each.renewed_at(may_write=False)}}


def _row(
    folder: RunFolder,
    number: int,
    step: Step,
    metadata: StepMetadata | None,
    reasons: dict[str, set[int]],
) -> dict[str, Any]:
    kept = [reason for reason, numbers in reasons.items() if number in numbers]
    if metadata is None:
        try:
            folder.metadata(step)
            kept.append("not a manager's")
        except (CorruptCheckpointError, FileNotFoundError):
            kept.append("unreadable")
    return {
        "step": number,
        "name": step.name,
        "modified": step.stat.modified,
        "nbytes": step.size,
        "kept_as": kept,
        "nan_in": ["weights"] if metadata and metadata.nan_weights else [],
        "metrics": metadata.metrics if metadata else {},
        "frozen": (metadata and metadata.frozen) or None,
    }


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    nan = f"(NaN in {', '.join(row['nan_in'])})" if row["nan_in"] else ""
    age = "?" if row["modified"] is None else _age_text(time.time() - row["modified"])
    kept = ", ".join(row["kept_as"])
    notes = f"{metrics_text(row['metrics'])} {nan}".strip()
    return str(row["step"]), age, size_text(row["nbytes"]), kept, notes


def _age_text(seconds: float) -> str:
    for unit, length in ("d", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"

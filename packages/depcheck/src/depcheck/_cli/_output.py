"""Format the command's findings as text and as JSON."""

import json
from collections.abc import Iterator

from depcheck._cli._declared import Finding
from depcheck._cli._project import Project
from depcheck._status import Status
from depcheck._table import rows_of, table
from depcheck._text import printable


def findings_as_text(findings: list[Finding]) -> str:
    return "\n\n".join([_table_of(findings), *_explanations(findings)])


def project_as_text(project: Project) -> str:
    rows = [
        (f"{kind} {name}", _usability(findings), ", ".join(f.text for f in findings if f.fails))
        for kind, sets in (("extra", project.extras), ("group", project.groups))
        for name, findings in sets.items()
    ]
    options = [table([("OPTIONAL", "USABLE", "LACKS"), *rows])] if rows else []
    required = [_table_of(project.dependencies)] if project.dependencies or not rows else []
    return "\n\n".join([*required, *options, *_explanations(project.dependencies)])


def findings_as_json(findings: list[Finding]) -> str:
    return json.dumps(_all_as_json(findings), indent=2)


def project_as_json(project: Project) -> str:
    parts = {
        "dependencies": _all_as_json(project.dependencies),
        "extras": {name: _all_as_json(each) for name, each in project.extras.items()},
        "groups": {name: _all_as_json(each) for name, each in project.groups.items()},
    }
    return json.dumps(parts, indent=2)


def _table_of(findings: list[Finding]) -> str:
    rows = [("REQUIREMENT", "VERSION", "STATUS")]
    for each in findings:
        rows += [(each.text, "-", "not checked")] if each.status is None else rows_of(each.status)
    return table(rows)


def _usability(findings: list[Finding]) -> str:
    if any(each.fails for each in findings):
        return "no"
    return "unknown" if any(each.status is None for each in findings) else "yes"


def _explanations(findings: list[Finding]) -> Iterator[str]:
    """Explain each failure and each skipped line. Give a fix that several share only once."""
    unmet = [each for each in findings if each.fails or each.status is None]
    yield from (_message(each) for each in unmet if not each.place)
    if declared := [each for each in unmet if each.place]:
        yield "\n".join(f"{printable(f.place)}: {_message(f._replace(fix=None))}" for f in declared)
    if fixes := dict.fromkeys(each.fix for each in declared if each.fix):
        yield "\n".join(f"Run: {printable(fix)}" for fix in fixes)


def _message(finding: Finding) -> str:
    if finding.status is None:
        return printable(f"{finding.text} was not checked: {finding.why_not}.")
    problem = finding.status._problem
    return (
        problem.explain(f"{finding.text} is needed", finding.fix)
        if problem
        else str(finding.status)
    )


def _all_as_json(findings: list[Finding]) -> list[dict[str, object]]:
    return [_as_json(each) for each in findings]


def _as_json(finding: Finding) -> dict[str, object]:
    status = finding.status
    return {
        "requirement": finding.text,
        "holds": None if status is None else bool(status),
        "version": None if status is None else status.version,
        "reason": None if status is None else status.reason,
        "message": _message(finding),
        "fix": finding.fix,
        "requirements": [_as_json(_below(finding, each)) for each in _requirements(status)],
        **({"place": finding.place} if finding.place else {}),
    }


def _requirements(status: Status | None) -> tuple[Status, ...]:
    return () if status is None else status.requirements


def _below(finding: Finding, status: Status) -> Finding:
    fix = status.fix and (finding.fix if finding.place else status.fix)
    return Finding(finding.place, status.requirement, status, fix=fix)

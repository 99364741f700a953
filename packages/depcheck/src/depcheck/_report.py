"""Describe an installation for a bug report."""

import platform

from depcheck._check import check, check_distribution, parse_declared
from depcheck._metadata import Distribution
from depcheck._names import is_distribution_name, normalize, public
from depcheck._owners import installed
from depcheck._requirement import Requirement
from depcheck._table import rows_of, table


@public
def report(distribution: str) -> str:
    """Return the block for a bug report: Python, the platform, and what the distribution names.

    It has the version or absence of each dependency, those of the extras included. It holds no
    path and no URL, and so no home folder and no credentials. Nothing is imported.

    Args:
        distribution: The distribution's name, or the name of a module that it provides.

    Examples:
        >>> print(report("packaging"))  # doctest: +ELLIPSIS
        Python ...
    """
    if not isinstance(distribution, str) or not is_distribution_name(distribution):
        raise ValueError("A report needs a distribution's name, such as 'ray', and nothing more.")
    subject = check(distribution)._subject
    found = installed(distribution) or (subject.distribution if subject else None)
    own = check_distribution(Requirement(found.name if found else distribution))
    rows = [("REQUIREMENT", "VERSION", "STATUS", "NEEDED BY"), (*next(rows_of(own)), "")]
    for text, users in _users_of_requirements(found).items() if found else ():
        for requirement, version, outcome in rows_of(check_distribution(Requirement(text))):
            need = (outcome, " ".join(users)) if users else ("-", "another platform or Python")
            rows.append((_without_url(requirement), version, *need))
    python = f"{platform.python_version()} ({platform.python_implementation()})"
    return f"{table([('Python', python), ('Platform', platform.platform())])}\n\n{table(rows)}"


def _users_of_requirements(distribution: Distribution) -> dict[str, dict[str, None]]:
    """Map each requirement to what needs it here: the distribution itself, or some extras."""
    users: dict[str, dict[str, None]] = {}
    extras = sorted(distribution.extras)
    for each in parse_declared(distribution.requirements):
        if normalize(each.name) != distribution.key:
            names = [f"[{extra}]" for extra in extras if each.applies(extra)]
            needing = dict.fromkeys([distribution.name] if each.applies() else names)
            users.setdefault(_without_url(each.text), {}).update(needing)
    return users


def _without_url(requirement: str) -> str:
    return requirement.partition(" @ ")[0]

"""The result of a check, and the error that carries one."""

from __future__ import annotations

import os

from depcheck._metadata import Distribution
from depcheck._names import public
from depcheck._owners import owner_of
from depcheck._text import printable, redact
from depcheck._unowned import declared_version

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal

    from depcheck._commands import Action
    from depcheck._locate import Module

    Reason = Literal["missing", "wrong-version", "broken"]


class Subject:
    """The module or distribution that a requirement names. A module's owner is found on demand."""

    known_version: str | None = None  # Python itself and an unpickled status have only this.

    def __init__(self, module: Module | None, distribution: Distribution | None = None) -> None:
        self.module = module
        self._distribution = distribution
        self._is_settled = distribution is not None

    @property
    def distribution(self) -> Distribution | None:
        if self.module and not self._is_settled:
            self._distribution = owner_of(self.module)
            self._is_settled = True
        return self._distribution

    @property
    def version(self) -> str | None:
        if self.distribution:
            return self.distribution.version
        return declared_version(self.module.name) if self.module else self.known_version


class Problem:
    """Why a requirement is not satisfied, and what an installer can do about it.

    The `remedy` is an action, the requirement to give the installer, and what is installed now. The
    requirement is None if an install would help, but the distribution's name is not known.
    """

    def __init__(
        self,
        reason: Reason,
        detail: str,
        remedy: tuple[Action, str | None, Distribution | None] | None = None,
        cause: BaseException | None = None,
    ) -> None:
        self.reason = reason
        self.detail = detail
        self.remedy = remedy
        self.cause = cause

    def explain(self, need: str, fix: str | None) -> str:
        return printable(redact(f"{need}, but {self.detail}." + (f" Run: {fix}" if fix else "")))

    def to_data(self) -> tuple[Any, ...]:
        # Leave out the cause: another package's exception may not pickle, and the error must
        # still reach a parent process.
        action, requirement, present = self.remedy or (None, None, None)
        return self.reason, self.detail, action, requirement, present and present.path

    @staticmethod
    def from_data(data: tuple[Any, ...]) -> Problem:
        reason, detail, action, requirement, path = data
        present = path and Distribution(*os.path.split(path))
        return Problem(reason, detail, action and (action, requirement, present))


@public
class Status:
    """The result of `check`: true if the requirement is satisfied. `str(status)` explains it."""

    __slots__ = ("_problem", "_requirement", "_requirements", "_subject")

    def __init__(
        self,
        requirement: str,
        subject: Subject | None,
        problem: Problem | None = None,
        requirements: tuple[Status, ...] = (),
    ) -> None:
        self._requirement = requirement
        self._subject = subject
        self._problem = problem
        self._requirements = requirements

    @property
    def requirement(self) -> str:
        """The requirement that was checked."""
        return self._requirement

    @property
    def version(self) -> str | None:
        """The installed version, or None if there is none or it is unknown."""
        return self._subject.version if self._subject else None

    @property
    def reason(self) -> Reason | None:
        """`"missing"`, `"wrong-version"` or `"broken"`; None if the requirement is satisfied."""
        return self._problem.reason if self._problem else None

    @property
    def fix(self) -> str | None:
        """The shell command that fixes it, or None if none is needed or none is known."""
        if not (self._problem and self._problem.remedy):
            return None
        from depcheck._commands import command_to

        action, requirement, present = self._problem.remedy
        return command_to(action, requirement, present) if requirement else None

    @property
    def cause(self) -> BaseException | None:
        """The exception that the import raised, with `deep=True`."""
        return self._problem.cause if self._problem else None

    @property
    def requirements(self) -> tuple[Status, ...]:
        """The status of each requirement that the extras add."""
        return self._requirements

    def __bool__(self) -> bool:
        return self._problem is None

    def __str__(self) -> str:
        if self._problem:
            return self._problem.explain(f"{self.requirement} is needed", self.fix)
        if self._subject is None:
            return printable(f"{self.requirement} is not needed here.")
        version = f" ({self.version})" if self.version else ""
        return printable(f"{self.requirement} is available{version}.")

    def __repr__(self) -> str:
        return f"<Status of {self.requirement!r}: {self.reason or 'holds'}>"

    def __copy__(self) -> Status:
        # Keeps the cause, which `__getstate__` leaves out.
        return Status(self._requirement, self._subject, self._problem, self._requirements)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "requirement": self._requirement,
            "is_needed": self._subject is not None,
            "version": self.version,
            "problem": self._problem and self._problem.to_data(),
            "requirements": self._requirements,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._requirement = state["requirement"]
        self._requirements = state["requirements"]
        self._problem = state["problem"] and Problem.from_data(state["problem"])
        self._subject = Subject(None) if state["is_needed"] else None
        if self._subject:
            self._subject.known_version = state["version"]


@public
class MissingDependencyError(ModuleNotFoundError):
    """A requirement is not satisfied.

    It is a `ModuleNotFoundError`, and so an `ImportError`, like the error of a failed import.

    Attributes:
        status: The failed check.
    """

    status: Status


def error_for(
    status: Status, feature: str | None = None, install_hint: str | None = None
) -> MissingDependencyError:
    """Build the error for a failed check."""
    from depcheck._commands import command_to

    assert status._problem is not None
    fix = status.fix
    # Installing the hint, such as "mylib[plots]", would not repair a broken package.
    if install_hint and status._problem.remedy and status.reason != "broken":
        fix = command_to("install", install_hint, None, conda=False)
    need = f"{feature} needs {status.requirement}" if feature else f"{status.requirement} is needed"
    error = MissingDependencyError(status._problem.explain(need, fix))
    error.status = status
    if status.cause:
        error.__cause__ = status.cause
    return error

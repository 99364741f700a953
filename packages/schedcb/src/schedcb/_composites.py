"""The schedules that are made of other schedules."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer, lr_scheduler

from schedcb import _timm
from schedcb._lengths import Interval, Length, LengthResolver
from schedcb._named import NamedSchedule, Options
from schedcb._schedule import Schedule
from schedcb._torch_compat import unaliased_initial_rates
from schedcb._values import listed

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Members must keep these defaults, because only the composite is attached and stepped.
_COMPOSITE_OPTIONS = {"warmup": None, "param": "lr", "tokens_per_step": None, "on_change": "adopt"}


class _Composite(NamedSchedule):
    def __init__(
        self, options: Mapping[str, Any], schedulers: Iterable[Schedule], /, **arguments: Any
    ) -> None:
        members = listed("schedulers", schedulers)
        if not members:
            raise ValueError(f"{type(self).__name__} needs at least one schedule.")
        for number, member in enumerate(members):
            self._check_member(f"schedulers[{number}]", member)
        if explicit := _explicit_intervals(options, members):
            options = {**options, "interval": self._common_interval(explicit)}
        elif _any_counts_tokens(members, options.get("tokens_per_step")):
            self._default_interval = "step"
        else:
            self._default_interval = self._common_interval({member.interval for member in members})
        super().__init__(options, schedulers=members, **arguments)

    def _check_member(self, name: str, member: object) -> None:
        composite = type(self).__name__
        if not isinstance(member, Schedule):
            raise TypeError(
                f"{name} is a {type(member).__module__}.{type(member).__name__}. {composite} takes "
                "schedules from schedcb, which have no optimizer."
            )
        if member.monitor is not None:
            raise ValueError(
                f"{name} monitors a metric, which torch's {composite} can't pass on. Attach it "
                "to the same optimizer as a schedule of its own."
            )
        for option, default in _COMPOSITE_OPTIONS.items():
            if getattr(member, option) != default:
                raise ValueError(f"{name} has {option}=. Give that to the {composite} instead.")
        is_own_argument = isinstance(member, NamedSchedule) and "total_steps" in member._arguments
        if member.total_steps is not None and not is_own_argument:
            raise ValueError(f"{name} has total_steps=. Give that to the {composite} instead.")

    def _common_interval(self, intervals: set[Interval]) -> Interval:
        if len(intervals) > 1:
            raise ValueError(
                f"The members of a {type(self).__name__} step together, but some have "
                "interval='step' and some 'epoch'. Give interval= to the "
                f"{type(self).__name__}, and don't give a member a different one."
            )
        return intervals.pop()

    def _counts_tokens(self, tokens_per_step: object) -> bool:
        members = self._arguments["schedulers"]
        is_own = super()._counts_tokens(tokens_per_step)
        return is_own or _any_counts_tokens(members, tokens_per_step)

    def _build(self, optimizer: Optimizer, arguments: dict[str, Any]) -> Any:
        members = zip(self._arguments["schedulers"], arguments["schedulers"], strict=True)
        built = [member._build(optimizer, own) for member, own in members]
        if any(map(_timm.is_timm, built)):
            raise TypeError(
                f"{type(self).__name__} can't hold a scheduler from timm. Use it alone."
            )
        with unaliased_initial_rates(optimizer, built):
            return super()._build(optimizer, arguments | {"schedulers": built})

    def _check_by_building(self) -> None:
        """The members have checked their own arguments."""


def _any_counts_tokens(members: list[Schedule], tokens_per_step: object) -> bool:
    named = [member for member in members if isinstance(member, NamedSchedule)]
    return any(member._counts_tokens(tokens_per_step) for member in named)


def _explicit_intervals(options: Mapping[str, Any], members: list[Schedule]) -> set[Interval]:
    return ({options["interval"]} if "interval" in options else set()) | {
        member.interval
        for member in members
        if not isinstance(member, NamedSchedule) or "interval" in member._options
    }


class SequentialLR(_Composite):
    """Runs one schedule after another, switching at each milestone.

    A member's length defaults to its own phase. A length such as "10%" refers to the whole run.
    """

    _scheduler_class = lr_scheduler.SequentialLR
    _lengths = ("milestones",)

    def __init__(
        self,
        schedulers: Sequence[Schedule],
        milestones: Iterable[Length],
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        milestones = listed("milestones", milestones)
        super().__init__(options, schedulers, milestones=milestones, last_epoch=last_epoch)
        needed = len(self._arguments["schedulers"]) - 1
        if len(milestones) != needed:
            raise ValueError(
                f"{needed + 1} schedules need {needed} milestones between them, not {milestones}."
            )

    def _resolve(self, resolver: LengthResolver) -> dict[str, Any]:
        arguments = super()._resolve(resolver)
        milestones = arguments["milestones"]
        if milestones != sorted(milestones):
            raise ValueError(f"The milestones must be in order, but they resolve to {milestones}.")
        phases = map(resolver.phase, [0, *milestones], [*milestones, None])
        members = zip(arguments["schedulers"], phases, strict=True)
        return arguments | {"schedulers": [member._resolve(phase) for member, phase in members]}


class ChainedScheduler(_Composite):
    """Steps all of its schedules at each interval, one after another."""

    _scheduler_class = lr_scheduler.ChainedScheduler

    def __init__(self, schedulers: Sequence[Schedule], **options: Unpack[Options]) -> None:
        super().__init__(options, schedulers)

    def _resolve(self, resolver: LengthResolver) -> dict[str, Any]:
        return {
            "schedulers": [member._resolve(resolver) for member in self._arguments["schedulers"]]
        }

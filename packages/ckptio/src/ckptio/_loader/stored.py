"""A loader's state: write it, read each version of it, and fit it to this rank."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from ckptio._loader import layout
from ckptio._loader.order import HEAD
from ckptio._loader.seeded import SeededSource
from ckptio._loader.source import Record, place
from ckptio._loader.sources import ITERABLE, MAP_STYLE, OTHER, Setup
from ckptio._loader.stream import START

_VERSION = 2
_COMMON_KEYS = {"rank", "ranks", "settings", "fixed_seeds", "epoch"}
_KEYS = {
    1: {"seed", "own_seeds", "position", "offset", "checksum", "streams", *_COMMON_KEYS},
    2: {"kind", "is_seeded", "initial_seed", "loops", "source", *_COMMON_KEYS},
}


def header(setup: Setup) -> Record:
    rank, ranks = layout.rank_of(setup.plain)
    return {
        "version": _VERSION,
        "kind": setup.kind,
        "is_seeded": setup.is_seeded,
        "initial_seed": None if setup.is_seeded else torch.initial_seed(),
        "rank": rank,
        "ranks": ranks,
        "settings": setup.settings,
        "fixed_seeds": setup.fixed_seeds,
    }


def is_seeded(state: Any) -> bool:
    return isinstance(state, Mapping) and bool(state.get("is_seeded", "seed" in state))


def read(state: Any, setup: Setup) -> Record:
    """Return the state in the current version, or raise if it does not fit the loader."""
    current = upgraded(state, setup)
    if changed := changes(current, setup):
        raise ValueError(
            f"The loader has changed since it was saved: {described(changed)}. Build it as before, "
            f"or restore without it and set loader.epoch = {state['epoch']} to start that "
            "epoch again."
        )
    return current


def upgraded(state: Any, setup: Setup) -> Record:
    """Return the state in the current version, or raise if it is of none that is known."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if not isinstance(version, int) or version not in _KEYS or not state.keys() >= _KEYS[version]:
        raise ValueError(
            f"Expected the state_dict() of a ResumableLoader, up to version {_VERSION}; got "
            f"version {version!r}. If a later ckptio wrote it, upgrade."
        )
    return _from_version_1(state, setup) if version == 1 else dict(state)


def changes(state: Record, setup: Setup) -> dict[str, tuple[Any, Any]]:
    """Return the saved and the present value of each setting that differs."""
    saved, given = _compared_settings(state, setup)
    return {name: (saved[name], now) for name, now in given.items() if saved[name] != now}


def described(changed: Mapping[str, tuple[Any, Any]]) -> str:
    facts = (f"its {name} was {was} and is now {now}" for name, (was, now) in changed.items())
    return ", and ".join(facts)


def for_this_rank(state: Record, setup: Setup) -> Record:
    rank, ranks = layout.rank_of(setup.plain)
    if state["ranks"] != ranks:
        return _on_other_ranks(state, setup, rank, ranks)
    if state["rank"] != rank:
        return _from_other_rank(state, setup, rank)
    if setup.fixed_seeds not in (None, state["fixed_seeds"]):
        _warn(
            "The Hugging Face dataset has other seeds than when it was saved, so the run won't "
            "continue bit for bit. Pass a fixed seed= to shuffle and interleave_datasets."
        )
    return state


def _compared_settings(state: Record, setup: Setup) -> tuple[Record, Record]:
    saved = dict(state["settings"])
    given = dict(setup.settings)
    if state["ranks"] != layout.rank_of(setup.plain)[1]:
        if not _is_reshardable(state, setup):
            return {}, {}  # The epoch starts again, so no position can be misread.
        del given["batch size"]  # The position is kept in samples.
    saved["kind"] = state["kind"]
    given["kind"] = setup.kind
    for loop in state["loops"]:
        if state["kind"] == ITERABLE and loop["position"] and "readers" in loop:
            name = "number of workers for an iterable dataset"  # Each has a stream of its own.
            saved[name] = len(loop["readers"])
            given[name] = setup.plain.num_workers or 1
    return saved, given


def _is_reshardable(state: Record, setup: Setup) -> bool:
    name = "DistributedSampler"
    return bool(state["settings"][name] and setup.settings[name] and setup.can_skip)


def _on_other_ranks(state: Record, setup: Setup, rank: int, ranks: int) -> Record:
    if not _is_reshardable(state, setup):
        _warn(
            f"The loader was saved on {state['ranks']} ranks, and there are {ranks}. Only a "
            f"DistributedSampler's epoch can be divided anew, so epoch {state['epoch']} starts "
            "from its beginning, and the run won't continue bit for bit."
        )
        return state | {"loops": [], "source": {}}
    samples_per_step = (state["settings"]["batch size"] or 1) * state["ranks"]
    loops = [
        place(loop["epoch"], offset=loop["offset"] + loop["position"] * samples_per_step)
        for loop in state["loops"]
    ]
    kept = {"seeds", "shift", "generators"} if state["rank"] == rank else {"seeds", "shift"}
    source = {name: value for name, value in state["source"].items() if name in kept}
    return state | {"loops": loops, "source": source}


def _from_other_rank(state: Record, setup: Setup, rank: int) -> Record:
    """Take the position from a state that only one rank saved. The rest is that rank's own."""
    if isinstance(setup.source, SeededSource):
        own = dataclasses.replace(setup.source.seeds, twins=state["source"]["seeds"]["twins"])
        source = {"seeds": dataclasses.asdict(own)}
        has_same_seeds = source["seeds"] == state["source"]["seeds"]
    else:
        source = {}
        has_same_seeds = torch.initial_seed() == state["initial_seed"]
    is_shared = has_same_seeds and setup.kind == MAP_STYLE
    if not (is_shared and setup.is_seeded):
        _warn(
            f"Rank {rank} was given the loader state of rank {state['rank']}, so the run may not "
            "continue bit for bit. Save each rank's own, as CheckpointManager does if every "
            "rank calls save."
        )
    if not is_shared:
        loops = [place(each["epoch"], each["position"], each["offset"]) for each in state["loops"]]
        return state | {"loops": loops, "source": source}
    history = list(map(_unchecked, state["source"]["history"]))
    loops = list(map(_unchecked, state["loops"]))
    return state | {"loops": loops, "source": state["source"] | {"history": history}}


def _unchecked(loop: Record) -> Record:
    return loop | {"order": loop.get("order", {}) | {"head": None, "last": None}}


def _from_version_1(old: Mapping[str, Any], setup: Setup) -> Record:
    """Convert the state of a loader that always seeded by position, and had one loop."""
    epoch = old["epoch"]
    is_iterable = bool(old["streams"] or old["previous_stream"])
    loop = place(epoch, old["position"], old["offset"])
    history = []
    if old["streams"]:
        loop |= _streams_from_version_1(old["streams"], has_ended=False)
    if old["previous_stream"] and old["previous_stream"]["shortcut"]:
        ended = _streams_from_version_1([old["previous_stream"]], has_ended=True)
        history = [place(epoch - 1) | ended]
    if old["checksum"] is not None:
        loop["order"] = {"drawn": HEAD, "head": old["checksum"]}
    if old["sampler_has_memory"]:
        history = [place(each) | {"order": {"is_used_up": True}} for each in range(epoch)]
    is_unknown = not (is_iterable or old["position"]) and setup.kind != OTHER
    seeds = {"seed": old["seed"], "own_seeds": old["own_seeds"], "twins": None}
    return {name: old[name] for name in _COMMON_KEYS} | {
        "kind": setup.kind if is_unknown else ITERABLE if is_iterable else MAP_STYLE,
        "is_seeded": True,
        "initial_seed": None,
        "loops": [loop] if old["position"] or old["offset"] else [],
        "source": {"seeds": seeds, "history": history},
        "keeps_looking": False,
        "has_just_looked": False,
    }


def _streams_from_version_1(streams: list[Record], *, has_ended: bool) -> Record:
    readers = []
    for stream in streams:
        shortcut = stream["shortcut"] and stream["shortcut"] | {"generators": {}}
        added = {"shortcut": shortcut, "memory": None, "has_ended": has_ended}
        readers.append(START | stream | added)
    _, last = max((stream["count"], worker) for worker, stream in enumerate(streams))
    return {"readers": readers, "turn": (last + 1) % len(streams), "start": None}


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)

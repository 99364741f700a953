"""Any ordinary value in the state comes back in place, or as the type that it was."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import inspect
import itertools
import logging
import random
import re
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ckptio
from testkit.compare import assert_identical

Transition = collections.namedtuple("Transition", "observation reward")


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


@dataclasses.dataclass
class Meter:
    total: float = 0.0
    recent: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    size: int
    table: dict


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Tagged(list):
    pass


def tagged(n):
    value = Tagged([n])
    value.tag = np.float32(n)
    return value


def drawn(generator, count):
    for _ in range(count):
        draw(generator)
    return generator


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator).item()
    return generator.random()


# Each is a function of a number. `n` is 0 in a new run and 3 in the saved one.
MUTABLE = {
    "array": lambda n: np.full((2, 3), n, "f4"),
    "Fortran array": lambda n: np.asfortranarray(np.arange(6).reshape(2, 3) * n),
    "strided array": lambda n: (np.arange(12) * n)[::-2],
    "array of no dimension": lambda n: np.array(n, "u2"),
    "array of text": lambda n: np.array([str(n), "ab"]),
    "array of records": lambda n: np.array([(n, n)], [("a", ">i4"), ("b", "M8[s]")]),
    "array of objects": lambda n: np.array([{"n": n}, None], object),
    "bytearray": lambda n: bytearray(range(n)),
    "Counter": lambda n: collections.Counter(range(n)),
    "dataclass": lambda n: Meter(n / 2, list(range(n))),
    "defaultdict": lambda n: collections.defaultdict(list, {k: [k] for k in range(n)}),
    "deque": lambda n: collections.deque([Transition(np.ones(2) * k, k) for k in range(n)], 5),
    "dict that is its attributes": lambda n: Attributes(a=n),
    "dict with odd keys": lambda n: {(np.int64(k), Phase.MAIN): np.ones(1) for k in range(n)},
    "list with an attribute": tagged,
    "Namespace": lambda n: argparse.Namespace(lr=n, folder=Path(str(n))),
    "set": lambda n: {*range(n), frozenset([n])},
    "SimpleNamespace": lambda n: types.SimpleNamespace(n=np.bool_(n)),
    "UserDict": lambda n: collections.UserDict(n=n),
}
IMMUTABLE = {
    "NumPy's scalars": lambda n: (np.float16(n / 7), np.str_(n), np.datetime64(n, "D")),
    "dtype": lambda n: np.dtype(f"S{n + 1}"),
    "enum": lambda n: Phase.MAIN if n else Phase.WARM,
    "frozen dataclass": lambda n: Frozen(n, {"n": n}),
    "named tuple": lambda n: Transition(n, range(n)),
    "standard values": lambda n: (
        datetime.datetime(2020, 1, n + 1),
        datetime.timedelta(n),
        decimal.Decimal(n),
        re.compile("a" * n),
    ),
    "torch's version": lambda n: type(torch.__version__)(f"2.{n}"),
}
GENERATORS = {
    "NumPy": lambda: np.random.default_rng(1),
    "Philox": lambda: np.random.Generator(np.random.Philox(1)),
    "RandomState": lambda: np.random.RandomState(1),
    "Python": lambda: random.Random(1),
    "torch": lambda: torch.Generator().manual_seed(1),
}


@pytest.mark.parametrize("kind", MUTABLE)
def test_a_mutable_value_is_updated_in_place_at_any_depth(kind, run):
    make = MUTABLE[kind]
    run.save({"top": make(3), "deep": {"in": (Meter(recent=[make(3)]),)}})
    top, deep = make(0), make(0)
    state = run.restore({"top": top, "deep": {"in": (Meter(recent=[deep]),)}})
    assert state["top"] is top
    assert state["deep"]["in"][0].recent[0] is deep
    assert repr(top) == repr(deep) == repr(make(3))


@pytest.mark.parametrize("kind", [*MUTABLE, *IMMUTABLE])
def test_a_value_without_a_twin_comes_back_as_its_type(kind, run):
    make = (MUTABLE | IMMUTABLE)[kind]
    run.save({"placeholder": make(3), "grown": [make(3)]})
    state = run.restore({"placeholder": None, "grown": []})
    for value in state["placeholder"], *state["grown"]:
        assert (type(value), repr(value)) == (type(make(3)), repr(make(3)))
        assert repr(getattr(value, "__dict__", None)) == repr(getattr(make(3), "__dict__", None))


@pytest.mark.parametrize("kind", IMMUTABLE)
def test_an_immutable_value_is_written_back_to_its_holder(kind, run):
    make = IMMUTABLE[kind]
    run.save({"top": make(3), "meter": Meter(make(3))})
    state = run.restore({"top": make(0), "meter": (meter := Meter(make(0)))})
    assert repr(state["top"]) == repr(meter.total) == repr(make(3))


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_generator_goes_on(kind, run):
    saved = drawn(GENERATORS[kind](), 3)
    run.save({"live": saved, "lazy": Meter(drawn(GENERATORS[kind](), 3))})
    run.restore({"live": (live := GENERATORS[kind]()), "lazy": (meter := Meter(None))})
    assert draw(live) == draw(meter.total) == draw(saved)


def test_a_generator_spawns_the_same_children(run):
    saved = np.random.default_rng(1)
    saved.spawn(2)
    run.save({"generator": saved})
    restored = run.restore({"generator": None})["generator"]
    assert restored.spawn(1)[0].random() == saved.spawn(1)[0].random()


def test_torch_alone_opens_the_step(path):
    state = {kind: make(3) for kind, make in (MUTABLE | IMMUTABLE).items()}
    state |= {kind: make() for kind, make in GENERATORS.items()}
    with ckptio.CheckpointManager(path) as manager:
        manager.save(1, state | {"modules": [nn.Linear(1, 1)]})
    loaded = torch.load(manager.path(1), weights_only=True)
    assert list(loaded) == [*state, "modules"]
    assert_identical(loaded["array"], torch.full((2, 3), 3.0))
    assert loaded["dataclass"] == {"total": 1.5, "recent": [0, 1, 2]}
    assert list(loaded["modules"][0]) == ["weight", "bias"]


def test_any_nesting_of_them_comes_back(path):
    hypothesis = pytest.importorskip("hypothesis")
    st = hypothesis.strategies
    makers = st.sampled_from([*MUTABLE.values(), *IMMUTABLE.values()])
    values = st.recursive(
        st.builds(lambda make, n: make(n), makers, st.integers(0, 3)) | st.none(),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.tuples(inner, inner)
            | st.dictionaries(st.sampled_from("ab"), inner)
            | st.builds(Meter, inner)
        ),
        max_leaves=6,
    )
    folders = itertools.count()

    @hypothesis.settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @hypothesis.given(values, values)
    def check(saved, live):
        with ckptio.CheckpointManager(path / str(next(folders)), background=False) as manager:
            manager.save(1, {"value": [saved]})
            manager.restore({"value": (holder := [live])})
        assert contents_of(holder[0]) == contents_of(saved)

    check()


def contents_of(value):
    """The live object supplies a container's class, so compare what is inside."""
    if isinstance(value, Meter):
        return contents_of([value.total, value.recent])
    if isinstance(value, dict):
        return {repr(key): contents_of(item) for key, item in value.items()}
    return list(map(contents_of, value)) if isinstance(value, (list, tuple)) else repr(value)


class Agent:
    def __init__(self, seed, device):
        torch.manual_seed(seed)
        self.networks = [nn.Linear(2, 2, device=device) for _ in range(2)]
        self.temperature = nn.Parameter(torch.rand(1, device=device))
        self.weights = [self.temperature, *self.networks[0].parameters()]
        self.optimizers = {"all": torch.optim.Adam(self.weights)}
        self.act = torch.tanh
        self.lock = threading.Lock()
        self.me = self

    def learn(self):
        self.optimizers["all"].zero_grad()
        sum(self.act(each).sum() for each in self.weights).backward()
        self.optimizers["all"].step()
        return [each.tolist() for each in self.weights]


def test_the_stateful_objects_inside_are_restored_and_code_is_left(run, device):
    (saved := Agent(0, device)).learn()
    run.save({"agent": saved})
    agent = Agent(1, device)
    before = dict(vars(agent)), list(agent.weights)
    run.restore({"agent": agent})
    assert all(getattr(agent, name) is value for name, value in before[0].items())
    assert all(a is b for a, b in zip(agent.weights, before[1], strict=True))
    assert agent.learn() == saved.learn()
    assert_identical(agent.networks[1].state_dict(), saved.networks[1].state_dict())


def test_a_part_that_does_not_fit_is_named_and_nothing_changes(run):
    run.save({"n": [1], "networks": [nn.Linear(1, 1), nn.Linear(2, 2)]})
    for networks, problem in [
        ([nn.Linear(1, 1), nn.Linear(3, 3)], r"state\['networks'\]\[1\]: size mismatch"),
        ([nn.Linear(1, 1)], r"state\['networks'\]\[1\] can't be restored.*built before"),
        ([nn.Linear(n, n) for n in (1, 2, 3)], r"no entry for \['networks.2'\]"),
    ]:
        with pytest.raises(ValueError, match=problem):
            run.restore(state := {"n": [0], "networks": networks})
        assert state["n"] == [0]


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (collections.deque([1], maxlen=2), collections.deque(maxlen=3)),
        (np.ones(2), np.zeros(3)),
        (np.ones(2), np.zeros(2, np.float32)),
        ({"a": 1}, []),
    ],
)
def test_an_entry_that_would_be_swapped_behind_its_variable_is_refused(saved, live, run):
    run.save({"n": [1], "buffer": saved})
    with pytest.raises(ValueError, match=r"state\['buffer'\].*in place.*None"):
        run.restore(state := {"n": [0], "buffer": live})
    assert state["n"] == [0]
    with pytest.warns(UserWarning, match="buffer"):
        assert run.restore(state, strict=False)["buffer"] is live
    assert repr(run.restore(state | {"buffer": None})["buffer"]) == repr(saved)


def test_entries_that_the_loop_assigns_are_replaced_in_silence(run, caplog):
    weights = nn.Linear(1, 1).state_dict()
    run.save({"losses": np.ones(2), "best": weights, "a": (shared := [1]), "b": shared})
    state = run.restore({"losses": np.zeros(0), "best": {}, "a": [], "b": []})
    assert (state["losses"].tolist(), state["a"], state["b"]) == ([1, 1], [1], [1])
    assert_identical(state["best"], weights)
    assert caplog.messages == []


def test_a_listed_object_is_stored_once_and_found_from_its_other_place(run, path):
    model = nn.Linear(300, 300)
    run.save({"holder": Meter(model), "model": model})
    assert sum(each.stat().st_size for each in path.rglob("*")) < 1.2 * model.weight.nbytes
    run.restore({"holder": Meter(fresh := nn.Linear(300, 300))})
    assert_identical(fresh.state_dict(), model.state_dict())


def test_aliases_stay_aliases_and_separate_values_stay_apart(run):
    shared = np.ones(2)
    run.save({"pool": [shared], "current": shared, "rows": [np.ones(1), np.zeros(1)]})
    current = np.zeros(2)
    state = run.restore({"pool": [], "current": current, "rows": [np.zeros(1)] * 2})
    assert state["pool"][0] is state["current"] is current
    assert [each.tolist() for each in (current, *state["rows"])] == [[1, 1], [1], [0]]


@pytest.mark.parametrize("library", [np, torch])
def test_a_view_stays_a_view_and_overwrites_nothing(library, run):
    def build(position, scale):
        data, outside = library.arange(6).reshape(3, 2) * scale, library.arange(6)
        views = {"row": data[position], "column": data[:, 0], "window": outside[position:][:2]}
        return {"views": views, "data": [data]}, outside

    run.save(build(2, 10)[0])
    state, outside = build(0, 1)
    (data,), column = state["data"], state["views"]["column"]
    views = run.restore(state)["views"]
    assert (state["data"][0] is data, views["column"] is column) == (True, True)
    assert (outside.tolist(), views["window"].tolist()) == ([0, 1, 2, 3, 4, 5], [2, 3])
    views["row"] += 1
    assert data.tolist() == [[0, 10], [20, 30], [41, 51]]


@pytest.mark.parametrize("library", [torch, np])
@pytest.mark.parametrize("was_transposed", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True, None])
def test_a_view_follows_its_base_into_another_memory_order(
    library, was_transposed, is_transposed, run
):
    def build(is_transposed, scale):
        data = library.arange(12) * scale
        base = data.reshape(4, 3).T if is_transposed else data.reshape(3, 4)
        views = {"row": base[1], "block": base[1:, ::2], "diagonal": base.diagonal()}
        return {"base": base, **views, "across rows": data[2:7]}

    saved = build(was_transposed, 10)
    run.save({"values": saved})
    live = dict.fromkeys(saved) if is_transposed is None else build(is_transposed, 1)
    live = run.restore({"values": live})["values"]
    assert {key: live[key].tolist() for key in saved} == {k: v.tolist() for k, v in saved.items()}
    for values in live, saved:
        values["base"] += 1
    for key in "row", "block", "diagonal":
        assert live[key].tolist() == saved[key].tolist()


def test_arrays_and_objects_in_a_state_dict_come_back(run):
    class Buffer:
        def state_dict(self):
            return {"items": collections.deque([Transition(np.ones(2), np.float32(1))], 3)}

        def load_state_dict(self, state):
            self.loaded = state

    run.save({"buffer": Buffer()})
    assert repr(run.restore({"buffer": Buffer()})["buffer"].loaded) == repr(Buffer().state_dict())


def test_a_table_of_tables_keeps_its_factories(run):
    def table():
        return collections.defaultdict(lambda: collections.defaultdict(lambda: 7))

    (saved := table())["a"]["b"] += 1
    run.save({"table": saved})
    restored = run.restore({"table": table()})["table"]
    assert (restored["a"]["b"], restored["a"]["new"]) == (8, 7)


def test_the_live_object_supplies_the_class_and_keeps_new_attributes(run):
    class Counter:
        def __init__(self):
            self.total = 5

    run.save({"meter": Counter()})
    Counter.__qualname__ = "Renamed"
    run.restore({"meter": (meter := Meter(recent=[1]))})
    assert meter == Meter(5, [1])


def test_no_code_of_a_saved_class_runs(run):
    calls = []

    class Loud:
        def __init__(self):
            calls.append("init")
            self.n = 1

        def __setstate__(self, state):
            calls.append("setstate")

    class Handle:
        def __del__(self):
            calls.append("del")

    run.save({"loud": Loud(), "handle": (handle := Handle()), "call": [Meter(random.seed)]})
    assert (run.restore({"loud": None})["loud"].n, calls) == (1, ["init"])
    for name in "handle", "call":
        with pytest.raises(ValueError, match="has to be built before the restore"):
            run.restore({name: None})
    assert (calls, handle is not None) == (["init"], True)


class Simulator:
    """As gymnasium's MuJoCo environments, it pickles only its constructor's arguments."""

    def __init__(self):
        self.data = (n for n in range(9))

    def __reduce__(self):
        return Simulator, ()


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize("call", ["save", "restore"])
def test_state_that_cannot_be_seen_is_refused_at_the_first_call(call, weights_only, path):
    manager = ckptio.CheckpointManager(path, weights_only=weights_only)
    with pytest.raises(TypeError, match=r"state\['envs'\]\[0\]\['data'\] is a builtins.generator"):
        getattr(manager, call)(*[1][: call == "save"], {"envs": [Simulator()]})
    assert not path.exists()


def test_environments_in_other_processes_are_refused(path):
    gym = pytest.importorskip("gymnasium")
    envs = gym.make_vec("CartPole-v1", 1, vectorization_mode="async")
    try:
        with pytest.raises(TypeError, match=r"state\['envs'\].*can't see"):
            ckptio.CheckpointManager(path).restore({"envs": envs})
    finally:
        envs.close()


def test_objects_that_an_earlier_release_pickled_are_restored_in_place(path):
    saved = {"meter": Meter(2, [np.ones(2), [nn.Linear(1, 1)]]), "spare": Meter(3)}
    ckptio.save(saved, path / "step-000001.pt")
    array, model = np.zeros(2), nn.Linear(1, 1)
    state = {"meter": (meter := Meter(0, [array, [model]])), "spare": None}
    ckptio.CheckpointManager(path, weights_only=False).restore(state)
    assert (meter.total, array.tolist(), state["spare"]) == (2, [1, 1], Meter(3))
    assert_identical(model.state_dict(), saved["meter"].recent[1][0].state_dict())


def test_a_setting_that_the_user_changed_and_the_restore_overwrites_is_logged(path, caplog):
    def start(lr):
        state = {"args": argparse.Namespace(lr=lr, seed=1), "stats": {"seen": 0}}
        with ckptio.CheckpointManager(path) as manager:
            step = manager.restore(state) or 0
            state["stats"]["seen"] += 5
            manager.save(step + 1, state)
        return state["args"].lr

    with caplog.at_level(logging.WARNING, "ckptio"):
        assert (start(0.1), start(0.1), caplog.text) == (0.1, 0.1, "")
        assert start(0.5) == 0.1
    (message,) = caplog.messages
    assert "state['args']['lr'] was 0.5, and is now 0.1" in message


def test_nan_in_an_array_is_not_nan_in_the_weights(run):
    run.save({"returns": np.full(2, np.nan)})
    assert np.isnan(run.restore({"returns": np.zeros(2)})["returns"]).all()


def test_what_a_class_is_made_of_and_a_read_only_array_are_left(run):
    def build():
        members = dict(inspect.getmembers(collections.UserDict))  # As SB3's wrappers keep them.
        return {"members": members, "hint": int | None, "table": np.broadcast_to(1.0, (3,))}

    run.save(build())
    before = dict(state := build())
    assert all(run.restore(state)[name] is before[name] for name in before)


def test_a_value_that_is_too_deep_to_restore_is_refused(run):
    def chain(length):
        return functools.reduce(lambda inner, _: Meter(inner), range(length), None)

    with pytest.raises(TypeError, match=r"state\['chain'\].*more than 150 levels"):
        run.save({"chain": chain(151)})
    run.save({"chain": chain(149)})
    assert run.restore({"chain": None})["chain"] == chain(149)


def test_a_tensor_that_was_another_objects_gets_the_saved_values_and_harms_none(run):
    def build(seed, layer):
        (agent := Agent(seed, "cpu")).learn()
        moment = agent.optimizers["all"].state[agent.temperature]["exp_avg"]
        return {"agent": agent, "held": [agent.networks[layer].weight.detach(), moment]}

    run.save(saved := build(0, 1))
    state = run.restore(build(1, 0))
    assert [each.tolist() for each in state["held"]] == [each.tolist() for each in saved["held"]]
    assert state["agent"].learn() == saved["agent"].learn()

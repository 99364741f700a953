"""`swap_attributes`."""

import asyncio
import builtins
import importlib
import importlib.machinery
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from depcheck import lazy_import, swap_attributes

CODE = "op, fast, faster = 'op', 'fast', 'faster'\n"
FAST = {"op": "fast"}


@pytest.fixture
def ops(modules):
    modules({"ops.py": CODE})
    return importlib.import_module("ops")


@pytest.mark.parametrize("form", [str, importlib.import_module, lazy_import])
def test_a_block_swaps_and_restores_exactly_even_on_an_error(ops, form):
    before, seen = dict(vars(ops)), []

    def fail():
        with swap_attributes(form("ops"), {"op": "fast", "fast": "op", "new": "faster"}):
            seen.extend([ops.op, ops.fast, ops.new])
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert seen == ["fast", "op", "faster"]
    assert vars(ops) == before


@pytest.mark.parametrize("name", ["ops", "pkg.ops"])
def test_a_module_imported_inside_is_swapped_and_keeps_no_trace(modules, name):
    modules({"ops.py": CODE, "pkg/__init__.py": "", "pkg/ops.py": CODE})
    finders, original = list(sys.meta_path), builtins.__import__
    with swap_attributes(name, FAST):
        assert name not in sys.modules
        assert builtins.__import__ is original
        exec(f"from {name} import op", scope := {})
    module = sys.modules[name]
    assert (scope["op"], module.op, sys.meta_path) == ("fast", "op", finders)
    assert module.__loader__ is module.__spec__.loader
    assert type(module.__loader__) is importlib.machinery.SourceFileLoader


def test_an_absent_module_stays_absent():
    with swap_attributes("no_such_ops", FAST), pytest.raises(ModuleNotFoundError):
        importlib.import_module("no_such_ops")


def test_names_from_a_modules_getattr_are_served_by_it_again(modules):
    modules({"ops.py": "def __getattr__(name):\n  return {'op': 1, 'fast': 2}.get(name)"})
    ops = importlib.import_module("ops")
    with swap_attributes("ops", FAST):
        assert ops.op == 2
    assert (ops.op, "op" in vars(ops)) == (1, False)


def test_a_missing_alternative_is_an_error_that_changes_nothing(modules):
    modules({"ops.py": CODE})
    swap = swap_attributes("ops", {"op": "fast", "faster": "typo"})
    for _ in "imported inside", "imported before":
        with pytest.raises(AttributeError, match="ops has no 'typo'"), swap:
            importlib.import_module("ops")
        assert sys.modules["ops"].op == "op"
    with pytest.raises(TypeError, match="names to names"):
        swap_attributes("ops", {"op": len})


def test_threads_overlap_in_one_decorated_function(ops):
    barrier = threading.Barrier(4)

    @swap_attributes("ops", FAST)
    def read(wait):
        wait()
        return ops.op

    def work(_):
        return {read(barrier.wait), *(read(int) for _ in range(300))}

    with ThreadPoolExecutor(4) as pool:
        assert set().union(*pool.map(work, range(4))) == {"fast"}
    assert ops.op == "op"


def test_an_import_that_another_thread_has_begun_is_swapped_too(modules, monkeypatch):
    modules({"ops.py": CODE})
    found, entered = threading.Event(), threading.Event()

    class Slow:
        def find_spec(self, name, path=None, target=None):
            if name == "ops" and not found.is_set():
                found.set()
                entered.wait(0.1)  # Set only if the block fails to wait for this import.

    monkeypatch.setattr(sys, "meta_path", [Slow(), *sys.meta_path])
    with ThreadPoolExecutor(1) as pool:
        importing = pool.submit(importlib.import_module, "ops")
        found.wait()
        with swap_attributes("ops", FAST):
            entered.set()
            assert importing.result().op == "fast"
    assert importing.result().op == "op"


def test_a_generator_is_swapped_only_while_it_runs(ops):
    seen = []

    @swap_attributes("ops", FAST)
    def generate():
        try:
            seen.append((yield ops.op))
            yield ops.op
        except KeyError:
            return ops.op
        finally:
            seen.append(ops.op)

    one, other = generate(), generate()
    assert [next(one), ops.op, one.send("sent"), next(other)] == ["fast", "op", "fast", "fast"]
    one.close()
    with pytest.raises(StopIteration, match="fast"):
        other.throw(KeyError())
    assert (seen, ops.op) == (["sent", "fast", "fast"], "op")


def test_coroutines_and_async_generators(ops):
    closed = []

    @swap_attributes("ops", FAST)
    async def read():
        return await asyncio.to_thread(getattr, ops, "op")

    @swap_attributes("ops", {"op": "faster"})
    async def generate():
        try:
            await asyncio.sleep(0)
            yield (yield ops.op)
        finally:
            closed.append(ops.op)

    async def main():
        stream = generate()
        seen = [*await asyncio.gather(read(), read()), await anext(stream), ops.op]
        seen.append(await stream.asend("sent"))
        await stream.aclose()
        return seen

    assert asyncio.run(main()) == ["fast", "fast", "faster", "op", "sent"]
    assert (closed, ops.op) == (["faster"], "op")

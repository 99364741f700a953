"""Random sequences of operations on a cacher agree with a dict of deep copies."""

import copy

import pytest

pytest.importorskip("hypothesis")

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

from statecache import StateCacher
from testkit.compare import assert_identical
from testkit.zoo import random_bits

KEYS = st.sampled_from(["a", "b", 1, "1"])


class AgainstDeepCopies(RuleBasedStateMachine):
    @initialize(options=st.sampled_from([{}, {"in_memory": False}, {"max_memory": "300kB"}]))
    def start(self, options):
        self.cacher, self.copies = StateCacher(**options), {}
        sizes = 0, 3, 3, 40_001, 40_001, 60_000
        self.live = {
            str(n): random_bits(torch.float32, size, seed=size) for n, size in enumerate(sizes)
        }

    @rule(
        name=st.sampled_from("12345"),
        place=st.floats(0, 0.999),
        value=st.sampled_from([0.0, -0.0, 1.0]),
    )
    def change_one_element(self, name, place, value):
        self.live[name].data[int(place * len(self.live[name]))] = value

    @rule(key=KEYS, names=st.sets(st.sampled_from("012345")))
    def store(self, key, names):
        self.cacher.store(key, value := {name: self.live[name] for name in sorted(names)})
        self.copies[key] = copy.deepcopy(value)

    @precondition(lambda self: self.copies)
    @rule(data=st.data(), action=st.sampled_from(["delete", "restore", "spoil"]))
    def use(self, data, action):
        key = data.draw(st.sampled_from(list(self.copies)))
        if action == "delete":
            del self.cacher[key], self.copies[key]
        elif action == "spoil":
            for tensor in self.cacher.retrieve(key).values():
                tensor.fill_(7)
        else:
            module = nn.Module()
            for name in self.copies[key]:
                module.register_buffer(name, self.live[name])
            self.cacher.restore(key, module)
            assert_identical({name: self.live[name] for name in self.copies[key]}, self.copies[key])

    @rule()
    def duplicate(self):
        self.cacher = copy.deepcopy(self.cacher)

    @invariant()
    def agrees(self):
        assert_identical({key: self.cacher.retrieve(key) for key in self.cacher}, self.copies)
        assert self.copies or self.cacher.nbytes == 0


TestAgainstDeepCopies = AgainstDeepCopies.TestCase
TestAgainstDeepCopies.settings = settings(max_examples=40, stateful_step_count=25)

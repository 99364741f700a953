"""Marks for the tests that some torch of the matrix can't run."""

import pytest
import torch

needs_fsdp = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch's FSDP2 can't run on the CPU"
)

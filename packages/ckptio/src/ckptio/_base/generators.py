"""Read and set the state of a random number generator of Python, NumPy or torch.

The modules `random` and `numpy.random` stand for their global generators.
"""

from typing import Any


def get_state(generator: Any) -> Any:
    """Return Python's tuple, NumPy's dict or torch's tensor."""
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "manual_seed"):
        return generator.get_state()
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        version, words, gaussian = state  # A framework that walks a checkpoint may have made lists.
        generator.setstate((version, tuple(words), gaussian))
    elif hasattr(generator, "manual_seed"):
        generator.set_state(state.cpu())  # map_location may have moved it.
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state

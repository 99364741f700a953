"""Choose the number that `set_epoch` gets."""

from collections.abc import Iterable


class Numbering:
    """It is the loader's epoch, unless the script calls `set_epoch` with numbers of its own.

    A script that builds a loader for each epoch does so, and each of those loaders is in epoch 0.

    Attributes:
        shift: How far the script's last number was from the loader's epoch.
    """

    def __init__(self) -> None:
        self.shift = 0
        self._seen: dict[int, int] = {}

    def number(self, epoch: int, takers: Iterable[object]) -> int:
        for key, value in _epochs_of(takers).items():
            if value != self._seen.get(key, 0):
                self.shift = value - epoch
        return epoch + self.shift

    def see(self, takers: Iterable[object]) -> None:
        """Note the epochs that the samplers and datasets have now, which are not the script's."""
        self._seen = _epochs_of(takers)


def _epochs_of(takers: Iterable[object]) -> dict[int, int]:
    epochs = {id(each): getattr(each, "epoch", None) for each in takers}
    return {key: value for key, value in epochs.items() if type(value) is int and value >= 0}

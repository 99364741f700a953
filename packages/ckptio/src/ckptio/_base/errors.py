"""The package's own errors, and the wording that its messages share."""


class CorruptCheckpointError(RuntimeError):
    """A file is damaged, truncated or not a checkpoint at all.

    It is a `RuntimeError`, which is what `torch.load` raises for a broken archive.

    Attributes:
        path: The file, as the message names it.
        record: The damaged record, such as `"data/17"`, or None if the fault is not in one.
    """

    def __init__(self, message: str, path: str = "", record: str | None = None) -> None:
        super().__init__(message)
        self.path = path
        self.record = record


class MismatchError(ValueError, RuntimeError):
    """A checkpoint does not fit the state. torch raises one type or the other, so it is both."""


def unreadable(path: str, problem: str, record: str | None = None) -> CorruptCheckpointError:
    """Build the error for a file; `problem` completes the sentence that `path` begins."""
    return CorruptCheckpointError(printable(f"{path} {problem}"), path, record)


def damaged(path: str, fact: str, record: str | None = None) -> CorruptCheckpointError:
    """Build the error for a checkpoint that can't be read by any means."""
    subject = "" if record is None else f"record {record} "
    advice = "Load an earlier checkpoint, or copy this one again."
    return unreadable(path, f"is damaged: {subject}{fact}. {advice}", record)


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file is safe to show in a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)

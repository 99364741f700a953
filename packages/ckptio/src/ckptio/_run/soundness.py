"""`Soundness`: tell a writer whether the files that it relies on are still whole."""

from ckptio._base.errors import CorruptCheckpointError
from ckptio._run.folder import RunFolder
from ckptio._storage.local import LocalStore

_SAVES_BETWEEN_CHECKS = 3  # For a shared file, which may be far larger than a step.


class Soundness:
    """Checks the steps and shared files of one folder.

    A disk can change a file unnoticed, so that is read each time. An object store checks its own
    copies, so an object is read only if it is not the version that was written or last checked.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._versions: dict[str, str] = {}
        self._uses = 0

    def note(self, name: str, version: str | None = None) -> None:
        """Note a file that has just been written, and so is sound."""
        if not isinstance(self._folder.store, LocalStore):
            self._versions[name] = version or self._version_of(name)

    def forget(self, name: str) -> None:
        self._versions.pop(name, None)

    def damage_in(self, name: str) -> Exception | None:
        try:
            version = self._version_of(name)
            if self._versions.get(name) != version:
                self._folder.layout(name).verify()
                self.note(name, version)
        except (CorruptCheckpointError, FileNotFoundError) as error:
            return error
        return None

    def damage_in_shared(self, name: str) -> Exception | None:
        """Call this for each step that uses the file. It looks only now and then."""
        self._uses += 1
        return None if self._uses % _SAVES_BETWEEN_CHECKS else self.damage_in(name)

    def _version_of(self, name: str) -> str:
        return self._folder.layout(name).commit_file().stat().version

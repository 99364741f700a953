"""The store for Azure Blob Storage, through adlfs and its client."""

import time
from typing import Any

from ckptio._storage.remote import FsspecStore

_POLL_SECONDS = 0.5


class AzureStore(FsspecStore):
    """An `az://` or `abfs://` URL, possibly behind a cache."""

    def _require_bucket(self, filesystem: Any, path: str) -> None:
        container, _, key = path.partition("/")

        async def list_one() -> None:  # adlfs's own listing takes a missing container for empty.
            client = filesystem.service_client.get_container_client(container)
            await anext(client.list_blobs(f"{key}/", results_per_page=1), None)

        self._run(filesystem, list_one)

    def _delete(self, filesystem: Any, path: str) -> None:
        self._run(filesystem, _blob(filesystem, path).delete_blob)  # Older adlfs has no `rm_file`.

    def _move(self, filesystem: Any, old: str, new: str) -> None:
        """Wait for the copy, which adlfs only starts, before the original is deleted."""
        self._call(filesystem, "cp_file", old, new)
        blob = _blob(filesystem, new)
        while True:
            copy = self._run(filesystem, blob.get_blob_properties).copy
            if copy.status != "pending":
                break
            time.sleep(_POLL_SECONDS)
        if copy.status != "success":
            raise OSError(f"{self} could not be copied to {new}: {copy.status_description}")
        self._delete(filesystem, old)


def _blob(filesystem: Any, path: str) -> Any:
    return filesystem.service_client.get_blob_client(*path.split("/", 1))

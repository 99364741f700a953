"""The store for Google Cloud Storage, through gcsfs."""

from typing import Any

from ckptio._storage.remote import FsspecStore

# gcsfs has no public way to ask. The first name is the newer, and older versions have neither.
_WRITES_IN_PLACE = "should_use_grpc_write_path", "is_zonal_bucket"


class GcsStore(FsspecStore):
    """A `gs://` URL, possibly behind a cache."""

    def _require_bucket(self, filesystem: Any, path: str) -> None:
        bucket, _, key = path.partition("/")
        self._call(filesystem, "ls", bucket, prefix=f"{key}/")

    def _upload_options(self, filesystem: Any, path: str) -> tuple[bool, dict[str, Any]]:
        """In a zonal bucket, a writer replaces the object as soon as it opens."""
        name = next((each for each in _WRITES_IN_PLACE if hasattr(filesystem, f"_{each}")), None)
        if name and self._call(filesystem, name, path.partition("/")[0]):
            return False, {"finalize_on_close": True}
        return True, {}

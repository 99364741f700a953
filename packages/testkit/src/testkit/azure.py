"""Microsoft's emulator of Azure Blob Storage on loopback: Azurite."""

import base64
import datetime
import importlib
from typing import Any

from testkit.server import StoreServer

_ACCOUNT = "testkit"
_KEY = base64.b64encode(b"testkit-secret").decode()


class AzureServer(StoreServer):
    """Azurite, with one account whose key the clients have."""

    program = "azurite-blob"
    scheme = "az"

    def container_options(self, url: str, permission: str = "racwdl") -> dict[str, str]:
        """Return the storage options of a SAS that covers only one container."""
        container = url.split("/")[2]
        expiry = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(hours=1)
        token = _sdk().generate_container_sas(
            _ACCOUNT, container, _KEY, permission=permission, expiry=expiry
        )
        return {"connection_string": self._connection(f"SharedAccessSignature={token}")}

    def _connection(self, login: str = f"AccountName={_ACCOUNT};AccountKey={_KEY}") -> str:
        return f"BlobEndpoint=http://127.0.0.1:{self.port}/{_ACCOUNT};{login}"

    def _settings(self) -> dict[str, str]:
        return {
            "AZURITE_ACCOUNTS": f"{_ACCOUNT}:{_KEY}",
            "AZURE_STORAGE_CONNECTION_STRING": self._connection(),
        }

    def _arguments(self) -> list[str]:
        switches = "--silent --disableTelemetry --skipApiVersionCheck --inMemoryPersistence"
        return [*switches.split(), "--blobHost", "127.0.0.1", "--blobPort", str(self.port)]

    def _create(self, bucket: str) -> None:
        with _sdk().BlobServiceClient.from_connection_string(self._connection()) as client:
            client.create_container(bucket)


def _sdk() -> Any:
    return importlib.import_module("azure.storage.blob")

"""This process's way to one bucket, through fsspec."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from resil.core._errors import UsageError
from resil.core.storage.stores.requests import ANSWERS, Health, Result, reason_of

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_EXTRAS |= dict.fromkeys(["az", "abfs", "abfss"], "azure")


class Connection:
    def __init__(self, bucket: str) -> None:
        self._bucket, self.health = bucket, Health()
        self._system: AbstractFileSystem | None = _open(bucket)

    def run(self, call: Callable[[AbstractFileSystem], Result]) -> Result:
        """A library reads its credentials only once, so each failure is followed by a new start."""
        system = self._system = self._system or _open(self._bucket)
        try:
            return call(system)
        except ANSWERS:
            raise
        except Exception as error:
            self._system = None
            is_anonymous = getattr(getattr(system, "credentials", None), "method", None) == "anon"
            if is_anonymous:
                # It then asks anonymously, and says nothing of that.
                problem = f"{reason_of(error)[:150]}; gcsfs has found no credentials"
                raise OSError(problem) from error
            raise


@functools.cache
def connection_to(bucket: str, pid: int) -> Connection:
    """A fork cannot use its parent's."""
    return Connection(bucket)


def _open(bucket: str) -> AbstractFileSystem:
    import fsspec

    protocol = bucket.partition("://")[0]
    extra = _EXTRAS.get(protocol)
    # From its cache of listings, a library says that a file is missing without asking the store.
    options = {"use_listings_cache": False}
    try:
        if extra == "azure" and not _says_whether_anonymous():
            options["anon"] = False  # Otherwise an older adlfs ignores the machine's identity.
        return fsspec.url_to_fs(bucket, skip_instance_cache=True, **options)[0]
    except ImportError as error:
        need = f"an extra: pip install 'resil[{extra}]'" if extra else f"more: {reason_of(error)}"
        raise UsageError(f"{protocol}:// needs {need}") from None
    except Exception as error:
        raise UsageError(
            f"cannot use {bucket} ({reason_of(error)}); check the URL and the library's settings"
        ) from None


def _says_whether_anonymous() -> bool:
    import fsspec.config

    settings = (fsspec.config.conf.get(protocol, {}) for protocol in ("az", "abfs", "abfss"))
    return "AZURE_STORAGE_ANON" in os.environ or any("anon" in given for given in settings)

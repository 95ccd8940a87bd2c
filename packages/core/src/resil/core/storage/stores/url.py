"""A place in an object store, and the few requests that resil makes of fsspec."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from resil.core._errors import UsageError
from resil.core.storage.stores.connection import connection_to
from resil.core.storage.stores.requests import Request, Result

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


@dataclass(frozen=True, order=True)
class Url:
    """A file or a folder in a store. Unlike a `Path` it cannot be opened by mistake."""

    text: str

    @classmethod
    def parse(cls, text: str) -> Url:
        protocol, _, rest = text.strip().partition("://")
        if re.match(r"[^/]*:[^/]*@", rest) or "?" in rest:
            raise UsageError(
                f"a password or a query in the {protocol}:// URL would get into logs; give "
                "credentials and options in the way that the store's library takes them"
            )
        if re.search(r"[*\[\]#]", rest) or not rest.strip("/") or not rest.isprintable():
            raise UsageError(
                f"{text!r} cannot name a folder; write it as in s3://bucket/run-7, with no * [ ] #"
            )
        return cls(f"{protocol.lower()}://{re.sub('/+', '/', rest).rstrip('/')}")

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> Url:
        return Url(f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> Url:
        return Url(self.text.rpartition("/")[0])

    def is_relative_to(self, folder: Url) -> bool:
        return f"{self}/".startswith(f"{folder}/")

    def read_bytes(self) -> bytes:
        return self.start_read().result()

    def start_read(self) -> Request[bytes]:
        def read(system: AbstractFileSystem) -> bytes:
            with suppress(FileNotFoundError):
                return bytes(system.cat_file(self.text))
            return bytes(system.cat_file(self.text))  # One stray 404 must not hide a checkpoint.

        return self._start("read", read)

    def start_write(
        self, data: bytes, mode: Literal["overwrite", "create"] = "overwrite"
    ) -> Request[None]:
        """It is one call, as leaving `open` with an exception would store a part of the file."""

        def write(system: AbstractFileSystem) -> None:
            if not system.async_impl:  # Such as sftp has folders. S3's call would make a bucket.
                system.makedirs(self.parent.text, exist_ok=True)
            try:
                system.pipe_file(self.text, data, mode=mode)
            except FileNotFoundError as error:
                raise OSError(str(error)) from None  # It is the bucket that is missing.
            except OSError:
                if mode == "create" and system.exists(self.text):  # s3fs knows only AWS's answer.
                    raise FileExistsError from None
                raise

        return self._start("write", write)

    def listing(self) -> dict[str, int]:
        """The names in this folder, with their sizes."""

        def ls(system: AbstractFileSystem) -> dict[str, int]:
            with suppress(FileNotFoundError):
                found = system.ls(self.text, detail=True)
                return {info["name"].rstrip("/").split("/")[-1]: info["size"] for info in found}
            return {}

        # A library reports a stray 404 as an empty folder, so that answer must come twice.
        return self._start("list", lambda system: ls(system) or ls(system)).result()

    def total_size(self) -> int:
        def du(system: AbstractFileSystem) -> int:
            return sum(file["size"] for file in system.find(self.text, detail=True).values())

        return self._start("list", du).result()

    def remove(self) -> None:
        """Delete this file, or this folder with all that is in it."""

        def rm(system: AbstractFileSystem) -> None:
            with suppress(FileNotFoundError):
                system.rm(self.text, recursive=True)

        self._start("delete", rm).result()

    def check_that_it_can_be_deleted(self) -> None:
        """Write and delete this file. Unlike `remove`, that tells when S3 has refused."""
        self.start_write(b"\n").result()
        with suppress(FileNotFoundError):
            self._start("delete", lambda system: system.rm_file(self.text)).result()

    def _start(self, verb: str, call: Callable[[AbstractFileSystem], Result]) -> Request[Result]:
        protocol, _, rest = self.text.partition("://")
        way = connection_to(f"{protocol}://{rest.partition('/')[0]}", os.getpid())
        nothing = f"{self.parent if '/' in rest else self}/.no-such-file"
        probe = functools.partial(way.run, lambda system: system.cat_file(nothing))
        return Request(f"{verb} {self}", functools.partial(way.run, call), probe, way.health)

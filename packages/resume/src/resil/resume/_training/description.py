"""Say what is saved of a loop: on the console, and in a file for `resil checkpoints`."""

from __future__ import annotations

from contextlib import suppress

from resil.core.ipc.remarks import log_once
from resil.core.storage import resumable
from resil.core.storage.stores import Location, Url, write_whole
from resil.core.storage.stores.fence import write_in_passing
from resil.core.text import counted, format_size, short_path
from resil.resume._report import MOST_LISTED, listed
from resil.resume._source.loops import Site

_MOST_WRITTEN = 1000


def write_description(
    folder: Location, site: Site, sizes: dict[str, int], others: list[str]
) -> None:
    fields = {"loop": place_of(site), "weights": sizes, "values": others[:_MOST_WRITTEN]}
    if isinstance(file := folder / resumable.OBJECTS, Url):
        write_in_passing(file, resumable.record_text(fields))
    else:
        with suppress(OSError):
            write_whole(file, resumable.record_text(fields))


def say_what_is_saved(site: Site, sizes: dict[str, int], others: list[str]) -> None:
    named = [f"{name} ({format_size(size)})" if size > 0 else name for name, size in sizes.items()]
    count = len(others) + len(named[MOST_LISTED:])
    rest = counted(count, "other value") if count else ""
    saved = " and ".join(filter(None, [listed(named[:MOST_LISTED]), rest]))
    log_once(f"auto-resume found the loop at {place_of(site)}, and saves {saved}")


def place_of(site: Site) -> str:
    return f"{short_path(site.file)}:{site.line}"

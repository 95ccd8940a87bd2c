import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write; on success it replaces `target` durably, in one step.

    The draft lies beside the target, because a rename is atomic only within one file system.
    """
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")
    try:
        yield draft
        commit(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def commit(draft: Path, target: Path) -> None:
    """Rename so that a crash, even of the machine, leaves the old target or the whole new one."""
    sync(draft)
    os.replace(draft, target)
    sync(target.parent)


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def sync_tree(path: Path) -> None:
    """Make a file or a folder that someone else wrote durable, with its name."""
    for each in (*path.rglob("*"), path, path.parent):
        sync(each)

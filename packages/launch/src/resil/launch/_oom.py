"""The kernel's count of out-of-memory kills in our cgroup."""

import re
from contextlib import suppress
from pathlib import Path


def oom_kill_count(root: Path = Path("/")) -> int | None:
    for file in _candidates(root):
        with suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)$", file.read_text(), re.MULTILINE):
                return int(found[1])
    return None


def _candidates(root: Path) -> list[Path]:
    """Our own cgroup's file first. A container often sees only an ancestor's."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    mount = root / "sys/fs/cgroup"
    files = []
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        groups = [own := Path(path.lstrip("/")), *own.parents]
        if "memory" in controllers.split(","):
            files += [mount / "memory" / group / "memory.oom_control" for group in groups]
        elif not controllers:
            files += [mount / group / "memory.events" for group in groups]
    return files

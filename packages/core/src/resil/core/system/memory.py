"""What the kernel says of the memory that this job may use, under cgroup v1 or v2."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Memory(NamedTuple):
    limit: int  # Both fields are in bytes.
    available: int  # The page cache counts as available.


def tightest_memory(root: Path = Path("/")) -> Memory:
    """Return the memory of the machine, or of the cgroup above us that has the least room."""
    machine = root / "proc/meminfo"
    total, available = (
        1024 * (_field(machine, name) or 0) for name in ("MemTotal", "MemAvailable")
    )
    found = [Memory(total, available)]
    for group in _cgroups(root):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            with suppress(OSError, ValueError):  # With no limit, the file says "max".
                limit, used = (int((group / name).read_text()) for name in (limit_file, usage_file))
                kinds = (f"{prefix}active_file", f"{prefix}inactive_file")
                cache = sum(_field(group / "memory.stat", kind) or 0 for kind in kinds)
                found.append(Memory(limit, limit - used + cache))
    return min(found, key=lambda memory: memory.available)


def oom_kill_count(root: Path = Path("/")) -> int | None:
    for group in _cgroups(root):
        for name in ("memory.oom_control", "memory.events"):
            if (count := _field(group / name, "oom_kill")) is not None:
                return count
    return None


def _field(file: Path, name: str) -> int | None:
    with suppress(OSError):
        if found := re.search(rf"^{name}:? +(\d+)", file.read_text(), re.MULTILINE):
            return int(found[1])
    return None


def _cgroups(root: Path) -> list[Path]:
    """List our cgroups' folders, our own first. A container often sees only an ancestor's."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    mount = root / "sys/fs/cgroup"
    folders = []
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        groups = [own := Path(path.lstrip("/")), *own.parents]
        if "memory" in controllers.split(","):
            folders += [mount / "memory" / group for group in groups]
        elif not controllers:
            folders += [mount / group for group in groups]
    return folders

"""Check what resil needs of a machine: versions, memory, a folder and an address."""

import ipaddress
import os
import platform
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from resil.core import ResilError
from resil.core.storage.stores import Url, names_in, write_whole
from resil.core.storage.stores.requests import ADVICE, StoreError
from resil.core.system.files import anonymous_file, is_locked, take_lock
from resil.core.system.memory import tightest_memory
from resil.core.system.mounts import (
    can_rename_folders,
    has_local_locks,
    is_in_a_bucket,
    nearest_folder,
)
from resil.core.text import format_duration, format_size, short_path
from resil.doctor import _nodes
from resil.doctor._finding import Finding, Verdict

_COPIES = 3  # A node keeps two snapshots, and a third copy while it saves.
_LITTLE_MEMORY = 2 * 10**9
_LITTLE_SHM = 10**9  # A container gets 64 MiB unless it asks for more.
_CHUNK_BYTES, _MOST_CHUNKS, _WRITING_S = 1 << 24, 16, 3.0
_SLOW_BYTES_A_SECOND = 50 * 10**6


def versions() -> Iterator[Finding]:
    found = {"Python": platform.python_version(), "Linux": platform.release()}
    for name in ("resil", "torch", "lightning", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    yield Finding("versions", ", ".join(f"{name} {version}" for name, version in found.items()))
    for line in metadata.requires("resil") or ():
        if line.startswith(tuple({"lightning", "transformers"} & found.keys())):
            from packaging.requirements import Requirement  # Both frameworks depend on it.

            wanted = Requirement(line)
            if not wanted.specifier.contains(found[wanted.name], prereleases=True):
                text = f"resil's callback does not support {wanted.name} {found[wanted.name]}"
                advice = f"If you use it, install {wanted.name}{wanted.specifier}."
                yield Finding("versions", text, "warning", advice)


def memory() -> Iterator[Finding]:
    try:
        with open(anonymous_file("resil-doctor"), "wb") as file:
            os.posix_fallocate(file.fileno(), 0, _CHUNK_BYTES)
    except OSError as error:
        advice = "Snapshots need memfd_create, so allow it in this container or sandbox."
        yield Finding("memory", f"cannot make shared memory ({error.strerror})", "problem", advice)
        return
    limit, available = tightest_memory()
    text = (
        f"{format_size(available)} of {format_size(limit)} is free, which holds snapshots of "
        f"{format_size(available / _COPIES)} for all of this node's ranks together"
    )
    if available < _LITTLE_MEMORY:
        yield Finding("memory", text, "warning", "Ask for more memory, as with --mem under Slurm.")
    else:
        yield Finding("memory", text)
    size = shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else 0
    if size < _LITTLE_SHM:
        text = f"/dev/shm has only {format_size(size)}, and a loader's workers and NCCL need it"
        advice = "Give Docker --shm-size, or mount an emptyDir with `medium: Memory` in a pod."
        yield Finding("memory", text, "warning", advice)


def folder(path: Path) -> Iterator[Finding]:
    path = nearest_folder(path)
    try:
        with tempfile.TemporaryDirectory(prefix=".resil-doctor-", dir=path) as scratch:
            yield from _locks(Path(scratch, "lock"))
            yield from _renames_and_links(Path(scratch))
            yield _speed(Path(scratch, "data"), path)
    except OSError as error:
        text = f"cannot write {short_path(path)} ({error.strerror})"
        yield Finding("folder", text, "problem", "Name another with --checkpoint-dir.")


def store(url: Url) -> Iterator[Finding]:
    scratch = url / f".resil-doctor-{os.urandom(4).hex()}"
    try:
        write_whole(scratch / "data", b"resil")
        is_whole = (scratch / "data").read_bytes() == b"resil" and names_in(scratch) == ["data"]
        scratch.remove()
        if not is_whole or names_in(scratch):
            raise StoreError(f"{url} does not show what was written or deleted")
        yield Finding("store", f"{url} can be written, read, listed and deleted from")
    except (ResilError, FileNotFoundError) as error:
        yield Finding("store", str(error), "problem", f"{ADVICE[0].upper()}{ADVICE[1:]}.")


def _locks(file: Path) -> Iterator[Finding]:
    with file.open("wb") as stream:
        try:
            is_held = take_lock(stream.fileno()) and is_locked(file)
        except OSError:
            is_held = False
        if not is_held:
            yield _nodes.unshared_locks("it has no working locks, so two jobs could write into it")
        elif _nodes.count() > 1:
            yield Finding("folder", "its locks work on this node")
        elif is_in_a_bucket(file):
            yield Finding("folder", "its locks hold on one node, so it is no --root for Slurm jobs")
        elif has_local_locks(file):
            yield _nodes.unshared_locks("it is mounted so that a lock may keep out no other node")
        else:
            yield Finding("folder", "its locks work on this node, and no other node was tried")
        if _nodes.count() > 1:
            yield from _nodes.try_them(file)


def _renames_and_links(scratch: Path) -> Iterator[Finding]:
    if is_in_a_bucket(scratch):
        text = "it is a mounted bucket, so a checkpoint is committed by its manifest, as in a store"
        advice = "Keep the run's logs on a disk, or give the bucket's URL in place of this folder."
        yield Finding("folder", text, advice=advice)
        return
    lacks = [] if can_rename_folders(scratch) else ["rename a folder"]
    (scratch / "file").touch()
    try:
        os.link(scratch / "file", scratch / "link")
    except OSError:
        lacks.append("make a hard link")
    if lacks:
        advice = "Name another with --checkpoint-dir, or a store's URL."
        verdict: Verdict = "problem" if "rename a folder" in lacks else "warning"
        yield Finding("folder", f"it cannot {' or '.join(lacks)}", verdict, advice)
    else:
        yield Finding("folder", "it renames folders and makes hard links")


def _speed(file: Path, folder: Path) -> Finding:
    chunk, began, written = os.urandom(_CHUNK_BYTES), time.monotonic(), 0
    with file.open("wb", buffering=0) as stream:
        while written < _MOST_CHUNKS * _CHUNK_BYTES and time.monotonic() < began + _WRITING_S:
            written += stream.write(chunk)
            os.fsync(stream.fileno())
    speed = written / (time.monotonic() - began)
    free = shutil.disk_usage(folder).free
    room = f"has {format_size(free)} free and " if free else ""  # Some mounts tell no size.
    text = (
        f"{short_path(folder)} {room}takes {format_size(speed)} a "
        f"second, so a checkpoint of 10 GB needs {format_duration(1e10 / speed)}"
    )
    if speed < _SLOW_BYTES_A_SECOND:
        advice = "A save after a notice must fit into --grace, so look for a faster folder."
        return Finding("folder", text, "warning", advice)
    return Finding("folder", text)


def addresses() -> Iterator[Finding]:
    host = socket.gethostname()
    present = [name for _, name in socket.if_nameindex()]
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        wanted = os.environ.get(variable, "")
        beginnings = tuple(wanted.removeprefix("=").split(","))
        if not wanted.startswith("^") and not any(name.startswith(beginnings) for name in present):
            advice = f"Unset it, or choose from {', '.join(present)}."
            yield Finding("network", f"{variable} names no interface here", "problem", advice)
    try:
        ours = str(socket.getaddrinfo(host, None)[0][4][0])
    except OSError:
        ours = None
    if ours and not ipaddress.ip_address(ours).is_loopback:
        yield Finding("network", f"other nodes will look for {host} at {ours}")
        return
    text = f"{host} resolves to {ours or 'nothing'} here, which does no harm on one node"
    outward = ", ".join(name for name in present if name != "lo") or "none here"
    advice = (
        "On several nodes, give the first node's address and not its name. If your script uses "
        f"gloo, set GLOO_SOCKET_IFNAME to an interface that they can reach ({outward})."
    )
    yield Finding("network", text, "warning", advice)

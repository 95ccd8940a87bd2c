"""`bucket_mount.py FOLDER MOUNT KIND` shows a folder through FUSE, with locks for that mount alone.

A "bucket" has no rename and no links at all. Any other kind has them, as NFS with `nolock` does.
In a "slow-bucket", a file that is being written stays empty for a while.
"""

import errno
import os
import subprocess
import sys
import time
from contextlib import contextmanager


@contextmanager
def mounted(folder, mount, kind):
    from harness import wait_until  # The server need not wait for that import.

    for path in (folder, mount):
        path.mkdir(exist_ok=True)
    server = subprocess.Popen([sys.executable, __file__, folder, mount, kind])
    try:
        wait_until(lambda: os.path.ismount(mount) or server.poll() is not None, "the mount")
        assert server.poll() is None
        yield mount
    finally:
        subprocess.call(["umount", "--lazy", mount])
        server.kill()
        server.wait()


def serve(folder, mount, kind):
    from fuse import FUSE, FuseOSError, Operations

    class Passing(Operations):
        def __call__(self, operation, path, *arguments):
            if kind.endswith("bucket") and operation in ("rename", "link", "symlink"):
                raise FuseOSError(errno.ENOTSUP)
            return super().__call__(operation, folder + (path or ""), *arguments)

        mkdir, rmdir, unlink, chmod, utimens = os.mkdir, os.rmdir, os.unlink, os.chmod, os.utime
        open = os.open

        def getattr(self, path, fd=None):
            status = os.fstat(fd) if fd else os.lstat(path)
            names = ("st_mode", "st_size", "st_nlink", "st_mtime", "st_uid", "st_gid")
            return {name: getattr(status, name) for name in names}

        def readdir(self, path, fd):
            return [".", "..", *os.listdir(path)]

        def create(self, path, mode):
            return os.open(path, os.O_RDWR | os.O_CREAT, mode)

        def read(self, path, size, offset, fd):
            return os.pread(fd, size, offset)

        def write(self, path, data, offset, fd):
            if kind == "slow-bucket" and not offset:
                time.sleep(0.2)
            return os.pwrite(fd, data, offset)

        def truncate(self, path, size, fd=None):
            os.truncate(path, size)

        def release(self, path, fd):
            os.close(fd)

        def rename(self, old, new):
            os.rename(old, folder + new)

        def link(self, new, old):
            os.link(folder + old, new)

    no_cache = {"attr_timeout": 0, "entry_timeout": 0, "hard_remove": True}
    FUSE(Passing(), mount, foreground=True, **no_cache)


if __name__ == "__main__":
    serve(*sys.argv[1:])

"""Cuts a forked child off from what it still shares with its parent. For Linux."""

import ctypes
import fcntl
import mmap
import os
import resource
import signal
import stat
from contextlib import suppress
from pathlib import Path

_COPIED_BYTES = 32 * 2**20
_MAP_FIXED = 0x10
_STATELESS_DEVICES = ("/dev/random", "/dev/urandom", "/dev/zero")
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)


def isolate(link: int) -> None:
    """Afterwards only `link`, and what the child opens for itself, lead outside it."""
    _make_expendable()
    _detach_descriptors(link)
    _detach_shared_memory()


def _make_expendable() -> None:
    """A crash leaves no core file and no report, and lack of memory ends this process first."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in _CRASHES:
        signal.signal(number, signal.SIG_DFL)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _detach_descriptors(link: int) -> None:
    """Each is replaced and none closed, since its owner would then use another file's number."""
    for entry in list(Path("/proc/self/fd").iterdir()):
        if (number := int(entry.name)) != link and entry.is_symlink():  # the listing's own is gone
            substitute = _substitute(entry, number)
            os.dup2(substitute, number, os.get_inheritable(number))
            os.close(substitute)


def _substitute(entry: Path, number: int) -> int:
    """A file that was being read, with a position of its own. Anything else leads nowhere.

    Nothing stays writable, since a buffer may hold what the parent has yet to write.
    """
    with suppress(OSError):
        mode = os.fstat(number).st_mode
        is_read = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
        if is_read and (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            position, again = os.lseek(number, 0, os.SEEK_CUR), os.open(entry, os.O_RDONLY)
            os.lseek(again, position, os.SEEK_SET)
            return again
        if str(entry.readlink()) in _STATELESS_DEVICES:
            return os.dup(number)
    return os.open(os.devnull, os.O_RDWR)


def _detach_shared_memory() -> None:
    """Small blocks, such as locks and counters, are copied. A write to any other is a crash."""
    libc, blocks = ctypes.CDLL(None, use_errno=True), []
    libc.mmap.restype = ctypes.c_void_p
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, *_, name = line.split(maxsplit=5)
        if access.startswith(b"rw") and access.endswith(b"s"):
            start, end = (int(edge, 16) for edge in span.split(b"-"))
            is_device = name.startswith((b"/dev/", b"anon_inode:", b"["))
            is_memory = not is_device or name.startswith((b"/dev/shm/", b"/dev/zero"))
            blocks.append((end - start, start, is_memory))
    room = _COPIED_BYTES
    for size, start, is_memory in sorted(blocks):
        block = ctypes.c_void_p(start), ctypes.c_size_t(size)
        if is_memory and size <= room:
            room -= size
            contents = ctypes.string_at(start, size)
            usable = mmap.PROT_READ | mmap.PROT_WRITE
            private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            if libc.mmap(*block, usable, private, -1, ctypes.c_long(0)) == start:
                ctypes.memmove(start, contents, size)
                continue
        elif libc.mprotect(*block, mmap.PROT_READ) == 0:
            continue
        raise OSError(ctypes.get_errno(), "shared memory cannot be protected")

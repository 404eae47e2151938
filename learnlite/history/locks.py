"""Keep two jobs out of one folder, and tell what a killed one has left behind."""

import os
import re
import socket
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

BEAT_SECONDS = 1.0
SILENT_BEATS = 10
"""Without the system's locks, a holder on another host counts as dead once it has missed this many beats."""
STALE_SECONDS = 24 * 3600
"""After this long without a change, another host's unfinished file counts as abandoned."""

_held: dict[Path, str] = {}  # the system's locks do not keep a process from itself


class Busy(Exception):
    """A live process holds the lock, and has left `note` in it."""

    def __init__(self, note: str) -> None:
        self.note = note


def process_tag() -> str:
    """This process, in a form for file names: its host, then its id."""
    namespace = os.stat(path).st_ino if os.path.exists(path := "/proc/self/ns/pid") else 0
    return f"{zlib.crc32(f'{socket.gethostname()} {namespace}'.encode()):08x}-{os.getpid()}"


def is_alive(tag: str) -> bool | None:
    """Whether the process of a `process_tag` lives; None where this host cannot see it."""
    host, _, pid = tag.rpartition("-")
    if sys.platform == "win32" or not process_tag().startswith(host) or not pid.isdecimal():
        return None
    try:
        os.kill(int(pid), 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:
        return True
    with suppress(OSError):  # a killed process keeps its id until its parent has asked for the exit code
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return True


def abandoned(folder: Path, pattern: str, stale_after: float = STALE_SECONDS) -> Iterator[Path]:
    """The entries whose names match `pattern`, if the process that its first group tags is gone."""
    with suppress(OSError):
        for name in os.listdir(folder):
            if match := re.fullmatch(pattern, name):
                alive = is_alive(match[1])
                if alive is False or (alive is None and time.time() - (folder / name).stat().st_mtime > stale_after):
                    yield folder / name


@contextmanager
def locked(folder: Path, note: str = "", patience: float = 0.0) -> Iterator[None]:
    """Hold `folder` until the block or the process ends. Raises `Busy` after `patience` seconds.

    A `note` names the job, so that its other ranks can tell that they share the folder.
    """
    path, deadline = folder.resolve() / ".lock", time.monotonic() + patience
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(_holding(path, note))
                break
            except Busy:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.01)
        yield


@contextmanager
def _holding(path: Path, note: str) -> Iterator[None]:
    if path in _held:
        raise Busy(_held[path])
    with ExitStack() as stack:
        _held[path] = note
        stack.callback(_held.pop, path)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        stack.callback(os.close, descriptor)
        holder, _, their_note = _read(path)
        if note and their_note == note:  # some file systems lock on each node alone
            raise Busy(note)
        try:
            _lock(descriptor)
        except (BlockingIOError, PermissionError):
            raise Busy(their_note) from None
        except OSError:  # the file system has no locks, as Lustre often has not
            if holder and _beats(path, holder):
                raise Busy(their_note) from None
            stack.enter_context(_beating(path, descriptor, note))
        else:
            _sign(descriptor, 0, note)
            stack.callback(os.ftruncate, descriptor, 0)
        yield


def _lock(descriptor: int) -> None:
    """A lock that dies with the process, and that forked loader workers do not inherit."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def _beating(path: Path, descriptor: int, note: str) -> Iterator[None]:
    """Stand in for a lock: sign the file, and keep changing it to show that this process lives."""
    _sign(descriptor, 0, note)
    time.sleep(0.05)  # of two that sign at once, the later one wins
    holder, _, their_note = _read(path)
    if holder != process_tag():
        raise Busy(their_note)
    done = threading.Event()

    def beat() -> None:
        for number in count(1):
            if done.wait(BEAT_SECONDS):
                return
            with suppress(OSError):
                _sign(descriptor, number, note)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        os.ftruncate(descriptor, 0)


def _beats(path: Path, holder: str) -> bool:
    """Whether the process that has signed the file still lives."""
    if holder == process_tag() or is_alive(holder) is False:
        return False
    if is_alive(holder):
        return True
    first = _read(path)
    for _ in range(SILENT_BEATS):
        time.sleep(BEAT_SECONDS)
        if (now := _read(path)) != first:
            return bool(now[0])
    return False


def _sign(descriptor: int, beat: int, note: str) -> None:
    os.lseek(descriptor, 0, os.SEEK_SET)
    os.write(descriptor, f"{process_tag()} {beat} {note}".ljust(100).encode())
    if beat or note:  # other hosts must see it now
        os.fsync(descriptor)


def _read(path: Path) -> list[str]:
    """The holder, its beat and its note. Opening the file anew makes NFS drop what it has cached."""
    words = []
    with suppress(OSError):
        words = path.read_text("ascii", "replace").split()
    return [*words, "", "", ""][:3]

"""Tell a process that is stuck from one that is only slow."""

import socket
import struct
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

BUSY_SECONDS = 120.0
"""How far a process that keeps computing may outlast the timeout: imports alone can take longer than a short one."""


def status(pid: int) -> tuple[str, int]:
    """A process's state as `ps` shows it, and the CPU ticks that it has used. The state is empty if unknown."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return fields[0], int(fields[11]) + int(fields[12])
    except (OSError, IndexError):
        return "", 0


def limit_reads(connection: Connection, timeout: float) -> None:
    """Make a read fail, not block for good, if the other side stops in the middle of a message."""
    if sys.platform == "linux":
        with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as same:
            same.setblocking(True)  # a default timeout of the caller's would have changed that
            same.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(min(timeout, 1e9)) + 1, 0))


class Watch:
    """Follows a process that should get something done. With `may_wait`, only time spent stopped counts against it."""

    def __init__(self, pid: int, timeout: float, may_wait: bool = False) -> None:
        self.pid, self.timeout, self.may_wait = pid, timeout, may_wait
        self.looked, self.ticks = time.monotonic(), -1
        self.total = self.idle = 0.0
        self.stopped = False

    def expired(self) -> bool:
        """Call this often. Whether the process has done nothing for `timeout` seconds."""
        now, (state, ticks) = time.monotonic(), status(self.pid)
        passed = min(now - self.looked, 1.0)  # the caller may have been suspended itself
        self.stopped = state == "T"
        working = not self.stopped and (self.may_wait or state in ("R", "") or ticks != self.ticks)
        self.idle = 0.0 if working else self.idle + passed
        self.looked, self.ticks, self.total = now, ticks, self.total + passed
        return self.idle > self.timeout or (not self.may_wait and self.total > self.timeout + BUSY_SECONDS)

"""The group that carries GPU tensors, and the way out of it after a failure.

A NCCL collective that one rank never joins holds up the others' GPUs, and with them any thread that reads a value.
No error and no signal reaches that thread. Only an abort from another thread releases it.
"""

import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from ...base.device import is_idle, own_backend
from ...base.torch_private import abort_backend
from ...base.world import World
from .transport import Transport

WATCH_TAG = 2**20 + 1
TIMEOUT_MARGIN = 5.0
"""NCCL's timeout kills the process, so a wait on the host, which raises an error, gets to time out first."""
DRAIN_SECONDS = 60.0
"""How long a rank that raised lets its GPU finish the steps that are queued."""
GRACE_SECONDS = 0.25
"""How long the others then give theirs, for the collectives that this rank has finished."""
STUCK_SECONDS = 1.5
"""A GPU that stays busy for this long after the abort is waiting in one of the user's own collectives."""


def default_backend_for(device: torch.device) -> str:
    """The library through which the default group sends this device's tensors."""
    by_type = dict(entry.split(":") for entry in dist.get_backend_config().split(","))
    return by_type.get(device.type, "gloo")


class DeviceLink:
    """A group of learnlite's own, so that it has the fit's timeout, and the default group outlives its abort."""

    # A new group takes seconds, so one is kept from call to call, for as long as the default group lives.
    _kept: ClassVar["weakref.WeakKeyDictionary[Any, tuple[object, Any]]"] = weakref.WeakKeyDictionary()
    failed_last = False  # the latest link of this process was aborted

    def __init__(self, world: World, host_group: Any, timeout: float) -> None:
        """All ranks call this together."""
        self.device, self.host = world.device, Transport(host_group)
        self.group = self._connect(world, timeout)
        self.broken, self.closed = threading.Event(), threading.Event()
        self.default_group = dist.group.WORLD
        self.watcher = threading.Thread(target=self._watch, name="learnlite watcher", daemon=True)
        self.watcher.start()

    @classmethod
    def abort_kept(cls, device: torch.device) -> None:
        """Abort the group that is kept between calls."""
        for _, group in cls._kept.values():
            abort_backend(group, device)

    def drain(self) -> None:
        """Before this rank reports its error, let the queued work finish: an abort would spoil the latest update."""
        _wait_until(lambda: self._is_idle() or self.broken.is_set(), DRAIN_SECONDS)

    def close(self, failed: bool) -> None:
        """End the watch. After a failure, the next link gets a new group."""
        self.closed.set()
        if not failed:
            with suppress(RuntimeError):  # the work is done, whatever has become of that rank since
                self.host.group.send([torch.empty(1)], (self.host.rank + 1) % self.host.size, WATCH_TAG).wait()
        self.watcher.join(10)
        DeviceLink.failed_last = self.broken.is_set()
        if self.broken.is_set():
            del self._kept[dist.group.WORLD]
            if not self.watcher.is_alive():
                dist.destroy_process_group(self.group)

    def _connect(self, world: World, timeout: float) -> Any:
        settings = self.device, timeout
        kept_settings, group = self._kept.get(dist.group.WORLD, (None, None))
        if world.any(kept_settings != settings):
            if group is not None:
                dist.destroy_process_group(group)
            self._kept.pop(dist.group.WORLD, None)
            limit = timedelta(seconds=timeout + TIMEOUT_MARGIN)
            group = dist.new_group(backend=own_backend(self.device), timeout=limit)
            # The first collective blocks the host, beyond any abort, until all ranks make it. So it comes now.
            dist.all_reduce(torch.zeros(1, device=self.device), group=group)
            self._kept[dist.group.WORLD] = settings, group
        return group

    def _watch(self) -> None:
        """Wait for the rank before this one to sign off. If it fails or dies, its connections break instead."""
        before = (self.host.rank - 1) % self.host.size
        try:
            self.host.group.recv([torch.empty(1)], before, WATCH_TAG).wait(timedelta(days=10_000))
        except RuntimeError:
            self.broken.set()
            self.host.abort()  # which wakes the next rank's watcher
            self._release_gpu()

    def _release_gpu(self) -> None:
        _wait_until(self._is_idle, GRACE_SECONDS)
        abort_backend(self.group, self.device)
        while True:
            was_closed = self.closed.wait(0.05)
            if not _wait_until(self._is_idle, STUCK_SECONDS):
                abort_backend(self.default_group, self.device)
                return
            if was_closed:
                return

    def _is_idle(self) -> bool:
        try:
            return is_idle(self.device)
        except RuntimeError:  # a GPU that has failed waits for nothing
            return True


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True

"""A GPU's queue of work, and the host's waits for it.

Work runs at once while the queue is empty. Behind a collective whose other ranks are late it is queued, the host runs
ahead, and a thread works the queue off.
"""

import os
import signal
import sys
import threading
import time
import warnings
from collections import deque

import torch

sim = torch.ops.simcuda
PATIENCE = float(os.environ.get("SIMCUDA_PATIENCE", 0.2))
"""Seconds before the host runs ahead of a waiting stream. That takes each kernel twice, so it is not the rule."""

sync_debug_mode = 0  # as `torch.cuda.set_sync_debug_mode` sets it
_LIBRARIES = os.path.dirname(torch.__file__), os.path.dirname(__file__)


class Stream:
    # With no `__dict__` it is as opaque as a real one, to code that walks objects and restores their attributes.
    __slots__ = ("gpu", "queue", "changed", "busy_since", "uploads", "downloads")
    fault = None  # a failed kernel spoils the context: every later call on any GPU fails too

    def __init__(self, gpu):
        self.gpu = gpu
        self.queue = deque()  # the first entry is the one that runs
        self.changed = threading.Condition()
        self.busy_since = 0.0
        self.uploads = []  # copies from pinned memory, which read it only when the GPU is next used
        self.downloads = []  # copies to pinned memory, which arrive only when the host waits

    def is_idle(self):
        return not self.queue

    def keeps_up(self):
        """Whether the next piece of work may run at once."""
        raise_fault()
        while self.uploads:
            self.submit(self.uploads.pop(0), patient=False)
        if self.queue:
            with self.changed:
                self.changed.wait_for(self.is_idle, self.busy_since + PATIENCE - time.monotonic())
        return self.is_idle()

    def submit(self, work, patient=True):
        """Do `work` after all that came before it."""
        if self.keeps_up() if patient else self.is_idle():
            work()
        else:
            self.enqueue(work)

    def enqueue(self, work):
        """Leave `work` to the stream's thread."""
        with self.changed:
            self.queue.append(work)
            if len(self.queue) == 1:
                self.busy_since = time.monotonic()
                threading.Thread(target=self._work_off, daemon=True).start()

    def drain(self):
        """Block until the queue is empty. As inside the driver, Python's signal handlers wait too."""
        if not self.keeps_up():
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
            with self.changed:
                self.changed.wait_for(self.is_idle)
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        raise_fault()

    def synchronize(self):
        """A host sync: wait for the GPU, and report it as `torch.cuda.set_sync_debug_mode` asks."""
        if sync_debug_mode == 2:
            raise RuntimeError("called a synchronizing CUDA operation")
        if sync_debug_mode == 1:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=_depth_of_caller())
        sim.open(self.gpu)
        self.drain()
        while self.downloads:
            self.downloads.pop(0)()

    @torch.inference_mode()
    def _work_off(self):
        while True:
            try:
                self.queue[0]()
            except Exception as error:
                set_fault(error)
            with self.changed:
                self.queue.popleft()
                if not self.queue:
                    self.changed.notify_all()
                    return


streams = [Stream(gpu) for gpu in range(8)]


def set_fault(error):
    Stream.fault = Stream.fault or error


def raise_fault():
    if Stream.fault is None:
        return
    if isinstance(Stream.fault, torch.distributed.DistBackendError):
        raise torch.distributed.DistBackendError(str(Stream.fault))
    raise torch.AcceleratorError(f"CUDA error: device-side assert triggered ({Stream.fault})")


def _depth_of_caller():
    """The stack level of the first frame outside torch and the simulator."""
    depth, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        depth, frame = depth + 1, frame.f_back
    return depth

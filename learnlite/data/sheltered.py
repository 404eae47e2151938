"""Keep loader workers alive through a SIGTERM to the whole job, while their rank saves a checkpoint."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..base.swapping import swapped


def start_reading(loader: Iterable[Any]) -> Iterator[Any]:
    """`iter(loader)`. If this process handles SIGTERM, the loader's workers outlive one to the whole job."""
    handled = callable(signal.getsignal(signal.SIGTERM))
    if not (isinstance(loader, DataLoader) and loader.num_workers and handled and sys.platform == "linux"):
        return iter(loader)
    forks = (loader.multiprocessing_context or torch.multiprocessing).get_start_method() == "fork"
    with ExitStack() as stack:
        shelter = partial(_shelter, os.getpid() if forks else None, loader.worker_init_fn)
        stack.enter_context(swapped(loader, "worker_init_fn", shelter))
        if forks:  # the workers inherit this, and so are safe from their first moment
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        return iter(loader)


def _shelter(forked_from: int | None, users_init: Callable[[int], None] | None, worker: int) -> None:
    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != forked_from:
            pass
        os._exit(0)  # as torch's own handler does

    if forked_from:
        threading.Thread(target=wait, daemon=True).start()
    else:  # threads from its imports could swallow the parent's signal too, so it only leaves the process group
        os.setpgid(0, 0)
    if users_init:
        users_init(worker)

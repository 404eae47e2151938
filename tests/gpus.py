"""What tests ask about GPUs. All of it works alike on real and on simulated ones."""

import os
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from learnlite import Callback
from tests import support


def require_gpus(count):
    """Skip a test on GPUs that needs more of them than there are."""
    if support.DEVICE == "cuda" and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")


def require_simulator():
    """Skip a test that needs a fault or a kind of GPU that only the simulator gives on demand."""
    if "SIMCUDA_LIBRARY" not in os.environ:
        pytest.skip("needs simulated GPUs")


def opened_gpus():
    """The GPUs on which this process has a context."""
    return [gpu for gpu in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(gpu)]


@contextmanager
def host_syncs():
    """Yields a list that, after the block, has `file:line` for each time that the host waited for a GPU."""
    places = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs = [each for each in caught if "called a synchronizing" in str(each.message)]
    places += [f"{Path(each.filename).name}:{each.lineno}" for each in syncs]


class StepSyncs(Callback):
    """`places` are all ranks' host syncs in one whole training step, from the loading of its batch on."""

    _order = 1000
    _raises_flags = False

    def __init__(self, iteration=2):
        self.iteration, self.places = iteration, None

    def on_batch_end(self, train, iteration, **_):
        if train and iteration == self.iteration - 1:
            self.watch = host_syncs()
            self.own = self.watch.__enter__()
        elif train and iteration == self.iteration:
            vars(self).pop("watch").__exit__(None, None, None)
            self.places = self.learn.world.gather(self.own)

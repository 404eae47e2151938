"""In the template: import a library for the ranks, and tell whether a fork is still as good as a fresh import."""

import gc
import importlib.util
import inspect
import os
import random
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..base.swapping import swapped
from ..base.torch_private import forked_after_gpu_start

RANK_VARIABLES = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
HARMLESS_THREAD = "jemalloc_bg_thd"
"""Comes with pyarrow, and so with pandas. It only tidies memory, and is made to survive a fork."""

_rank_readers: set[str] = set()  # the modules that looked for their rank while they were imported
_generators: list[Any] = []  # the random generators that imports have made


def import_for_ranks(modules: list[str]) -> bool:
    """If this returns False, the process must fork no rank any more."""
    held = _threads_and_files()
    read = type(os.environ).__getitem__

    def noting_read(variables: Any, name: str) -> Any:
        if name in RANK_VARIABLES:
            frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
            _rank_readers.add(next(each.f_globals["__name__"] for each in frames if each.f_code.co_name == "<module>"))
        return read(variables, name)

    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that `torch.cuda.is_available` does not start the driver
    try:
        with swapped(type(os.environ), "__getitem__", noting_read):
            for module in modules:
                if module in sys.modules or importlib.util.find_spec(module):  # a class may name one that is none
                    importlib.import_module(module)
    except BaseException:  # a rank will meet it too, and report it
        return False
    _generators.extend(
        each for each in gc.get_objects() if issubclass(type(each), random.Random | np.random.BitGenerator)
    )
    # This fork comes before the count, since pools such as OpenBLAS's end their threads for one.
    if (child := os.fork()) == 0:
        os._exit(forked_after_gpu_start())
    gpu_started = os.waitpid(child, 0)[1]
    return not gpu_started and _threads_and_files() <= held and all(map(_rank_holder, _rank_readers))


def catch_up(rank: int) -> None:
    """In a rank: give the libraries what they would have got from importing them here."""
    for module in _rank_readers:
        _rank_holder(module).rank = rank
    for generator in _generators:  # else every rank would draw the same numbers, at every call
        if isinstance(generator, random.Random):
            generator.seed()
        else:
            generator.state = type(generator)().state


def _rank_holder(module: str) -> Any:
    """Where Lightning and its relatives keep the rank that they read. Another library's cannot be corrected."""
    return getattr(sys.modules.get(module), "rank_zero_only", None)


def _threads_and_files() -> set[str]:
    """A fork would lose these threads, and share these open files among all ranks."""
    held = set()
    for path in [*Path("/proc/self/task").iterdir(), *Path("/proc/self/fd").iterdir()]:
        with suppress(FileNotFoundError, ProcessLookupError):  # it has ended or been closed since
            what = os.readlink(path) if path.is_symlink() else (path / "comm").read_text().strip()
            if what != HARMLESS_THREAD:
                held.add(str(path))
    return held

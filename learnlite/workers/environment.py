"""What a rank takes over from the process that starts it, besides the work itself."""

import importlib
import linecache
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from operator import attrgetter
from typing import Any

import torch

from ..base.randomness import get_random_state, set_random_state
from ..distributed.launch import threads
from .logs import LoggerSettings, logger_settings

BACKEND_SWITCHES = (
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.enabled",
    "mkldnn.enabled",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    # Each of these also changes some that follow it.
    "cudnn.allow_tf32",
    "cuda.matmul.allow_tf32",
    "fp32_precision",
    "cudnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
)


def _readable(read: Callable[[], Any]) -> Any:
    """None for a setting that this torch lacks, or an older one that it refuses to tell once a newer is set."""
    try:
        return read()
    except (AttributeError, RuntimeError):
        return None


def _switch(path: str) -> Any:
    return _readable(lambda: attrgetter(path)(torch.backends))


def _set_switches(switches: dict[str, Any]) -> None:
    """Only what differs is set, since torch refuses a mix of the older and the newer ways to choose a precision."""
    for path, value in switches.items():
        if value is not None and value != _switch(path):
            *owners, name = path.split(".")
            setattr(reduce(getattr, owners, torch.backends), name, value)


def _torch_settings() -> dict[str, Any]:
    return {
        "dtype": torch.get_default_dtype(),
        "matmul": _readable(torch.get_float32_matmul_precision),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "anomaly": torch.is_anomaly_enabled(),
        "switches": {path: _switch(path) for path in BACKEND_SWITCHES},
        "threads": None if threads.is_default() else torch.get_num_threads(),
        "seed": torch.initial_seed(),
    }


def _cell_sources() -> dict[str, Any]:
    """A notebook keeps its cells' text where tracebacks look for it, marked by having no file time."""
    return {name: entry for name, entry in list(linecache.cache.items()) if len(entry) == 4 and entry[1] is None}


@dataclass
class Environment:
    """Captured when made, so that each fit sees the folder, path, environment and settings of its moment."""

    folder: str = field(default_factory=os.getcwd)
    path: list[str] = field(default_factory=lambda: list(sys.path))
    argv: list[str] = field(default_factory=lambda: list(sys.argv))
    variables: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    settings: dict[str, Any] = field(default_factory=_torch_settings)
    random_state: dict[str, Any] = field(default_factory=get_random_state)
    cells: dict[str, Any] = field(default_factory=_cell_sources)
    loggers: dict[str, LoggerSettings] = field(default_factory=logger_settings)
    logs_disabled_to: int = field(default_factory=lambda: logging.root.manager.disable)

    def adopt(self, ranks: int) -> None:
        """Make them this process's, as one of `ranks` on this host."""
        os.chdir(self.folder)
        sys.path[:], sys.argv[:] = self.path, self.argv
        importlib.invalidate_caches()
        linecache.cache.update(self.cells)
        os.environ.clear()
        os.environ.update(self.variables)
        settings = self.settings
        torch.set_default_dtype(settings["dtype"])
        if settings["matmul"] not in (None, _readable(torch.get_float32_matmul_precision)):
            torch.set_float32_matmul_precision(settings["matmul"])
        if settings["deterministic"]:
            torch.use_deterministic_algorithms(True, warn_only=settings["warn_only"])
        torch.set_anomaly_enabled(settings["anomaly"])
        _set_switches(settings["switches"])
        torch.set_num_threads(settings["threads"] or max(1, torch.get_num_threads() // ranks))
        os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # marks the count as settled
        torch.manual_seed(settings["seed"])
        set_random_state(self.random_state)

"""A small PyTorch Learner that goes distributed in one line, with the same answer as one process."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that reading a history needs no torch. `__init__.pyi` shows them to type checkers.
_NAMES = {
    "checkpoint.callback": "Checkpoint",
    "callbacks.averaging": "EMA",
    "callbacks.gradients": "Accumulate ClipGrad",
    "callbacks.mixup": "MixUp",
    "callbacks.progress": "ShowGraph",
    "callbacks.loggers.mlflow": "MLflowLogger",
    "callbacks.loggers.tensorboard": "TensorBoard",
    "callbacks.loggers.wandb": "WandbLogger",
    "callbacks.recorder": "Recorder",
    "callbacks.schedules": "Schedule",
    "callbacks.trackers": "EarlyStopping StopOnNaN",
    "checkpoint.best": "SaveBest",
    "loop.callback": "Callback Changes LearnerCallback",
    "loop.logged": "log",
    "data.bunch": "DataBunch own_share",
    "scores.losses": "Mean Sum",
    "scores.merging.gathering": "gather_batch",
    "scores.metrics": "WholeSet accuracy error_rate mae perplexity rmse top_k_accuracy",
    "loop.steps": "Alternating ClosureStep Step Turn",
    "base.caller": "in_caller",
    "base.world": "World",
    "distributed.launch.group": "broadcast num_distrib rank0_first rank_distrib setup_distrib teardown_distrib",
    "distributed.parallel": "ParallelTrainer",
    "distributed.recorder": "DistributedRecorder",
    "distributed.trainer": "DistributedTrainer",
    "distributed.comm.transport": "RankFailure",
    "history.files": "HistoryError",
    "history.history": "History",
    "history.plots": "plot_metrics plot_ranks",
    "history.read": "read_history read_metrics",
    "learner": "Learner",
    "workers.launch": "launch",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'learnlite' has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__

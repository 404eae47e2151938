"""What must be the same for a checkpoint to belong to a fit."""

from pathlib import Path
from typing import Any

from ..callbacks.schedules import OneCycle, Schedule
from ..data.bunch import is_own_share
from ..loop.groups import LearningRate
from ..loop.run import Run


def describe(run: Run, lr: LearningRate, wd: float | None) -> dict[str, Any]:
    """`lr` and `wd` are the fit's arguments."""
    learn = run.learn
    dataset = learn.data.train_ds
    sized = hasattr(dataset, "__len__") and not is_own_share(learn.data.train_dl)
    return {
        "epochs": run.state.n_epochs,
        "lr": repr(lr),
        "wd": repr(wd),
        "schedule": [type(each).__name__ for each in run.events.callbacks if isinstance(each, OneCycle | Schedule)],
        "optimizer": [type(opt).__name__ for opt in learn.opts],
        "layer groups": [len(opt.param_groups) for opt in learn.opts],
        "metrics": learn.recorder.score_names,
        "training items": len(dataset) if sized else None,
        "accumulation": run.optimizers.accumulate,
        "precision": str(learn.amp_dtype),
        "seed": learn.seed if learn.seed_given else None,
        "batch size": getattr(learn.data.train_dl, "batch_size", None),
        "ranks": run.world.size,
    }


def require_same(then: dict[str, Any], now: dict[str, Any], source: Path) -> None:
    """Refuse a checkpoint of another fit. The number of ranks may change, and the batch size with it."""
    free = ("ranks", "batch size") if then["ranks"] != now["ranks"] else ()
    changed = [key for key in now if key not in free and then.get(key) != now[key]]
    if changed:
        listed = "; ".join(f"{key} was {then.get(key)}, is {now[key]}" for key in changed)
        raise ValueError(
            f"{source} was made with other settings: {listed}. "
            "Use the same ones, or leave resume out to start a new run."
        )

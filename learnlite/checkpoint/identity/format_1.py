"""The few settings by which a checkpoint of format 1 knows its fit."""

from typing import Any

from ...callbacks.schedules import OneCycle, Schedule
from ...data.bunch import is_own_share
from ...loop.groups import LearningRate
from ...loop.run import Run


def other_settings(then: dict[str, Any], run: Run, lr: LearningRate, wd: float | None) -> dict[str, str]:
    """In words, by setting, what has changed. The number of ranks may, and the batch size with it."""
    learn = run.learn
    dataset = learn.data.train_ds
    sized = hasattr(dataset, "__len__") and not is_own_share(learn.data.train_dl)
    schedules = [each for each in run.events.callbacks if isinstance(each, OneCycle | Schedule)]
    size = getattr(learn.data.train_dl, "batch_size", None)
    now = {
        "epochs": run.state.n_epochs,
        "steps": run.state.n_steps,
        "validate_every": run.state.validate_every,
        "lr": repr(lr),
        "wd": repr(wd),
        "schedule": [type(each).__name__ for each in schedules],
        "optimizer": [type(opt).__name__ for opt in learn.opts],
        "layer groups": [len(opt.param_groups) for opt in learn.opts],
        "metrics": learn.recorder.score_names,
        "training items": len(dataset) if sized else None,
        "accumulation": run.optimizers.accumulate,
        "precision": str(learn.amp_dtype),
        "seed": learn.seed if learn.bookkeeping.seed_given else None,
    }
    if then["ranks"] == run.world.size:
        now["batch size"] = size
    elif any(isinstance(each, Schedule) and each.per == "step" for each in schedules):
        name = "the global batch of a per-step schedule"
        then, now[name] = {**then, name: (then["batch size"] or 1) * then["ranks"]}, (size or 1) * run.world.size
    return {key: f"{key} was {then.get(key)}, is {now[key]}" for key in now if then.get(key) != now[key]}

"""The settings of a fit, as its history and the loggers keep them."""

from typing import TYPE_CHECKING, Any

from ..history.settings import plain, plain_hparams
from .schedules import OneCycle, Schedule

if TYPE_CHECKING:
    from ..learner import Learner

KERNEL_CHOICES = {"fused", "foreach", "capturable", "differentiable"}


def describe_fit(learn: "Learner") -> dict[str, Any]:
    """Call this at train start, before a schedule changes the rates. A setting that differs by group is a list."""
    run = learn.current_run
    groups = [group for opt in learn.opts for group in opt.param_groups]
    settings = {}
    for name in dict.fromkeys(name for opt in learn.opts for name in opt.defaults if name not in KERNEL_CHOICES):
        values = [_shown(group[name]) for group in groups if name in group]
        settings[name] = values[0] if values and values.count(values[0]) == len(values) else values
    schedules = [_schedule_name(each) for each in run.events.callbacks if isinstance(each, OneCycle | Schedule)]
    return {
        "epochs": run.state.n_epochs,
        "steps": run.state.n_steps,
        "validate_every": run.state.validate_every,
        "seed": learn.seed,
        "seed_given": learn.bookkeeping.seed_given,
        "model": type(learn.bare_model).__name__,
        "batch_size": _shown(getattr(learn.data.train_dl, "batch_size", None)),
        "optimizer": type(learn.opt).__name__,
        "lr": settings.pop("lr", None),
        "wd": settings.pop("weight_decay", None),
        "optimizer_settings": settings,
        "schedule": ", ".join(schedules) or None,
        "hparams": plain_hparams(learn.hparams),
    }


def _shown(value: object) -> object:
    try:
        return plain(value, "A setting")
    except ValueError:  # an optimizer may keep a whole tensor among its defaults
        return type(value).__name__


def _schedule_name(schedule: OneCycle | Schedule) -> str:
    maker = getattr(schedule, "scheduler", schedule)
    maker = getattr(maker, "func", maker)  # of a partial
    return getattr(maker, "__name__", type(maker).__name__)

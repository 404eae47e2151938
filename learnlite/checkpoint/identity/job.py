"""The description of a fit, and how two of them relate."""

import inspect
import json
import math
import operator
import sys
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ...base.randomness import private_random_state
from ...callbacks.schedules import OneCycle, Schedule
from ...data.bunch import is_own_share
from ...loop.callback import Callback
from ...loop.groups import LearningRate
from ...loop.run import Run
from ...loop.state import State
from . import facts
from .callbacks import changes_training, hooks_of
from .datasets import describe_loader
from .facts import Fact
from .functions import constructor_parameters
from .objects import INCIDENTAL, WEIGHT_ELEMENTS, Describer

SOFTWARE = "version of Python or torch"
CHOSEN_SEEDS = 10**8
"""A larger seed is taken to come from the clock or the system, as torch's own does."""
LENGTHS = ("epochs", "steps")
BY_STEPS = ("steps", "validate_every")
DATA = ("training data", "validation data")
OF_EARLIER_FIT = ("epochs", "lr", "wd", "optimizer", "loss", "schedule", "callbacks")


@dataclass
class Job:
    """A fit resumes only from one with the same `settings`. A finished one must have had the same `start` too.

    The start is what also differs between two tries of one job: the weights of an unseeded model, for example.
    """

    settings: dict[str, Fact]
    start: dict[str, Fact]
    ranks: int
    own_share: bool
    paced: bool  # a schedule or callback depends on the fit's length
    chosen_seed: int | None = None  # from `torch.manual_seed`

    def __post_init__(self) -> None:
        self.settings = dict.fromkeys(BY_STEPS) | self.settings  # files from before fits by steps have neither

    @property
    def lengths(self) -> tuple[float, ...]:
        """Its most epochs and steps."""
        return tuple(math.inf if self.settings[name] is None else self.settings[name] for name in LENGTHS)

    def is_longer_than(self, then: "Job") -> bool:
        """Whether it has more epochs or steps, and fewer of neither."""
        return self.lengths != then.lengths and all(map(operator.ge, self.lengths, then.lengths))

    def has_another_seed(self, then: "Job") -> bool:
        """Whether the two start differently on purpose, and so are no two tries of one job."""
        return None not in (self.chosen_seed, then.chosen_seed) and self.chosen_seed != then.chosen_seed

    def other_settings(self, then: "Job") -> dict[str, str]:
        """In words, by setting, what has changed since `then`."""
        free: tuple[str, ...] = ()
        if then.ranks != self.ranks:
            free = (
                "batch size",
                "sync_bn",
                *(name for name in self.settings if name.startswith(DATA) and self.own_share),
            )
        if not (self.settings["earlier fit"] and then.settings.get("earlier fit")):
            free += ("earlier fit",)
        settings = {name: fact for name, fact in self.settings.items() if name not in free}
        return _differences(then.settings, settings, upgraded=then.start.get(SOFTWARE) != self.start[SOFTWARE])

    def other_start(self, then: "Job") -> dict[str, str]:
        """The same for the start."""
        return {name: f"the {name} changed" for name in _differences(then.start, self.start)}

    def extends(self, then: "Job") -> bool:
        """Whether this is `then` with more to do, and would have begun just as that did."""
        changed = self.other_settings(then)
        if not changed or self.paced or then.paced:
            return False
        return changed.keys() <= set(LENGTHS) and self.is_longer_than(then)


@dataclass
class Described:
    """The settings of a learner's latest described fit, as JSON, when it began and when it ended."""

    fit: int
    began: str
    ended: str = "null"


def describe(run: Run, lr: LearningRate, wd: float | None) -> Job:
    """The job that `run` is about to do; `lr` and `wd` are the fit's arguments."""
    learn, world = run.learn, run.world
    settings, doubts = describe_settings(run, lr, wd)
    earlier = None
    if (last := learn.bookkeeping.described) and last.fit >= learn.bookkeeping.fits_done:
        # A fit that is restored from its checkpoint changes no attribute of a callback or a layer, as a real one may.
        began = json.loads(last.began)
        earlier = began.pop("earlier fit")
        settings = facts.undo_changes(settings, began, json.loads(last.ended))
        if last.fit == learn.bookkeeping.fits_done:
            earlier = {name: began[name] for name in OF_EARLIER_FIT}
            earlier |= {name: began[name] for name in BY_STEPS if began.get(name) is not None}
    start = {
        "initial weights": _weights(run.strategy.modules()),
        "optimizer's state": [len(opt.state) for opt in learn.opts],
        "seed": learn.seed,
        "global batch": _global_batch(run),
        "source or order of the data": doubts,
        SOFTWARE: [*sys.version_info[:2], *torch.__version__.split(".")[:2]],
    }
    paced = any(_is_paced(each, run.state) for each in acting_callbacks(run))
    seed = torch.initial_seed() if torch.initial_seed() < CHOSEN_SEEDS and not learn.bookkeeping.seed_given else None
    return Job({**settings, "earlier fit": earlier}, start, world.size, is_own_share(learn.data.train_dl), paced, seed)


def describe_settings(run: Run, lr: LearningRate, wd: float | None) -> tuple[dict[str, Fact], Fact]:
    """The settings as they are now, and the doubts about the data."""
    learn, data, known = run.learn, run.learn.data, _known(run)
    describe, weigh = Describer(known), Describer(known, weights=True)
    acting = acting_callbacks(run)
    schedules = [each for each in acting if isinstance(each, OneCycle | Schedule)]
    with private_random_state():
        settings = {
            "epochs": run.state.n_epochs,
            "steps": run.state.n_steps,
            "validate_every": run.state.validate_every,
            "lr": describe(lr),
            "wd": describe(wd),
            "optimizer": [_optimizer(opt, describe) for opt in learn.opts],
            "loss": {"loss_func": weigh(learn.loss_func), "compute_loss": weigh(learn.compute_loss)},
            "step": weigh(learn.step),
            "model": describe.module(run.strategy.model, frozenset(weigh.mentioned)),
            "frozen layers": {
                "checksum": facts.checksum([str(p.requires_grad) for p in run.strategy.model.parameters()])
            },
            "schedule": [_schedule(each, describe) for each in schedules],
            "callbacks": [describe(each) for each in acting if each not in schedules],
            "metrics": learn.recorder.score_names,
            "precision": str(learn.amp_dtype),
            "seed": learn.seed if learn.bookkeeping.seed_given else None,
            "batch size": describe(getattr(data.train_dl, "batch_size", None)),
            "sync_bn": bool(getattr(run.strategy, "sync_bn", False)) and run.world.size > 1,
            "dl_tfms": [describe(data.transforms(train)) for train in (True, False)],
        }
        doubts = []
        later_sets = [(f"validation data {name!r}", loader) for name, loader in data.valid_dls.items()][1:]
        for name, loader in *zip(DATA, (data.train_dl, data.valid_dl)), *later_sets:
            others = {key: text for key, text in known.items() if text != "the data"}
            settings[name], doubt = describe_loader(loader, others)
            doubts.append(doubt)
    return json.loads(json.dumps([settings, doubts]))


def acting_callbacks(run: Run) -> list[Callback]:
    """Those that are part of the job. The others only watch, and may come and go between two tries."""
    callbacks = run.events.callbacks
    acting = list(filter(changes_training, callbacks))
    others = [(each, hooks_of(each)) for each in callbacks if each.changes_training is None and each not in acting]
    if writers := [(each, hooks) for each, hooks in others if hooks.write_outside]:
        job = _what_is_read(run, acting)
        acting += [each for each, hooks in writers if hooks.reach(job)]
    return [each for each in callbacks if each in acting]


def continued(job: Job, then: Job) -> Job:
    """What a fit that goes on from `then` is: its own settings, from the other's start."""
    start = then.start | {name: job.start[name] for name in ("global batch", SOFTWARE)}
    return replace(job, start=start, chosen_seed=then.chosen_seed)


def _differences(then: dict[str, Fact], now: dict[str, Fact], upgraded: bool = False) -> dict[str, str]:
    """A fact that an older version did not note differs in nothing."""
    found = {name: facts.difference(then.get(name, facts.UNKNOWN), fact, name, upgraded) for name, fact in now.items()}
    return {name: text for name, text in found.items() if text}


def _known(run: Run) -> dict[int, str]:
    """What other objects may refer to, and what the checkpoint itself brings back."""
    learn, data = run.learn, run.learn.data
    known = {id(each): "the data" for each in (data, *data.loaders_and_datasets())}
    known |= {id(learn): "the learner", id(learn.recorder): "the recorder"}
    known |= {id(each): "the model" for each in (*run.strategy.model.modules(), *run.strategy.model.buffers())}
    for module in run.strategy.modules().values():
        known |= {id(p): "a parameter" for p in module.parameters()}
    return known | {id(p): "a parameter" for p in learn.optimizers.parameters()}


def _what_is_read(run: Run, acting: list[Callback]) -> Describer:
    """A describer that has been through all that trains."""
    learn, data = run.learn, run.learn.data
    describe = Describer({key: text for key, text in _known(run).items() if text != "the data"})
    collate = getattr(data.train_dl, "collate_fn", None)
    for part in learn.loss_func, learn.compute_loss, learn.step, data.train_ds, data.transforms(True), collate, *acting:
        describe(part)
    describe.module(run.strategy.model, frozenset(describe.mentioned))
    return describe


def _weights(modules: dict[str, nn.Module]) -> list[Fact]:
    tensors = [each for module in modules.values() for each in (*module.parameters(), *module.buffers())]
    return [None if nn.parameter.is_lazy(each) else facts.of_array(each, WEIGHT_ELEMENTS) for each in tensors]


def _optimizer(opt: Optimizer, describe: Describer) -> Fact:
    """Some optimizers keep state in their groups, so only what the constructor takes is a setting."""
    names = set(opt.defaults) - INCIDENTAL
    if not any(p.kind is p.VAR_KEYWORD for p in inspect.signature(type(opt)).parameters.values()):
        names &= constructor_parameters(type(opt))
    groups = [
        {"tensors": len(group["params"]), **{name: describe(group.get(name)) for name in sorted(names)}}
        for group in opt.param_groups
    ]
    return {"type": type(opt).__name__, "groups": groups}


def _global_batch(run: Run) -> Fact:
    loader = run.learn.data.train_dl
    size = getattr(loader, "batch_size", None)
    return int(size) * run.world.size if size and not is_own_share(loader) else f"that of {run.world.size} rank(s)"


def _schedule(schedule: Any, describe: Describer) -> Fact:
    fact = describe(schedule)
    if isinstance(schedule, Schedule) and schedule.per == "step":  # it would run ahead, or never reach its end
        return {"the global batch of a per-step Schedule": _global_batch(schedule.learn.current_run), "Schedule": fact}
    return fact


def _is_paced(callback: Callback, state: State) -> bool:
    if isinstance(callback, Schedule):
        return callback.takes_total_steps
    if isinstance(callback, OneCycle):
        return True
    reading = hooks_of(callback).reading
    lengths = {"n_epochs"} if state.n_steps is None else {"n_epochs", "n_steps"}
    return bool(lengths & (reading.names | reading.variables | reading.arguments))

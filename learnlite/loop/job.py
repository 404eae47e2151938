"""What a learner holds, and the set-up and clean-up around one piece of work."""

import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from fastcore.basics import listify
from torch import nn
from torch.optim import Optimizer

from ..base.randomness import private_random_state
from ..base.signals import Interrupt, handling
from ..base.torch_private import compiled
from ..base.world import World
from ..data.bunch import DataBunch, Loader
from ..data.shard import Shard, make_shard
from ..scores.losses import LossReader
from ..scores.scoring import Score
from .callback import Callback, Events, State
from .gradients import Gradients
from .optimizers import (
    LearningRate,
    OptFunc,
    make_optimizer,
    parameters_of,
    prepare_optimizer,
    split_parameters,
    spread_rates,
)
from .steps import Alternating, ClosureStep, ComputeLoss, Step, default_step
from .strategy import Replica, carried_state, set_carried_state


@contextmanager
def swapped(owner: object, **values: Any) -> Iterator[None]:
    """Set attributes for the length of a block."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            vars(owner).pop(name, None)
        vars(owner).update(before)


class Job:
    """The model, data, optimizers and settings. `Learner` documents the arguments."""

    # These exist only while work runs.
    state: State
    events: Events
    replica: Replica
    interrupt: Interrupt
    read_loss: LossReader
    shards: dict[bool, Shard]
    exits: ExitStack  # unwinds when the work ends
    batch_form: type | None  # list or tuple if the batch is a pair (x, y)
    given_target: Any
    data_wait: float
    # These exist only during a fit.
    current_step: Step
    gradients: list[Gradients]
    first_epoch: int  # `epochs_seen` when the fit began
    resume_at: int  # the position in the epoch from which to go on
    already_finished: bool  # the checkpoint that it resumes from was its last
    fit_settings: dict[str, Any]
    accumulate: int
    score: Score  # of the latest training batch
    rate: float
    scores: list[Score]  # of the latest epoch
    validated: bool

    def __init__(
        self,
        data: DataBunch,
        model: nn.Module,
        opt_func: OptFunc = torch.optim.AdamW,
        loss_func: Any = None,
        metrics: Any = None,
        *,
        wd: float | None = None,
        path: str | Path = ".",
        model_dir: str | Path = "models",
        callbacks: Sequence[Callback] | Callback | None = None,
        callback_fns: Sequence[Callable[..., Callback]] | Callable[..., Callback] | None = None,
        compute_loss: ComputeLoss | None = None,
        step: Step | None = None,
        seed: int | None = None,
        device: str | int | torch.device | None = None,
        silent: bool = False,
    ) -> None:
        if not isinstance(data, DataBunch):
            raise TypeError(f"data must be a DataBunch, not {type(data).__name__}: use DataBunch(train_dl, valid_dl).")
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an instance of torch.nn.Module, not {model!r}.")
        if isinstance(opt_func, Optimizer):
            raise TypeError("opt_func must be an optimizer class or partial. Assign a ready one to learn.opt.")
        self.data, self.model, self.opt_func, self.loss_func = data, model, opt_func, loss_func
        self.metrics: list[Any] = [metrics] if callable(metrics) else list(listify(metrics))
        self.wd, self.path, self.model_dir = wd, Path(path).expanduser(), model_dir
        self.callbacks: list[Callback] = list(listify(callbacks))
        self.callback_fns: list[Callable[..., Callback]] = list(listify(callback_fns))
        self.compute_loss, self.step, self.silent = compute_loss, step, silent
        self.seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else int(seed)
        self.seed_given = seed is not None
        self.world = World(_default_device(model) if device is None else torch.device(device))
        self.epochs_seen = 0  # over all fits: it keeps each epoch's order new
        self.fits_done = 0
        self.passes_done = 0  # so that each `get_preds` draws new random numbers
        self.checkpoint_run: str | None = None
        self.split_at: list[Any] = []
        self.amp_dtype: torch.dtype | None = None
        self.scalers: list[torch.GradScaler] = []
        self.compile_options: dict[str, Any] | None = None
        self._opts: list[Optimizer] = []
        self._own_opt = False

    @property
    def device(self) -> torch.device:
        """Where this rank computes."""
        return self.world.device

    @property
    def bare_model(self) -> nn.Module:
        """The user's own model, even while a trainer has wrapped it."""
        return self.replica.model if self.at_work else self.model

    @property
    def at_work(self) -> bool:
        """Whether a fit, `validate` or `get_preds` is running."""
        return "replica" in vars(self)

    @property
    def first_loss(self) -> ComputeLoss | None:
        """The `compute_loss` that is recorded and validated, if there is one."""
        return self.compute_loss or (self.step.turns[0].compute_loss if isinstance(self.step, Alternating) else None)

    @property
    def layer_groups(self) -> list[list[nn.Parameter]]:
        """The parameters, as `split` has grouped them."""
        return split_parameters(self.bare_model, self.split_at)

    @property
    def opts(self) -> list[Optimizer]:
        """The optimizers: one, or one per turn of an `Alternating` step. They live on from fit to fit."""
        if not self._opts:
            self.make_optimizers()
        return self._opts

    @property
    def opt(self) -> Optimizer:
        """The plain torch optimizer. Assign one to use it as it is, or `None` to start afresh."""
        return self.opts[0]

    @opt.setter
    def opt(self, opt: Optimizer | None) -> None:
        self._refuse_in_fit()
        self._opts, self._own_opt = [opt] if opt else [], opt is not None

    def made_optimizers(self) -> list[Optimizer]:
        """The optimizers, without making them if nothing has needed them yet."""
        return self._opts

    def make_optimizers(self, lr: LearningRate = None) -> None:
        """Make the optimizers for the model as it is now, keeping the state of earlier ones."""
        if self._opts:
            self._refuse_in_fit()
        if not (layer_groups := self.layer_groups):
            raise ValueError("The model has no parameters to train.")
        recipes = [(self.opt_func, layer_groups)]
        if isinstance(self.step, Alternating):
            recipes = [(turn.opt_func or self.opt_func, [turn.parameters()]) for turn in self.step.turns]
        old = dict(enumerate(self._opts))
        self._opts = [make_optimizer(*recipe, old.get(i), lr) for i, recipe in enumerate(recipes)]
        self._own_opt = False

    def regroup(self, layers: list[Any]) -> None:
        """Take new layer groups, keeping the optimizer's state, its rate, and any groups from outside the model."""
        self._refuse_in_fit()
        if self._own_opt:
            raise ValueError("split cannot regroup an optimizer that was assigned. Set learn.opt = None first.")
        split_parameters(self.model, layers)
        self.split_at = layers
        if self._opts and not isinstance(self.step, Alternating):
            old, inside = self.opt.param_groups, set(self.model.parameters())
            state = self.opt.state
            self.make_optimizers()
            for group in self.opt.param_groups if "lr" in old[0] else ():
                group["lr"] = old[0]["lr"]
            for group in (group for group in old if inside.isdisjoint(group["params"])):
                self.opt.add_param_group(group)
                self.opt.state.update({p: state[p] for p in group["params"] if p in state})

    def set_hyperparameters(self, lr: LearningRate, wd: float | None) -> None:
        """Give the optimizers a fit's learning rate and weight decay; `None` leaves theirs."""
        turns = self.step.turns if isinstance(self.step, Alternating) else ()
        wanted = [p for turn in turns for p in turn.parameters()] or self.model.parameters()
        if not self._own_opt and not set(wanted) <= set(parameters_of(*self._opts)):
            self.make_optimizers(lr)
        wd = self.wd if wd is None else wd
        for opt, scale in zip(self.opts, [turn.lr_scale for turn in turns] or [1.0]):
            if lr is not None:
                for group, rate in zip(opt.param_groups, spread_rates(lr, len(opt.param_groups))):
                    group["lr"] = rate * scale
            if wd and "weight_decay" not in opt.defaults:
                raise ValueError(f"{type(opt).__name__} has no weight decay; leave wd out.")
            for group in opt.param_groups if "weight_decay" in opt.defaults else ():
                group["weight_decay"] = group.pop("own_weight_decay", group["weight_decay"])
                if wd is not None:
                    group["own_weight_decay"], group["weight_decay"] = group["weight_decay"], wd
        learnable = self.loss_func.parameters() if isinstance(self.loss_func, nn.Module) else ()
        if {p for p in learnable if p.requires_grad} - set(parameters_of(*self.opts)):
            warnings.warn(
                "The loss has parameters that no optimizer holds. To train them, make the loss a module of "
                "the model; otherwise call loss_func.requires_grad_(False).",
                stacklevel=2,
            )

    def place(self) -> None:
        """Move the model, the loss and the optimizers' state to this rank's device."""
        for module in self.modules().values():
            module.to(self.device)
        for opt in self._opts:
            prepare_optimizer(opt)

    def modules(self) -> dict[str, nn.Module]:
        """The model, and the loss if it is a module."""
        parts = {"model": self.bare_model, "loss_func": self.loss_func}
        return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}

    def shard(self, train: bool) -> Shard:
        """This rank's view of the training or validation loader, which a callback may have replaced."""
        loader: Any = self.data.train_dl if train else self.data.valid_dl
        known = self.shards.get(train)
        if known is None or (loader is not known and loader is not known.source):
            self.shards[train] = self.open_shard(loader, train)
        return self.shards[train]

    def open_shard(self, loader: Loader, train: bool = False, keep_all: bool = False) -> Shard:
        """Shard any loader until the work ends."""
        shard = make_shard(loader, self.world, self.seed, train, keep_all)
        self.exits.callback(shard.close)
        return shard

    @contextmanager
    def working(self, callbacks: Sequence[Callback], epochs: int | None = None, local: bool = False) -> Iterator[None]:
        """Hold what a fit of `epochs`, or else a single pass, needs, and put all of it back afterwards."""
        fitting, nested, bare = epochs is not None, self.at_work, self.bare_model
        outer = self.events if nested else None
        with ExitStack() as stack:
            hold = stack.enter_context

            def lend(**attributes: Any) -> None:
                hold(swapped(self, **attributes))

            lend(state=State(epochs or 0), interrupt=Interrupt(), read_loss=LossReader(), shards={})
            lend(events=None, exits=stack, batch_form=None, data_wait=0.0)
            if local or not nested:
                lend(model=bare, replica=Replica(bare), world=World(self.device) if nested else self.world)
            if fitting:
                lend(first_epoch=self.epochs_seen, resume_at=0, already_finished=False, accumulate=1, given_target=None)
                lend(gradients=[], current_step=None, score=None, scores=None, validated=False, rate=None)
            else:
                stack.callback(_set_modes, [(module, module.training) for module in self.model.modules()])
            if nested:  # the fit goes on afterwards, from the hidden state that it had
                stack.callback(set_carried_state, bare, carried_state(bare))
                self.replica.share_buffers(statistics=True)
            else:
                for callback in callbacks:
                    hold(callback.around(fitting))
                self.place()
                if self.compile_options is not None:
                    hold(compiled(bare, self.compile_options))
            hold(private_random_state())
            hold(handling(signal.SIGINT, self.interrupt))
            self.events = Events(callbacks, self.state, self.world, outer)
            if fitting:
                self._begin_fit()
            yield

    def loss_scalers(self) -> list[torch.GradScaler]:
        """One per optimizer with fp16, and none otherwise."""
        if self.amp_dtype == torch.float16 and len(self.scalers) != len(self.opts):
            self.scalers = [torch.GradScaler(self.device.type) for _ in self.opts]
        return self.scalers if self.amp_dtype == torch.float16 else []

    def _refuse_in_fit(self) -> None:
        if vars(self).get("gradients"):
            raise RuntimeError("The optimizer cannot be replaced or split during a fit. Do it between two fits.")

    def _begin_fit(self) -> None:
        self.current_step = self.step or default_step(self.opt)
        half = self.amp_dtype == torch.float16
        if isinstance(self.current_step, ClosureStep) and (half or self.accumulate > 1):
            raise ValueError("A closure step cannot be combined with Accumulate or to_fp16 (to_bf16 works).")
        pairs = zip_longest(self.opts, self.loss_scalers())
        self.gradients = [Gradients(opt, self.world, scaler) for opt, scaler in pairs]
        for gradients in self.gradients:
            gradients.clear()
            self.exits.callback(gradients.clear)
        self.state.n_batches = self.shard(train=True).n_steps
        if self.data.valid_dl is not None:
            self.shard(train=False)


def _default_device(model: nn.Module) -> torch.device:
    current = next((p.device for p in model.parameters()), torch.device("cpu"))
    return torch.device("cuda") if current.type == "cpu" and torch.cuda.is_available() else current


def _set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    for module, training in modes:
        module.training = training

"""`Learner`: the front door."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from fastcore.basics import listify
from torch import nn
from torch.optim import Optimizer

from . import dispatch
from .base.device import default_device
from .base.world import World
from .callbacks.finder import LRFinder
from .callbacks.progress import Progress
from .callbacks.recorder import Recorder
from .callbacks.schedules import OneCycle
from .checkpoint import files
from .checkpoint.callback import Checkpoint
from .checkpoint.identity.job import Described
from .data.bunch import DataBunch, Loader, Loaders, check_loader
from .dispatch import Callbacks
from .distributed.comm.world import DEFAULT_TIMEOUT
from .distributed.launch import group
from .distributed.parallel import ParallelTrainer
from .distributed.recorder import DistributedRecorder
from .distributed.trainer import DistributedTrainer, GpuIds, Sharding, Trainer, trainer_among
from .history.settings import plain_hparams
from .interpret.collect import interpret
from .interpret.results import Interpretation
from .loop.callback import Callback
from .loop.groups import Layers, LearningRate
from .loop.optimizers import Optimizers
from .loop.run import Run
from .loop.state import Kind, State, start_of_fit
from .loop.steps import ComputeLoss, Forward, OptFunc, Step, require_loss
from .scores.columns import listed_metrics
from .workers.learners import note_unpatched
from .workers.template import warm_up


@dataclass
class Bookkeeping:
    """What a learner remembers from call to call, for its random numbers and its checkpoints."""

    seed_given: bool
    passes_done: int = 0  # so that each `get_preds` draws new random numbers
    fits_done: int = 0
    checkpoint_run: str | None = None
    described: Described | None = None
    initial_weights: dict[str, str | None] | None = None  # their fingerprints, for `frozen=False`


class Learner:
    """Trains `model` on `data`, in one process or on many.

    - `opt_func`: a torch optimizer class or partial; `wd=None` leaves its own weight decay.
    - `wd_bn_bias=False` spares biases and norm layers the decay.
    - `loss_func(output, target)`, or `compute_loss(model, batch)`, which returns the loss or `(loss, output, target)`.
    - `metrics`: functions `(output, target)` that give a batch mean, `WholeSet`s or torchmetrics objects,
      in a list or in a dict by name. One that gives a dict has a column for each key.
    - `path`, `model_dir`: history goes under `path`, saved models and checkpoints under `path/model_dir`.
    - `callbacks`: instances, kept from fit to fit. `callback_fns`: called with the learner at each fit.
    - `step`: a `Step`, `ClosureStep` or `Alternating`; by default the one that suits the optimizer.
    - `seed`: fixes the item order and each rank's random numbers; by default drawn from torch's generator.
    - `device`: by default the model's GPU, else the current GPU, else the CPU. `silent`: no progress display.
    - `hparams`: a dict, argparse `Namespace` or dataclass of your own settings, for the history and the loggers.
    """

    recorder: Recorder  # of the latest fit

    def __init__(
        self,
        data: DataBunch,
        model: nn.Module,
        opt_func: OptFunc = torch.optim.AdamW,
        loss_func: Any = None,
        metrics: Any = None,
        *,
        wd: float | None = None,
        wd_bn_bias: bool = True,
        path: str | Path = ".",
        model_dir: str | Path = "models",
        callbacks: Callbacks = None,
        callback_fns: Sequence[Callable[..., Callback]] | Callable[..., Callback] | None = None,
        compute_loss: ComputeLoss | None = None,
        step: Step | None = None,
        seed: int | None = None,
        device: str | int | torch.device | None = None,
        silent: bool = False,
        hparams: object = None,
    ) -> None:
        if not isinstance(data, DataBunch):
            raise TypeError(f"data must be a DataBunch, not {type(data).__name__}: use DataBunch(train_dl, valid_dl).")
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an instance of torch.nn.Module, not {model!r}.")
        if isinstance(opt_func, Optimizer):
            raise TypeError("opt_func must be an optimizer class or partial. Assign a ready one to learn.opt.")
        self.data, self.model, self.opt_func, self.loss_func = data, model, opt_func, loss_func
        self.metrics: Any = metrics  # users assign one metric, a list or a dict later too
        if not isinstance(metrics, Mapping):
            self.metrics = listed_metrics(self)
        self.wd, self.path, self.model_dir = wd, Path(path).expanduser(), model_dir
        self.wd_bn_bias = wd_bn_bias
        self.callbacks: list[Callback] = list(listify(callbacks))
        self.callback_fns: list[Callable[..., Callback]] = list(listify(callback_fns))
        self.compute_loss, self.step, self.silent = compute_loss, step, silent
        self.hparams = plain_hparams(hparams)
        self.seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else int(seed)
        self._world = World(default_device(model) if device is None else torch.device(device))
        self._run: Run | None = None
        self._optimizers = Optimizers(self)
        self.amp_dtype: torch.dtype | None = None
        self.compile_options: dict[str, Any] | None = None
        self.epochs_seen = 0  # over all fits: it keeps each epoch's order new
        self.bookkeeping = Bookkeeping(seed_given=seed is not None)

    @property
    def at_work(self) -> bool:
        """Whether a fit, `validate` or `get_preds` is running."""
        return self._run is not None

    @property
    def current_run(self) -> Run:
        """The fit, `validate` or `get_preds` that is running."""
        if self._run is None:
            raise AttributeError("The learner has a run and a state only during a fit, validate or get_preds.")
        return self._run

    @property
    def state(self) -> State:
        """The values that hooks receive as arguments. It exists during a fit, `validate` or `get_preds`."""
        return self.current_run.state

    @property
    def world(self) -> World:
        """The ranks of the running fit, `validate` or `get_preds`; between those, this process alone."""
        return self._run.world if self._run else self._world

    @property
    def device(self) -> torch.device:
        """Where this rank computes."""
        return self.world.device

    @device.setter
    def device(self, device: str | int | torch.device) -> None:
        self._world.device = torch.device(device)

    @property
    def bare_model(self) -> nn.Module:
        """Your own model, even while `learn.model` is a DDP or `DataParallel` wrapper."""
        return self._run.strategy.model if self._run else self.model

    @property
    def layer_groups(self) -> list[list[nn.Parameter]]:
        """The parameters, as `split` has grouped them."""
        return self.optimizers.layer_groups

    @property
    def optimizers(self) -> Optimizers:
        """What manages `opts`: their rates, decay, accumulation and loss scaling."""
        return self._optimizers

    @property
    def opts(self) -> list[Optimizer]:
        """The optimizers: one, or one per turn of an `Alternating` step. They live on from fit to fit."""
        return [each.opt for each in self.optimizers]

    @property
    def opt(self) -> Optimizer:
        """The plain torch optimizer. Assign one to use it as it is, or `None` to start afresh."""
        return self.opts[0]

    @opt.setter
    def opt(self, opt: Optimizer | None) -> None:
        self.optimizers.assign(opt)

    def fit(
        self,
        epochs: int | None = None,
        lr: LearningRate = None,
        wd: float | None = None,
        callbacks: Callbacks = None,
        resume: bool | str = False,
        *,
        steps: int | None = None,
        validate_every: int | None = None,
    ) -> None:
        """Train for `epochs` or for `steps` updates, whichever ends first.

        It validates after each epoch, or else every `validate_every` updates, and at its end.
        `lr` is a rate, a `slice` or a list over layer groups; `None` keeps the optimizer's.
        `resume=True` goes on from this same job's latest `Checkpoint`, or starts fresh if there is none.
        The name of a run, such as "run-002", goes on from that one even if the job has changed.
        """
        state = start_of_fit(epochs, steps, validate_every)
        chosen = dispatch.fit_callbacks(self, callbacks, Progress())
        if resume and not any(isinstance(each, Checkpoint) for each in chosen):
            chosen.append(Checkpoint())
        wd = self.wd if wd is None else wd
        for callback in chosen:
            if isinstance(callback, Checkpoint):
                callback.prepare(resume, lr, wd)
        dispatch.fit(self, state, lr, wd, chosen)
        self.bookkeeping.fits_done += 1

    def fit_one_cycle(
        self,
        epochs: int | None = None,
        max_lr: LearningRate = 3e-3,
        moms: tuple[float, float] | None = (0.95, 0.85),
        div_factor: float = 25.0,
        pct_start: float = 0.3,
        final_div: float | None = None,
        wd: float | None = None,
        callbacks: Callbacks = None,
        resume: bool | str = False,
        *,
        steps: int | None = None,
        validate_every: int | None = None,
    ) -> None:
        """Fit with a rate that rises from `max_lr / div_factor` to `max_lr`, then falls to `max_lr / final_div`.

        It rises for `pct_start` of the updates, and momentum moves the other way between `moms`.
        """
        cycle = OneCycle(moms, div_factor, pct_start, final_div or div_factor * 1e4)
        self.fit(epochs, max_lr, wd, [cycle, *listify(callbacks)], resume, steps=steps, validate_every=validate_every)

    def lr_find(
        self, start_lr: float = 1e-7, end_lr: float = 10.0, num_it: int = 100, stop_div: bool = True
    ) -> float | None:
        """Try rising rates, undo the training, and return a suggested rate. `learn.recorder.plot()` shows the curve.

        It goes from `start_lr` to `end_lr` in `num_it` updates. `stop_div` ends it once the loss diverges.
        """
        finder = LRFinder(start_lr, end_lr, num_it, stop_div)
        chosen = [each for each in dispatch.fit_callbacks(self, finder, Progress(table=False)) if each._in_lr_find]
        dispatch.fit(self, State(Kind.FIT, 2**31), None, self.wd, chosen)
        return self.recorder.suggestion

    def validate(self, dl: Loaders | None = None, local: bool = False) -> list[float]:
        """`[loss, *metrics]` on `dl`, by default the validation loader. Several sets' scores follow one another.

        All ranks share the work and must call this; `local=True` does it all on the calling rank.
        """
        require_loss(self)
        return dispatch.validate(self, self.data.valid_dls if dl is None else dl, local)

    def get_preds(
        self,
        dl: Loader | None = None,
        activ: Callable[[Any], Any] | None = None,
        local: bool = False,
        *,
        forward: Forward | None = None,
    ) -> tuple[Any, Any]:
        """`(outputs, targets)` on the CPU, a row per item in dataset order, with `activ` applied to the outputs.

        `dl` and `local` are as for `validate`. Without targets in the batches, the second is None.
        `forward(model, batch)` gives the outputs, in place of a `compute_loss` that needs labels.
        """
        if dl is not None:
            check_loader(dl, "dl")
        loader = self.data.valid_dl if dl is None else dl
        outputs, targets = dispatch.predict(self, loader, forward, local)
        return activ(outputs) if activ else outputs, targets

    def interpret(
        self, dl: Loader | None = None, classes: Sequence[object] | None = None, local: bool = False
    ) -> Interpretation:
        """Score each item, and return an `Interpretation` with the confusion matrix and the highest losses.

        `dl` and `local` are as for `validate`. `classes` are the classes' names, by default those of the dataset.
        """
        require_loss(self)
        return interpret(self, dl, classes, local)

    def to_distributed(
        self,
        cuda_id: GpuIds = None,
        cache_dir: str | Path = "tmp",
        *,
        nprocs: int | None = None,
        shard: Sharding = False,
        sync_bn: bool = False,
        shared_memory: bool = True,
        timeout: float | timedelta = DEFAULT_TIMEOUT,
        **ddp_kwargs: Any,
    ) -> Self:
        """Train, validate and predict on several ranks from now on. Their history goes to `path/cache_dir`.

        Under a launcher this joins its ranks. Elsewhere a list of GPU ids as `cuda_id`, or `nprocs`, starts that many
        ranks for each call, and the results come back. The loaders' batch size is per rank.
        `shard` gives each rank a part of the weights, gradients and optimizer state; it may list the blocks' classes.
        `sync_bn` shares BatchNorm's statistics between ranks, `shared_memory=False` sends everything through
        the process group, and a rank waits `timeout` seconds for another. Other keywords go to DDP.
        """
        trainer = DistributedTrainer(
            self,
            cuda_id,
            nprocs=nprocs,
            shard=shard,
            sync_bn=sync_bn,
            shared_memory=shared_memory,
            timeout=timeout,
            **ddp_kwargs,
        )
        self.to_local().callbacks += [trainer, DistributedRecorder(self, cuda_id, cache_dir)]
        if trainer.ranks_to_start():
            warm_up()
        return self

    def to_parallel(self, device_ids: GpuIds = None) -> Self:
        """Split each batch over `device_ids`, by default all GPUs, with `DataParallel`."""
        trainer = ParallelTrainer(self, device_ids)
        self.to_local().callbacks.append(trainer)
        return self

    def to_local(self) -> Self:
        """Undo `to_distributed` or `to_parallel`."""
        self.callbacks[:] = [each for each in self.callbacks if not isinstance(each, Trainer | DistributedRecorder)]
        return self

    def to_fp16(self) -> Self:
        """Compute in float16 where it is safe, with loss scaling. The weights stay as they are."""
        self.amp_dtype = torch.float16
        return self

    def to_bf16(self) -> Self:
        """Compute in bfloat16 where it is safe. The weights stay as they are."""
        self.amp_dtype = torch.bfloat16
        return self

    def to_fp32(self) -> Self:
        """Undo `to_fp16` or `to_bf16`."""
        self.amp_dtype = None
        return self

    def compile(self, **options: Any) -> Self:
        """Run the model through `torch.compile(**options)` from now on. Its state-dict keys do not change."""
        self.compile_options = options
        return self

    def split(self, split_on: nn.Module | Layers | Callable[[nn.Module], nn.Module | Layers]) -> Self:
        """Form layer groups, from the modules at which new ones start, or from a list of modules per group.

        `split_on` may also be a function of the model that returns either.
        """
        if callable(split_on) and not isinstance(split_on, nn.Module):
            split_on = split_on(self.bare_model)
        self.optimizers.split([split_on] if isinstance(split_on, nn.Module) else list(split_on))
        return self

    def freeze_to(self, n: int) -> Self:
        """Freeze the layer groups before group `n`, and unfreeze the rest. `n` may count from the end."""
        groups = self.layer_groups
        frozen = len(groups[:n])
        for index, parameters in enumerate(groups):
            for p in parameters:
                p.requires_grad = index >= frozen and (p.is_floating_point() or p.is_complex())
        return self

    def freeze(self) -> Self:
        """Freeze all layer groups but the last."""
        if len(self.layer_groups) < 2:
            raise ValueError(
                "The model is one layer group, so there is nothing to freeze. Call learn.split(model.head) first."
            )
        return self.freeze_to(-1)

    def unfreeze(self) -> Self:
        """Make every layer trainable."""
        return self.freeze_to(0)

    def save(self, name: str | Path, with_opt: bool = True, *, frozen: bool = True) -> Path:
        """Write the weights and the optimizer's state to `path/model_dir/name.pth`. Only rank 0 writes.

        `frozen=False` leaves out frozen weights that no fit has changed; `load` then checks that it finds the same.
        """
        path = files.model_file(self, name)
        with self.optimizers.evaluating():
            write = partial(files.write_file, path, files.snapshot(self, with_opt, frozen))
            trainer = trainer_among(dispatch.attached(self))
            if isinstance(trainer, DistributedTrainer) and group.num_distrib() > 1:
                trainer.join()
                group.once(f"save {name}", self.state.iteration if self.at_work else None, write, trainer.timeout)
            else:
                write()
        return path

    def load(self, name: str | Path, with_opt: bool = True) -> Self:
        """Load what `save` or `Checkpoint` wrote, a bare state dict, or fastai v1's weights."""
        path = files.model_file(self, name)
        with self.optimizers.evaluating(changes_weights=True):
            files.restore(self, files.read_file(path, files.strategy_of(self)), path, with_opt)
        return self


note_unpatched(Learner)

"""`Learner`: the front door."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from fastcore.basics import listify

from .callbacks.finder import LRFinder
from .callbacks.progress import Progress
from .callbacks.recorder import Recorder
from .callbacks.schedules import OneCycle, Schedule
from .checkpoint import files as saving
from .checkpoint.callback import Checkpoint
from .data.bunch import Loader, check_loader
from .data.plan import generators, sampler_chain
from .distributed.comm.world import DEFAULT_TIMEOUT
from .distributed.launch import group
from .distributed.parallel import ParallelTrainer
from .distributed.recorder import DistributedRecorder
from .distributed.trainer import DistributedTrainer, GpuIds, Trainer
from .loop.callback import Callback, check_callback
from .loop.job import swapped
from .loop.optimizers import LearningRate
from .loop.run import Loop
from .workers.launch import run_on_workers
from .workers.template import warm_up

T = TypeVar("T")
Callbacks = Sequence[Callback] | Callback | None


class Learner(Loop):
    """Trains `model` on `data`, in one process or on many.

    - `opt_func`: a torch optimizer class or partial; `wd=None` leaves its own weight decay.
    - `loss_func(output, target)`, or `compute_loss(model, batch)`, which returns the loss or `(loss, output, target)`.
    - `metrics`: functions `(output, target)` that give a batch mean, `WholeSet`s or torchmetrics objects.
    - `path`, `model_dir`: history goes under `path`, saved models and checkpoints under `path/model_dir`.
    - `callbacks`: instances, kept from fit to fit. `callback_fns`: called with the learner at each fit.
    - `step`: a `Step`, `ClosureStep` or `Alternating`; by default the one that suits the optimizer.
    - `seed`: fixes the item order and each rank's random streams; by default drawn from torch's generator.
    - `device`: by default the model's GPU, else the current GPU, else the CPU. `silent`: no progress display.
    """

    recorder: Recorder

    def fit(
        self,
        epochs: int,
        lr: LearningRate = None,
        wd: float | None = None,
        callbacks: Callbacks = None,
        resume: bool = False,
    ) -> None:
        """Train for `epochs`. `lr` is a rate, a `slice` or a list over layer groups; `None` keeps the optimizer's.

        `resume=True` goes on from this fit's latest `Checkpoint`, or starts fresh if there is none.
        """
        if not hasattr(epochs, "__index__") or epochs < 0:
            raise ValueError(f"epochs must be a whole number, 0 or more; got {epochs!r}.")
        chosen = self._fit_callbacks(callbacks, Progress())
        if resume and not any(isinstance(each, Checkpoint) for each in chosen):
            chosen.append(Checkpoint())
        for checkpoint in (each for each in chosen if isinstance(each, Checkpoint)):
            checkpoint.resume = resume
        self._run(partial(self._fit, int(epochs), lr, wd), chosen)
        self.fits_done += 1

    def fit_one_cycle(
        self,
        epochs: int,
        max_lr: LearningRate = 3e-3,
        moms: tuple[float, float] | None = (0.95, 0.85),
        div_factor: float = 25.0,
        pct_start: float = 0.3,
        final_div: float | None = None,
        wd: float | None = None,
        callbacks: Callbacks = None,
        resume: bool = False,
    ) -> None:
        """Fit with a rate that rises from `max_lr / div_factor` to `max_lr`, then falls to `max_lr / final_div`.

        It rises for `pct_start` of the updates, and momentum moves the other way between `moms`.
        """
        cycle = OneCycle(moms, div_factor, pct_start, final_div or div_factor * 1e4)
        self.fit(epochs, max_lr, wd, [cycle, *listify(callbacks)], resume)

    def lr_find(
        self, start_lr: float = 1e-7, end_lr: float = 10.0, num_it: int = 100, stop_div: bool = True
    ) -> float | None:
        """Try rising rates, undo the training, and return a suggested rate. `learn.recorder.plot()` shows the curve."""
        finder = LRFinder(start_lr, end_lr, num_it, stop_div)
        chosen = [each for each in self._fit_callbacks(finder, Progress(table=False)) if each._in_lr_find]
        self._run(partial(self._fit, 2**31, None, None), chosen)
        return self.recorder.suggestion

    def validate(self, dl: Loader | None = None, local: bool = False) -> list[float]:
        """`[loss, *metrics]` on `dl`, by default the validation loader.

        All ranks share the work and must call this; `local=True` does it all on the calling rank.
        """
        self._require_loss()
        return self._pass(
            lambda dl: [float(score.value) for score in self.run_validation(self.open_shard(dl))], dl, local
        )

    def get_preds(
        self, dl: Loader | None = None, activ: Callable[[Any], Any] | None = None, local: bool = False
    ) -> tuple[Any, Any]:
        """`(outputs, targets)` on the CPU, a row per item in dataset order, with `activ` applied to the outputs.

        `dl` and `local` are as for `validate`. Without targets in the batches, the second is None.
        """
        outputs, targets = self._pass(lambda dl: self.run_prediction(self.open_shard(dl, keep_all=True)), dl, local)
        return activ(outputs) if activ else outputs, targets

    def to_distributed(
        self,
        cuda_id: GpuIds = None,
        cache_dir: str | Path = "tmp",
        *,
        nprocs: int | None = None,
        sync_bn: bool = False,
        shared_memory: bool = True,
        timeout: float | timedelta = DEFAULT_TIMEOUT,
        **ddp_kwargs: Any,
    ) -> Self:
        """Work on several ranks from now on, and write their history to `path/cache_dir`.

        Under a launcher this joins its world. Elsewhere a list of GPU ids, or `nprocs`, starts that many
        ranks for each fit, and all state comes back. The loaders' batch size is per rank.
        `sync_bn` shares BatchNorm's statistics between GPUs, `shared_memory=False` sends everything through
        the process group, and a rank waits `timeout` seconds for another. Other keywords go to DDP.
        """
        trainer = DistributedTrainer(
            self, cuda_id, nprocs=nprocs, sync_bn=sync_bn, shared_memory=shared_memory, timeout=timeout, **ddp_kwargs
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
        """Run the model through `torch.compile(**options)` during work. Its state-dict keys do not change."""
        self.compile_options = options
        return self

    def split(self, split_on: Any) -> Self:
        """Form layer groups, from the modules at which new ones start, or from a list of modules per group.

        `split_on` may also be a function of the model that returns either.
        """
        layers = (
            split_on(self.bare_model) if callable(split_on) and not isinstance(split_on, torch.nn.Module) else split_on
        )
        self.regroup([layers] if isinstance(layers, torch.nn.Module) else list(layers))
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

    def save(self, name: str | Path, with_opt: bool = True) -> Path:
        """Write the weights and the optimizer's state to `path/model_dir/name.pth`. Only rank 0 writes."""
        path = saving.model_file(self, name)
        write = partial(saving.write_file, path, saving.snapshot(self, with_opt))
        trainer = _trainer(self.events.callbacks if self.at_work else self.callbacks)
        if isinstance(trainer, DistributedTrainer) and group.num_distrib() > 1:
            trainer.join()
            group.once(f"save {name}", self.state.iteration if self.at_work else None, write, trainer.timeout)
        else:
            write()
        return path

    def load(self, name: str | Path, with_opt: bool = True) -> Self:
        """Load what `save` or `Checkpoint` wrote, a bare state dict, or fastai v1's weights."""
        path = saving.model_file(self, name)
        saving.restore(self, saving.read_file(path), path, with_opt)
        return self

    def _require_loss(self) -> None:
        if self.loss_func is None and self.first_loss is None:
            raise ValueError("There is no loss. Give Learner a loss_func, such as F.cross_entropy, or a compute_loss.")
        if isinstance(self.loss_func, type):
            raise TypeError(
                f"loss_func is the class {self.loss_func.__name__}; pass an instance, {self.loss_func.__name__}()."
            )

    def _fit_callbacks(self, extra: Callbacks, progress: Progress) -> list[Callback]:
        if self.at_work:
            raise RuntimeError("A fit cannot start inside another; callbacks may call validate and get_preds.")
        self._require_loss()
        if not any(p.requires_grad for p in self.model.parameters()):
            raise ValueError("The model has no trainable parameters. If it is frozen, call learn.unfreeze().")
        return [Recorder(self), progress, *self.callbacks, *(fn(self) for fn in self.callback_fns), *listify(extra)]

    def _fit(self, epochs: int, lr: LearningRate, wd: float | None, callbacks: list[Callback], local: bool) -> None:
        self.set_hyperparameters(lr, wd)
        schedules = [type(each).__name__ for each in callbacks if isinstance(each, OneCycle | Schedule)]
        settings = {"epochs": epochs, "lr": repr(lr), "wd": repr(self.wd if wd is None else wd), "schedule": schedules}
        with swapped(self, fit_settings=settings), self.working(callbacks, epochs):
            self.run_fit()

    def _pass(self, read: Callable[[Loader], T], dl: Loader | None, local: bool) -> T:
        loader = self.data.valid_dl if dl is None else dl
        if loader is None:
            raise ValueError("There is no validation loader. Pass a loader as dl, or give the DataBunch one.")
        check_loader(loader, "dl")
        self.passes_done += 1

        def work(callbacks: list[Callback], local: bool) -> T:
            with self.working(callbacks, local=local):
                return read(loader)

        callbacks = self.events.callbacks if self.at_work else self.callbacks
        # These keep the books of a fit, of which this pass is no part.
        return self._run(
            work, [each for each in callbacks if not isinstance(each, Recorder | Progress | Checkpoint)], local
        )

    def _run(self, work: Callable[[list[Callback], bool], T], callbacks: list[Callback], local: bool = False) -> T:
        """The one place that decides where work runs: in this process, or on ranks started for it."""
        for callback in callbacks:
            check_callback(callback)
            callback.learn = self
        callbacks = sorted(
            (each for each in callbacks if not (local and isinstance(each, Trainer))), key=lambda each: each._order
        )
        trainer = _trainer(callbacks)
        gpus = trainer.ranks_to_start() if isinstance(trainer, DistributedTrainer) and not self.at_work else []
        if not gpus:
            return work(callbacks, local)
        loaders = [self.data.train_dl, self.data.valid_dl]
        orders = [part for loader in loaders for part in (*generators(loader), *sampler_chain(loader))]
        fixed = [self.world, *loaders, self.data.test_dl, self.data.train_ds, self.data.valid_ds]
        patches = {name: value for name, value in vars(Learner).items() if value is not _UNPATCHED.get(name)}
        named = {"learn": self, **{type(each).__name__: each for each in callbacks}, "The call": work}
        return run_on_workers(
            partial(_with_patches, patches, partial(work, callbacks, local)),
            gpus,
            named,
            [self, *callbacks, *orders],
            [x for x in fixed if x is not None],
        )


_UNPATCHED = dict(vars(Learner))


def _with_patches(patches: dict[str, Any], work: Callable[[], T]) -> T:
    """Ranks import this module afresh, without the methods that `fastcore.patch` has added."""
    for name, value in patches.items():
        setattr(Learner, name, value)
    return work()


def _trainer(callbacks: Sequence[Callback]) -> Trainer | None:
    trainers = [each for each in callbacks if isinstance(each, Trainer)]
    if len(trainers) > 1:
        raise ValueError(
            "There are two trainers among the callbacks. Use to_distributed or to_parallel, which replace each other."
        )
    return trainers[0] if trainers else None

"""When checkpoints are written, and how a fit goes on from one."""

import json
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from ..base.output import say
from ..base.signals import handling
from ..callbacks.averaging import ema_among
from ..loop.callback import Callback
from ..loop.groups import LearningRate
from .choice import Choice, Chooser
from .content import capture, require_loadable_callbacks, states_for
from .files import blaming, read_everywhere, remove_partial_files, write_file
from .frozen import with_frozen, without_frozen
from .identity import format_1
from .identity.callbacks import changes_training
from .identity.job import Described, continued, describe, describe_settings
from .journal import Journal
from .parts import remove_unused_parts, write_parts
from .runs import SavedFit


class Checkpoint(Callback):
    """Save all that `fit(..., resume=True)` needs, after each epoch and each validation.

    It also saves every `every_steps` updates, and on SIGTERM.
    The newest `keep` of a fit stay in `learn.path/model_dir/checkpoints/run-N/fit-N/`.
    `frozen=False` leaves out frozen weights.
    """

    _order = 100  # last, so that it saves what the other callbacks have done
    _raises_flags = _in_lr_find = changes_training = False

    def __init__(self, every_steps: int | None = None, keep: int = 3, *, frozen: bool = True) -> None:
        if (every_steps is not None and every_steps < 1) or keep < 1:
            raise ValueError(f"every_steps and keep must be 1 or more; got {every_steps} and {keep}.")
        self.every_steps, self.keep, self.with_frozen = every_steps, keep, frozen
        self.resume: bool | str = False
        self.lr: LearningRate = None
        self.wd: float | None = None
        self.updates = 0
        self.terminated = False

    def prepare(self, resume: bool | str, lr: LearningRate, wd: float | None) -> None:
        """Take the arguments of the coming fit."""
        self.resume, self.lr, self.wd = resume, lr, wd

    @contextmanager
    def around(self, fitting: bool) -> Iterator[None]:
        if not fitting:
            yield
            return
        world = self.learn.world
        world.require_same({"Checkpoint(every_steps)": self.every_steps}, "Give every rank the same Checkpoint.")
        self.updates, self.terminated = 0, False
        with ExitStack() as exits:
            source = self._begin(exits)
            exits.enter_context(handling(signal.SIGTERM, lambda: setattr(self, "terminated", True)))
            exits.enter_context(blaming(source))
            yield

    def on_train_begin(self, **_: object) -> None:
        require_loadable_callbacks(self.learn.current_run)

    def on_batch_end(self, train: bool, exception: BaseException | None, **_: object) -> None:
        # Half-accumulated gradients differ from rank to rank, and a hook that failed has left its work half done.
        if self.learn.optimizers.accumulating or exception is not None:
            return
        self.updates += train
        due = train and self.every_steps and self.updates % self.every_steps == 0
        terminated = self.learn.world.union(self.terminated, "Checkpoint, which every rank needs")
        saving = due or terminated
        if self.learn.state.out_of_steps and not self._job_is_paced:
            saving = train  # a longer fit goes on from the last update, not from the validation that closes this one
        if saving:
            ema = ema_among(self.learn.current_run.events.callbacks)
            with ema.applied(False), self.learn.optimizers.evaluating():  # a signal may come during validation
                self._save()
        if terminated:
            self.learn.world.barrier("rank 0 to write the checkpoint")
            raise SystemExit(128 + signal.SIGTERM)

    def on_report(self, exception: BaseException | None, **_: object) -> None:
        if exception is None and self.learn.current_run.position.stage == "pause":
            self._save()

    def on_epoch_end(self, exception: BaseException | None, **_: object) -> None:
        if exception is None and not self.learn.state.out_of_steps:
            self._save()

    def on_train_end(self, exception: BaseException | None, **_: object) -> None:
        if exception is not None:
            return
        if not self.learn.current_run.position.already_finished:
            self._save()
        elif self.learn.world.rank == 0 and not (home := SavedFit(self.folder)).finished:  # killed just before this
            home.write_label(self._job, finished=True)
        if self.learn.world.any(self.terminated):
            raise SystemExit(128 + signal.SIGTERM)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]

    def _begin(self, exits: ExitStack) -> Path | None:
        """Take a folder until `exits` unwinds, hand the run its checkpoint if there is one, and return that file."""
        learn, run, world = self.learn, self.learn.current_run, self.learn.world
        found: Any = None
        content = None
        if world.rank == 0:
            try:
                choice = self._choose(exits)
                source, content = choice.source.read(choice.extends, run.strategy) if choice.source else (None, None)
                found = choice.home.folder, source, choice.extends, self._job.paced, learn.bookkeeping.described
            except ValueError as refusal:
                found = refusal
        found = world.broadcast(found, what="rank 0 to read the checkpoint")
        if isinstance(found, ValueError):  # on every rank, so that a script can catch it
            raise found
        self.folder, source, extends, self._job_is_paced, learn.bookkeeping.described = found
        learn.bookkeeping.checkpoint_run, self._journal = self.folder.parent.name, Journal(self.folder)
        run.checkpoint_folders = [self.folder, source.parent] if source else [self.folder]
        if source is None:
            return None
        with blaming(source):
            content = with_frozen(run.strategy, read_everywhere(run.strategy, source, content))
        fit = content["fit"]
        self._journal.give_back(run, fit, source.parent)
        if extends and fit["parts"]["position"]["after"] == "fit":
            fit["parts"]["position"]["after"] = "epoch"
        if source.parent != self.folder:  # a run of its own, with its own history and best model
            fit["parts"]["record"].update(run_id=run.record.run_id, started=run.record.started)
        run.resume(states_for(run, content))
        if world.rank == 0:
            self._announce(source, len(fit["ranks"]))
        return source

    def _choose(self, exits: ExitStack) -> Choice:
        """On rank 0: describe the job, and find its place among the saved runs."""
        learn, run, number = self.learn, self.learn.current_run, self.learn.bookkeeping.fits_done + 1
        models = (learn.path / Path(learn.model_dir).expanduser()).absolute()
        remove_partial_files(models)
        job = describe(run, self.lr, self.wd)
        old_differences = partial(format_1.other_settings, run=run, lr=self.lr, wd=self.wd)
        chooser = Chooser(models / "checkpoints", number, job, learn.bookkeeping.checkpoint_run, old_differences)
        choice = chooser.choose(self.resume, exits)
        learn.bookkeeping.described = described = Described(number, json.dumps(job.settings))
        self._job = job
        exits.callback(self._describe_end, described)
        if choice.source and choice.source.label and choice.source.label.job:
            self._job = continued(job, choice.source.label.job)
        if choice.source and not (choice.source is choice.home and choice.home.finished):
            choice.home.write_label(self._job, finished=False)
        if choice.note:
            say(choice.note)
        return choice

    def _describe_end(self, described: Described) -> None:
        del self._job  # it is large, and would travel back from a worker
        with suppress(Exception):  # after a device error, no tensor can be read
            described.ended = json.dumps(describe_settings(self.learn.current_run, self.lr, self.wd)[0])

    def _announce(self, source: Path, ranks_then: int) -> None:
        run = self.learn.current_run
        if ranks_then != run.world.size:
            say(
                f"Resuming on {run.world.size} rank(s) from a checkpoint of {ranks_then}: "
                "the global batch and random numbers may differ."
            )
        if self.learn.silent:
            return
        if run.position.already_finished:
            say(f"Resuming from {source}: this fit had finished.")
        else:
            say(f"Resuming from {source}: epoch {run.state.epoch}, after {run.state.iteration} batches.")

    def _save(self) -> None:
        run = self.learn.current_run
        run.events.agree_on_flags("a checkpoint")  # rank 0 saves them, before the event has ended
        run.flush()
        content = capture(run)
        fit = content["fit"]
        self._journal.take_over(run, fit)
        if not self.with_frozen and (run.world.rank == 0 or run.strategy.is_sharded):
            content = without_frozen(run.strategy, content)
        if run.strategy.is_sharded:
            content = write_parts(run.strategy, self.folder, content)
            fit = content["fit"]
        if run.world.rank != 0:
            return
        home, finished = SavedFit(self.folder), run.position.stage == "fit"
        path = self.folder / f"step-{fit['parts']['position']['iteration']:09}.pth"
        fit["job"] = json.dumps(asdict(self._job))
        # A longer fit cannot go on from what `on_train_end` hooks have left, nor from an epoch that `steps`
        # has cut short. So the file before stays too.
        closing = (each for each, _ in run.events.hooks["on_train_end"])
        fit["closed"] = finished and (run.state.out_of_steps or any(map(changes_training, closing)))
        kept = self.keep - 1
        if fit["closed"] and not self._job_is_paced:
            kept = max(kept, 1)
            if path.exists() and not (before := path.with_stem(f"{path.stem}-epoch")).exists():
                os.replace(path, before)
        write_file(path, content)
        if finished:
            home.write_label(self._job, finished=True)
        for stale in [each for each in home.files() if each < path][kept:]:
            stale.unlink()
        remove_unused_parts(self.folder)

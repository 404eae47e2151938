"""When checkpoints are written, where they go, and which one a fit resumes from."""

import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..base.output import say
from ..base.signals import handling
from ..loop.callback import Callback
from ..loop.groups import LearningRate
from ..loop.strategy import Mismatch
from . import settings
from .content import capture, require_loadable_callbacks, states_for
from .files import DamagedFile, prepare_folder, read_everywhere, read_file, write_file


class Checkpoint(Callback):
    """Save all that `fit(..., resume=True)` needs: after each epoch, every `every_steps` updates, and on SIGTERM.

    The newest `keep` of a fit stay in `learn.path/model_dir/checkpoints/run-N/fit-N/`.
    """

    _order = 100  # last, so that it saves what the other callbacks have done
    _raises_flags = _in_lr_find = False

    def __init__(self, every_steps: int | None = None, keep: int = 3) -> None:
        if (every_steps is not None and every_steps < 1) or keep < 1:
            raise ValueError(f"every_steps and keep must be 1 or more; got {every_steps} and {keep}.")
        self.every_steps, self.keep = every_steps, keep
        self.resume = False
        self.lr: LearningRate = None
        self.wd: float | None = None
        self.updates = 0
        self.terminated = False

    def prepare(self, resume: bool, lr: LearningRate, wd: float | None) -> None:
        """Take the arguments of the coming fit."""
        self.resume, self.lr, self.wd = resume, lr, wd

    @contextmanager
    def around(self, fitting: bool) -> Iterator[None]:
        if not fitting:
            yield
            return
        world = self.learn.world
        world.require_same({"Checkpoint(every_steps)": self.every_steps}, "Give every rank the same Checkpoint.")
        self.settings = settings.describe(self.learn.current_run, self.lr, self.wd)
        self.updates, self.terminated = 0, False
        source = self._resume_if_asked()
        try:
            with handling(signal.SIGTERM, lambda: setattr(self, "terminated", True)):
                yield
        except Mismatch as error:
            raise ValueError(f"{source} {error}.") from None

    def on_train_begin(self, **_: object) -> None:
        require_loadable_callbacks(self.learn.current_run)

    def on_batch_end(self, train: bool, exception: BaseException | None, **_: object) -> None:
        # Half-accumulated gradients differ from rank to rank, and a hook that failed has left its work half done.
        if self.learn.optimizers.accumulating or exception is not None:
            return
        self.updates += train
        due = train and self.every_steps and self.updates % self.every_steps == 0
        terminated = self.learn.world.union(self.terminated, "Checkpoint, which every rank needs")
        if due or terminated:
            with self.learn.optimizers.evaluating():
                self._save()
        if terminated:
            self.learn.world.barrier("rank 0 to write the checkpoint")
            raise SystemExit(128 + signal.SIGTERM)

    def on_epoch_end(self, exception: BaseException | None, **_: object) -> None:
        if exception is None:
            self._save()

    def on_train_end(self, exception: BaseException | None, **_: object) -> None:
        if exception is not None:
            return
        if not self.learn.current_run.position.already_finished:
            self._save()
        if self.learn.world.any(self.terminated):
            raise SystemExit(128 + signal.SIGTERM)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]

    def _resume_if_asked(self) -> Path | None:
        """Choose this fit's folder, hand the run its checkpoint if there is one, and return that file."""
        learn, run, world = self.learn, self.learn.current_run, self.learn.world
        place: list[Any] = []
        content = None
        if world.rank == 0:
            *place, content = self._find()
        learn.checkpoint_run, self.folder, source = world.broadcast(place, what="rank 0 to read the checkpoint")
        if source is None:
            return None
        content = read_everywhere(world, source, content)
        settings.require_same(content["fit"]["settings"], self.settings, source)
        run.resume(states_for(run, content))
        if world.rank == 0:
            self._announce(source, len(content["fit"]["ranks"]))
        return source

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
        content = capture(self.learn.current_run, self.settings)
        if self.learn.world.rank != 0:
            return
        path = self.folder / f"step-{content['fit']['parts']['position']['iteration']:09}.pth"
        write_file(path, content)
        older = [each for each in self._files(self.folder) if each < path]
        for stale in older[self.keep - 1 :]:
            stale.unlink()

    def _find(self) -> tuple[str, Path, Path | None, dict[str, Any] | None]:
        """This fit's run and folder, and the checkpoint to resume from, if any."""
        learn = self.learn
        root = (learn.path / Path(learn.model_dir).expanduser() / "checkpoints").absolute()
        fit = f"fit-{learn.fits_done + 1}"
        newest = max((int(p.name[4:]) for p in root.glob("run-*") if p.name[4:].isdigit()), default=0)
        run = learn.checkpoint_run or (f"run-{newest:03}" if self.resume and newest else None)
        if run is None or (not self.resume and self._files(root / run / fit)):
            run = f"run-{newest + 1:03}"
        prepare_folder(root / run / fit)
        files = self._files(root / run / fit) if self.resume else []
        for path in files:
            try:
                return run, root / run / fit, path, read_file(path)
            except DamagedFile:
                if path == files[-1]:
                    raise
                warnings.warn(f"{path} is damaged; resuming from the checkpoint before it.", stacklevel=2)
        return run, root / run / fit, None, None

    @staticmethod
    def _files(folder: Path) -> list[Path]:
        return sorted(folder.glob("step-*.pth"), reverse=True)

"""When checkpoints are written, where they go, and which one a fit resumes from."""

import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..base.signals import handling
from ..loop.callback import Callback
from . import fit_state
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
        self.resume = False  # set by `fit`
        self.loaded: dict[str, Any] | None = None

    @contextmanager
    def around(self, fitting: bool) -> Iterator[None]:
        if not fitting:
            yield
            return
        learn, world = self.learn, self.learn.world
        world.require_same({"Checkpoint(every_steps)": self.every_steps}, "Give every rank the same Checkpoint.")
        self.settings, self.updates, self.terminated = fit_state.settings(learn), 0, False
        *place, self.loaded = self._find() if world.rank == 0 else [None]
        learn.checkpoint_run, self.folder, self.source = world.broadcast(place, what="rank 0 to read the checkpoint")
        if self.source:
            self.loaded = read_everywhere(world, self.source, self.loaded)
        if self.loaded:
            fit_state.check_settings(self.loaded, self.settings, self.source)
            fit_state.restore_position(learn, self.loaded, self.source)
            self.updates = self.loaded["fit"]["updates"]
        try:
            with handling(signal.SIGTERM, lambda: setattr(self, "terminated", True)):
                yield
        finally:
            self.loaded = None

    def on_train_begin(self, **_: object) -> None:
        fit_state.callback_states(self.learn)  # refuses now what could not be loaded later
        if self.loaded:
            fit_state.restore_all(self.learn, self.loaded, self.source)

    def on_epoch_begin(self, **_: object) -> None:
        # The other callbacks have just begun this epoch a second time, which must leave no trace.
        if self.loaded and self.learn.resume_at:
            fit_state.restore_all(self.learn, self.loaded, self.source)
        self.loaded = None

    def on_batch_end(self, train: bool, **_: object) -> None:
        if any(gradients.window for gradients in self.learn.gradients):
            return  # half-accumulated gradients differ from rank to rank
        self.updates += train
        due = train and self.every_steps and self.updates % self.every_steps == 0
        terminated = self.learn.world.union(self.terminated, "Checkpoint, which every rank needs")
        if due or terminated:
            self._save("train" if train else "valid")
        if terminated:
            self.learn.world.barrier("rank 0 to write the checkpoint")
            raise SystemExit(128 + signal.SIGTERM)

    def on_epoch_end(self, **_: object) -> None:
        self._save("epoch")

    def on_train_end(self, exception: BaseException | None, **_: object) -> None:
        if exception is None and not self.learn.already_finished:
            self._save("fit")
        if exception is None and self.learn.world.any(self.terminated):
            raise SystemExit(128 + signal.SIGTERM)

    def _save(self, after: fit_state.Stage) -> None:
        content = fit_state.capture(self.learn, after, self.settings, self.updates)
        if self.learn.world.rank != 0:
            return
        path = self.folder / f"step-{content['fit']['iteration']:09}.pth"
        write_file(path, content)
        older = [each for each in self._files(self.folder) if each < path]
        for stale in *older[self.keep - 1 :], *self.folder.glob(".*.partial"):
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

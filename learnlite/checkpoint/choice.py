"""Which saved fit a job goes on from, and where it saves."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ..history.locks import Busy, locked
from .files import prepare_folder, remove_partial_files
from .identity.job import Job
from .runs import JOB_FILE, SavedFit, numbered

RESTORED = ("lr", "wd", "optimizer", "frozen layers", "metrics")
"""A checkpoint brings these back, so not even a named run can go on with others."""
PATIENCE = 3.0
"""The seconds that the ranks of a killed try may take to let go of its folder."""


@dataclass
class Choice:
    """A fit saves in `home`, and goes on from `source` if there is one."""

    home: SavedFit
    source: SavedFit | None = None
    extends: bool = False  # it has more epochs or steps than the source
    note: str = ""


class Chooser:
    """Looks at fit `number` of every run under `root`. `own_run` is the one in which the learner has worked so far.

    `old_differences` compares the settings of a format-1 checkpoint.
    """

    def __init__(
        self, root: Path, number: int, job: Job, own_run: str | None, old_differences: Callable[[dict], dict[str, str]]
    ) -> None:
        self.root, self.name, self.job, self.own_run = root, f"fit-{number}", job, own_run
        self.old_differences = old_differences

    def choose(self, resume: bool | str, exits: ExitStack) -> Choice:
        """The choice, with its home held until `exits` unwinds."""
        prepare_folder(self.root)
        try:
            with locked(self.root, patience=120):  # jobs that start together choose one after another
                for folder in self.root.glob("run-*/fit-*"):
                    remove_partial_files(folder)
                if isinstance(resume, str):
                    choice = self._named(resume)
                else:
                    choice = self._search() if resume else Choice(self._fresh_home())
                if not (choice.source is choice.home and choice.home.finished):
                    prepare_folder(choice.home.folder)
                    exits.enter_context(locked(choice.home.folder, patience=PATIENCE))
                if choice.source is not choice.home:
                    choice.home.write_label(self.job, finished=False)
        except Busy:
            raise ValueError(
                f"Another process is running this same job in {self.root}. "
                "Wait for it or end it, or give this one its own path or model_dir."
            ) from None
        return choice

    def _search(self) -> Choice:
        fits = self._saved_fits()
        same = [fit for fit in fits if not self._other_settings(fit)]
        shorter = sorted((fit for fit in fits if self._extends(fit)), key=_lengths, reverse=True)
        for fit in same + shorter:  # the interrupted learner has moved on from its start
            if fit.run == self.own_run and not fit.finished and not fit.live:
                return self._going_on(fit)
        for fit in same + shorter:
            if not self._other_start(fit) and (fit in same or fit.finished or not fit.live):
                return self._going_on(fit)
        for fit in same + shorter:
            if (fit in same or not fit.finished) and fit.abandoned and not self._has_another_seed(fit):
                note = f"Going on with the unfinished {fit.folder.parent}, though {_listed(self._other_start(fit))}."
                return self._going_on(fit, note if fit.label and fit.label.job else "")
        if not fits:
            return Choice(self._fresh_home())
        if not same:
            newest = numbered(self.root, "run-")[0].name
            for fit in fits:
                if fit.run in (self.own_run, newest) and fit.abandoned and fit not in shorter:
                    raise self._refusal(fit)
        nearest = min(fits, key=lambda fit: len(self._other_settings(fit)))
        changes = self._other_settings(nearest) if nearest not in shorter else {}
        home = self._fresh_home()
        reason = _listed(changes or self._other_start(nearest) or {"": "it is in use"})
        return Choice(home, note=f"Starting {home.folder.parent}. Compared with {nearest.run}, {reason}.")

    def _named(self, run: str) -> Choice:
        if not (self.root / run).is_dir():
            known = ", ".join(path.name for path in numbered(self.root, "run-")) or "none"
            raise ValueError(f"resume is True, False or the name of a run, not {run!r}. In {self.root} are: {known}.")
        fit = SavedFit(self.root / run / self.name)
        if not fit.files():
            return Choice(fit)
        if fixed := {name: text for name, text in self._other_settings(fit).items() if name in RESTORED}:
            raise ValueError(
                f"{fit.folder} was made with other settings: {_listed(fixed)}. Use the same ones, "
                "or load a checkpoint's weights with learn.load and start a new fit."
            )
        return self._going_on(fit)

    def _going_on(self, fit: SavedFit, note: str = "") -> Choice:
        """A finished fit stays as it is, for the job that made it."""
        extends = bool(fit.label and fit.label.job and self.job.is_longer_than(fit.label.job))
        return Choice(self._fresh_home() if extends and fit.finished else fit, fit, extends, note)

    def _refusal(self, fit: SavedFit) -> ValueError:
        changes = self._other_settings(fit)
        override = f" To go on with it all the same, pass resume={fit.run!r}."
        return ValueError(
            f"The unfinished run {fit.folder.parent} was made with other settings: {_listed(changes)}. Use the same "
            "ones, and seed a random split. For a new run, use another model_dir, or a Checkpoint without resume."
            + ("" if changes.keys() & RESTORED else override)
        )

    def _saved_fits(self) -> list[SavedFit]:
        """Those that have checkpoints: the learner's own, then the newest first."""
        runs = sorted(numbered(self.root, "run-"), key=lambda run: run.name != self.own_run)
        fits = [fit for run in runs if (fit := SavedFit(run / self.name)).files()]
        # Format 1 resumed only its newest run, and to open the checkpoints of all would take long.
        older = [fit for fit in fits if not (fit.folder / JOB_FILE).exists()][1:]
        fits = [fit for fit in fits if fit not in older]
        for fit in fits:
            if fit.label is None and fit.run in (self.own_run, runs[0].name):
                fit.read(to_extend=False)  # which says that all are damaged
        return [fit for fit in fits if fit.label]

    def _fresh_home(self) -> SavedFit:
        """In the learner's own run if there is room, else in one that this job left empty, else in a new run."""
        runs = numbered(self.root, "run-")
        for run in sorted(runs, key=lambda run: run.name != self.own_run):
            fit = SavedFit(run / self.name)
            if fit.files() or (fit.folder.exists() and fit.live):
                continue
            if run.name == self.own_run or (self.own_run is None and fit.label and not self._other_settings(fit)):
                return fit
        number = int(runs[0].name.removeprefix("run-")) + 1 if runs else 1
        return SavedFit(self.root / f"run-{number:03}" / self.name)

    def _other_settings(self, fit: SavedFit) -> dict[str, str]:
        if fit.label is None:
            return {}
        if fit.label.job is None:
            return self.old_differences(fit.label.old_settings or {})
        return self.job.other_settings(fit.label.job)

    def _other_start(self, fit: SavedFit) -> dict[str, str]:
        if fit.label and fit.label.job:
            return self.job.other_start(fit.label.job)
        return {"format": "which an older learnlite saved, the weights and data may be others"}

    def _has_another_seed(self, fit: SavedFit) -> bool:
        return bool(fit.label and fit.label.job and self.job.has_another_seed(fit.label.job))

    def _extends(self, fit: SavedFit) -> bool:
        return bool(fit.label and fit.label.job and self.job.extends(fit.label.job))


def _lengths(fit: SavedFit) -> tuple[float, ...]:
    return fit.label.job.lengths if fit.label and fit.label.job else ()


def _listed(changes: dict[str, str]) -> str:
    return "; ".join(changes.values())

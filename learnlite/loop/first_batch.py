"""Mistakes in metrics and monitored scores that a fit's first batch can show, long before its first validation."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING

from ..scores.columns import listed_metrics
from ..scores.merging.evaluation import Evaluation
from ..scores.scoring import try_metrics
from .events import suggest

if TYPE_CHECKING:
    from .run import Run


def check_first_batch(run: "Run", loss: Evaluation) -> None:
    """Call this after the first forward pass."""
    state, columns = run.state, run.columns
    if run.learn.data.valid_dl is None:
        return
    in_doubt = not run.monitored <= {"train_loss", *columns.of_fit()}
    try_metrics(columns, state.last_output, state.last_target, loss, run.world, all_kinds=in_doubt)
    keys_may_come = any(id(metric) not in columns.keys for metric in listed_metrics(run.learn))
    hooks_may_log = any(callback._raises_flags for callback, _ in run.events.hooks["on_validate_end"])
    if in_doubt and not keys_may_come and not hooks_may_log:
        prefixes = ["valid", *list(run.learn.data.valid_dls)[1:]]
        logged = [f"{prefix}_{name}" for prefix in prefixes for name in (*run.logbook.turns, *loss.entries)]
        known = ["train_loss", *columns.of_fit(), *logged]
        for name in sorted(run.monitored):
            if not _may_be_logged_later(name, prefixes, known):
                require_score(name, known)


def _may_be_logged_later(name: str, prefixes: Sequence[str], known: Collection[str]) -> bool:
    """A loss may log a value in eval mode only, or for some batches. A name close to a known one is a slip."""
    for prefix in prefixes:
        if name.startswith(start := f"{prefix}_"):
            others = [each.removeprefix(start) for each in known]
            return not get_close_matches(name.removeprefix(start), others, cutoff=0.85)
    return False


def require_score(name: str, known: Collection[str]) -> None:
    """Refuse to monitor what a fit does not have."""
    if name not in known:
        raise ValueError(f"There is no score {name!r} to monitor. {suggest(name, known)}")

"""Lay the states of a fit's parts out as a file that `load` can read too, and back."""

from typing import Any

from ..loop.callback import Callback
from ..loop.parts import States, parts_of
from ..loop.run import Run
from .files import FORMAT_VERSION
from .plain import to_plain

TOP_LEVEL = ("weights", "optimizers")
"""These parts stand where `save` puts them."""


def capture(run: Run) -> dict[str, Any]:
    """The content of a checkpoint. All ranks call this together."""
    parts = parts_of(run)
    shared = {part.name: part.owner.state_dict() for part in parts if not part.per_rank}
    own = {part.name: part.owner.state_dict() for part in parts if part.per_rank} | dict(run.paused)
    content: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for name in TOP_LEVEL:
        content.update(shared.pop(name))
    ranks = run.world.gather(own, "Checkpoint, which every rank needs")
    return {**content, "fit": {"parts": shared, "ranks": ranks}}


def states_for(run: Run, content: dict[str, Any]) -> States:
    """What this rank restores. If the number of ranks has changed, no rank's own state carries over."""
    fit = content["fit"]
    own = fit["ranks"][run.world.rank] if len(fit["ranks"]) == run.world.size else {}
    return {**dict.fromkeys(TOP_LEVEL, content), **fit["parts"], **own}


def require_loadable_callbacks(run: Run) -> None:
    """Refuse now the state of a callback that could not be loaded without running code."""
    for part in parts_of(run):
        if isinstance(part.owner, Callback):
            to_plain(part.owner.state_dict(), f"{type(part.owner).__name__}.state_dict()")

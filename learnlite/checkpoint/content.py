"""Lay the states of a fit's parts out as a file that `load` can read too, and back."""

import io
import pickle
from typing import Any

import numpy as np
import torch

from ..data.batches import map_leaves
from ..loop.callback import Callback
from ..loop.parts import Part, States, parts_of
from ..loop.run import Run
from .files import FORMAT_VERSION

TOP_LEVEL = ("weights", "optimizers")
"""These parts stand where `save` puts them."""


def capture(run: Run, settings: dict[str, Any]) -> dict[str, Any]:
    """The content of a checkpoint. All ranks call this together."""
    parts = parts_of(run)
    shared = {part.name: _state(part) for part in parts if not part.per_rank}
    own = {part.name: _state(part) for part in parts if part.per_rank}
    content: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for name in TOP_LEVEL:
        content.update(shared.pop(name))
    ranks = run.world.gather(own, "Checkpoint, which every rank needs")
    return {**content, "fit": {"settings": settings, "parts": shared, "ranks": ranks}}


def states_for(run: Run, content: dict[str, Any]) -> States:
    """What this rank restores. If the number of ranks has changed, no rank's own state carries over."""
    fit = content["fit"]
    own = fit["ranks"][run.world.rank] if len(fit["ranks"]) == run.world.size else {}
    return {**dict.fromkeys(TOP_LEVEL, content), **fit["parts"], **own}


def require_loadable_callbacks(run: Run) -> None:
    """Refuse now the state of a callback that could not be loaded without running code."""
    for part in parts_of(run):
        if isinstance(part.owner, Callback):
            state, file = _state(part), io.BytesIO()
            try:
                torch.save(state, file)
                torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            except (pickle.PickleError, TypeError, AttributeError) as error:
                raise TypeError(
                    f"{type(part.owner).__name__}.state_dict() must hold only "
                    "tensors, numbers, strings, lists and dicts."
                ) from error


def _state(part: Part) -> dict[str, Any]:
    state = part.owner.state_dict()
    if isinstance(part.owner, Callback):
        return map_leaves(lambda x: x.item() if isinstance(x, np.generic) else x, state)
    return state

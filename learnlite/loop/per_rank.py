"""Refuse what would silently act on one rank's batch where one process has the whole, outside the loss itself."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from ..base.snapshot import Snapshot
from ..data.batches import leaves, spread
from ..data.rows import Rows, find_rows
from ..scores.losses import Mean, Sum
from ..scores.merging.evaluation import Evaluation
from ..scores.merging.merger import Merger
from ..scores.merging.rehearsal import Rehearsal
from ..scores.merging.trials import Batch
from .carried import reset_carried_state

if TYPE_CHECKING:
    from .run import Run

ACCEPT = "To accept an average of the ranks' own results, have the loss return Mean(value)."
SAMPLES = 4096
"""How many values of each output are compared."""


def require_separate_items(run: "Run", loss_func: Callable[..., Any]) -> None:
    """The model beside a `loss_func` must treat each item by itself. All ranks call this together."""
    rows, compares = _input_rows(run), False
    if rows and _may_rehearse(run.learn.bare_model):
        # A model that fails here may need a callback's help; any other error will come again.
        with Rehearsal(run.world, [vars(run.learn)]) as rehearsal, suppress(Exception):
            compares = _compares_items(run, rehearsal, rows) and not _says_how_it_merges(run, rehearsal, loss_func)
    if run.world.any(compares):
        raise ValueError(
            "The model would give another result than in one process: its output for an item depends on the other "
            f"items of the batch. To use the whole batch, pass what it compares through gather_batch(x). {ACCEPT}"
        )


def require_linear_change(run: "Run", loss: Evaluation, merger: Merger) -> None:
    """Callbacks have changed this rank's own loss. Only scaling and adding carry over to the whole batch's."""
    if run.world.size == 1 or run.state.iteration.bit_count() > 1:  # checked ever more rarely
        return
    own, changed = loss.value, run.state.last_loss
    of_whole_batch = loss.whole is not None or merger.settlement.uses_world
    accepted = loss.declared is not None and not merger.is_torchs
    if of_whole_batch or accepted or not (own.requires_grad and changed.requires_grad):
        return
    (slope,) = torch.autograd.grad(changed, own, create_graph=True, allow_unused=True)
    if slope is None or not slope.requires_grad:
        return
    if torch.autograd.grad(slope, own, retain_graph=True, allow_unused=True)[0] is not None:
        raise ValueError(
            "A callback changes last_loss other than by scaling and adding, which would give another result than in "
            f"one process. Make that change in the loss_func or compute_loss. {ACCEPT}"
        )


def _may_rehearse(model: nn.Module) -> bool:
    """Neither a lazy layer's first call nor what is taken from an iterator can be undone."""
    return not (any(map(nn.parameter.is_lazy, model.parameters())) or Snapshot([model]).has_iterator)


def _input_rows(run: "Run") -> Rows | None:
    """None unless the first axis of every input plainly runs over the loader's items, and not over time, say."""
    items, shard = run.state.n_items, run.losses.shard
    if items < 2 or getattr(shard, "batch_sampler", None) is None or not run.strategy.runs_whole_batches:
        return None
    inputs = tuple(spread(run.state.last_input))
    shapes = [getattr(each, "shape", ()) for each in leaves(inputs)]
    if all(shape[:1] == (items,) and shape[1:2] != (items,) for shape in shapes):
        with suppress(TypeError, ValueError):  # a container of the user's that cannot be rebuilt
            return find_rows(inputs, items)
    return None


def _compares_items(run: "Run", rehearsal: Rehearsal, rows: Rows) -> bool:
    """Replace the second half of the batch. Half of each output should stay, whichever axis has its rows."""
    model, every = run.learn.model, list(range(rows.count))

    def look(index: list[int]) -> tuple[list[tuple[torch.Size, Tensor]], list[Tensor]]:
        reset_carried_state(model)
        outputs = [each for each in leaves(model(*rows.take(index))) if isinstance(each, Tensor)]
        samples = [(each.shape, _sample(each)) for each in outputs if each.numel() and each.numel() % rows.count == 0]
        return samples, [_sample(each) for each in model.buffers() if each.numel()]

    def share_alike(a: Tensor, b: Tensor) -> float:
        rounding = rehearsal.tolerance * float(a.nan_to_num(0, 0, 0).abs().mean())
        return float(torch.isclose(a, b, rehearsal.tolerance, rounding, equal_nan=True).float().mean())

    outputs, buffers = rehearsal.run(partial(look, every), whole=True)
    if rehearsal.asked_by:  # it uses `gather_batch` or `world.sum`
        return False

    def changes_with(index: list[int]) -> bool:
        others, other_buffers = rehearsal.run(partial(look, index), whole=False)
        if not all(map(torch.equal, buffers, other_buffers)):  # what a model keeps in buffers is per rank
            return False
        pairs = zip(outputs, others, strict=True)
        return any(shape == other and share_alike(a, b) < 0.25 for (shape, a), (other, b) in pairs)

    # Noise that cannot be held steady changes the outputs of the same batch too.
    return changes_with([min(i, (rows.count - 1) // 2) for i in every]) and not changes_with(every)


def _says_how_it_merges(run: "Run", rehearsal: Rehearsal, loss_func: Callable[..., Any]) -> bool:
    def loss() -> Any:
        x, y = Batch((run.state.last_input, run.state.last_target), run.state.n_items).copy()
        reset_carried_state(run.learn.model)
        return loss_func(run.learn.model(*spread(x)), *spread(y))

    return any(isinstance(each, Mean | Sum) for each in leaves(rehearsal.run(loss, whole=True)))


def _sample(tensor: Tensor) -> Tensor:
    values = tensor.detach().flatten()
    if len(values) > SAMPLES:
        values = values[np.random.default_rng(0).integers(len(values), size=SAMPLES).tolist()]
    return values.cpu() * 1.0

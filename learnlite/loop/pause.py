"""A validation in the middle of a training pass, after which training goes on as if there had been none."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from ..base.randomness import private_random_state
from ..base.swapping import swapped
from .carried import carried_state, set_carried_state
from .parts import modes_kept, parts_of

if TYPE_CHECKING:
    from .run import Run


@contextmanager
def training_paused(run: "Run") -> Iterator[None]:
    """Make the model ready for a validation, and afterwards put back all that one changes."""
    model, state = run.strategy.model, run.state
    with ExitStack() as stack:
        hold = stack.enter_context
        # A checkpoint that is written meanwhile must hold the training pass's random and carried state.
        own = {part.name: part.owner.state_dict() for part in parts_of(run) if part.per_rank and not part.bookkeeping}
        hold(swapped(run, "paused", own))
        hold(swapped(run.position, "stage", "pause"))
        hold(swapped(run.losses, "shard", run.losses.shard))
        for name in "train", "num_batch", "n_batches":
            hold(swapped(state, name, getattr(state, name)))
        hold(private_random_state())
        hold(modes_kept(run.learn.model))
        hold(run.optimizers.evaluating())
        stack.callback(set_carried_state, model, carried_state(model))
        run.strategy.leave_training()
        yield

"""A first look at a loss, before its first real call on several ranks."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...base.randomness import seed_all
from ...base.snapshot import Snapshot
from ...base.world import NeedsOtherRanks, World
from ..losses import Mean, Sum
from .rehearsal import Rehearsal
from .tracer import Tracer
from .trials import Batch, Subject, first_part, two_parts


@dataclass
class Survey:
    """What one rank has found."""

    collective: str | None = None  # the first of torch's that the loss calls itself
    needs_check: bool = False  # it is neither one torch loss, nor says how it merges
    may_gather: bool = False  # it can be given all ranks' rows
    remembers: bool = False  # its result depends on the items of earlier calls


def survey(subject: Subject, world: World, batch: Batch) -> Survey:
    """Rehearse the loss on this rank's batch, and on parts of it."""
    with subject.rehearsal(world) as rehearsal:
        tracer = Tracer()
        try:
            result = rehearsal.run(lambda: subject.rehearse(batch.copy(), tracer), whole=True)
        except NeedsOtherRanks as error:
            return Survey(collective=str(error))
        except Exception:  # the real call will raise this too
            return Survey()
        if isinstance(result, Mean | Sum) or rehearsal.asked_by or tracer.torch_loss(result, only_call=True):
            return Survey()
        found = Survey(needs_check=True)
        with suppress(Exception):  # it takes no other batch size
            if not subject.returns_more:
                rehearsal.run(lambda: subject.rehearse(first_part(batch) or batch.copy(), Tracer()), whole=True)
                found.may_gather = True
            if parts := two_parts(batch):
                found.remembers = _remembers(subject, rehearsal, *parts)
        return found


def _remembers(subject: Subject, rehearsal: Rehearsal, one: Callable[[], Any], other: Callable[[], Any]) -> bool:
    """Whether the loss keeps a running mean or a queue, say. What the model keeps is allowed to differ by rank."""
    model = Snapshot([subject.model])
    buffers = [] if subject.model is None else [(b, b.clone()) for b in subject.model.buffers()]

    def loss_of_other() -> float:
        model.restore()
        for buffer, values in buffers:
            buffer.copy_(values)
        rehearsal.snapshot.restore_generators()
        seed_all(0)
        return float(subject.rehearse(other(), Tracer()))

    def before_and_after(earlier: Callable[[], Any]) -> tuple[float, float]:
        before = loss_of_other()
        subject.rehearse(earlier(), Tracer())
        return before, loss_of_other()

    def after(earlier: Callable[[], Any]) -> float:
        return rehearsal.run(lambda: before_and_after(earlier), whole=True)[1]

    def differ(a: float, b: float) -> bool:
        return math.isfinite(a + b) and not math.isclose(a, b, rel_tol=rehearsal.tolerance / 10)

    before, first = rehearsal.run(lambda: before_and_after(one), whole=True)
    # Most losses end at the first test. A count of the calls passes that, and noise the second too.
    return differ(before, first) and differ(first, after(other)) and not differ(first, after(one))

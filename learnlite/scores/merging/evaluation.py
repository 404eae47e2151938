"""One call of a loss or metric, and the part of a whole batch's result that a rank answers for."""

from typing import Any

from torch import Tensor

from ...base.world import Number
from ..losses import Mean, Sum, as_number
from .tracer import Tracer
from .trials import Batch


class Evaluation:
    """`value` is the result on this rank, and `rest` what else the call returned."""

    def __init__(self, result: Any, rest: tuple[Any, ...], tracer: Tracer | None, batch: Batch) -> None:
        self.declared: Mean | Sum | None = result if isinstance(result, Mean | Sum) else None
        self.value: Any = result if self.declared is None else result.value
        self.rest, self.tracer, self.batch = rest, tracer, batch
        self.entries: dict[str, Any] = {}  # the rest of a dict loss; a term of it becomes a `Mean` or `Sum`
        self.whole: Evaluation | None = None  # the call on all ranks' rows, if they were gathered
        self.chunks: list[Evaluation] = []  # the calls on each GPU, if one process split the batch

    def by_items(self) -> Mean | Sum:
        """The result as it was declared, or else as a mean over the batch's items."""
        return self.declared or Mean(self.value, self.batch.items)


def share_of(result: Mean | Sum, share: Number) -> Mean | Sum:
    """What one rank holds of a whole batch's `result`, such that the ranks' parts merge to it."""
    if isinstance(result, Mean):
        return Mean(result.value, result.count * share)
    is_whole_number = isinstance(result.value, Tensor) and not result.value.is_floating_point()
    return Sum((as_number(result.value) if is_whole_number else result.value) * share)

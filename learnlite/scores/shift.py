"""Notice a causal language model, whose loss compares each position with the next one's target."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .merging.evaluation import Evaluation
from .metrics import OfMean, is_built_in, metric_name


@torch.no_grad()
def refuse_shifted_targets(metrics: Sequence[Any], output: Any, target: Any, loss: Evaluation) -> None:
    """Raise if a built-in metric would score `output` against other targets than the loss does. Reads the device."""
    built_in = [each for each in metrics if is_built_in(each.fn if isinstance(each, OfMean) else each)]
    if loss.whole is not None and len(loss.whole.batch.content) == 2:
        loss = loss.whole
        output, target = loss.batch.content
    if not (built_in and loss.tracer and isinstance(output, Tensor) and isinstance(target, Tensor)):
        return
    if output.ndim != 3 or output.shape[:2] != target.shape or target.dtype != torch.int64 or target.shape[1] < 2:
        return
    computed = [float(call.result) for call in loss.tracer.calls if call.reduction]
    same, shifted = (_closest(computed, *pair) for pair in [(output, target), (output[:, :-1], target[:, 1:])])
    if shifted < min(same, 1e-4):
        raise ValueError(
            f"The loss shifts the targets by one position, as a causal language model's does, but "
            f"{metric_name(built_in[0])} would get them without that shift. Return shifted ones from compute_loss: "
            "(loss, logits[:, :-1], labels[:, 1:])."
        )


def _closest(computed: list[float], output: Tensor, target: Tensor) -> float:
    """How near, relatively, any of the loss's reductions is to this cross-entropy, as a mean or as a sum."""
    kept = (target >= 0) & (target < output.shape[-1])
    rows = zip(output, target.masked_fill(~kept, -100))  # one at a time, as logits can be large
    total = float(sum(F.cross_entropy(scores.float(), classes, reduction="sum") for scores, classes in rows))
    expected = [total, total / int(kept.sum())] if total else []
    return min((abs(value / each - 1) for value in computed for each in expected if value == value), default=math.inf)

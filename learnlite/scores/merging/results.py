"""The forms in which a loss may give its result."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ...data.batches import is_pair
from ...history.names import higher_is_better
from ..losses import Mean, Sum, form_of, is_one_number


class Result(NamedTuple):
    """One loss, the output and target if they were returned too, and the entries to log."""

    loss: Any
    rest: tuple[Any, ...] = ()
    entries: Mapping[str, Any] = {}


class NoLoss(Mean):
    """What a model that computes no loss in eval mode is validated with: it counts for nothing."""

    def __init__(self) -> None:
        super().__init__(torch.full((), math.nan, device="cpu"), 0.0)


def is_detections(output: Any) -> bool:
    """Whether this is a list with a dict per image, as a detector gives in eval mode."""
    return type(output) is list and bool(output) and all(isinstance(each, Mapping) for each in output)


def split_outputs(returned: Any, batch: Any, with_logits: bool = True) -> tuple[Any, tuple[Any, ...]]:
    """What a `compute_loss` has returned, as its loss and the rest."""
    has_logits = with_logits and _is_library_output(returned) and "logits" in returned
    if has_logits and isinstance(batch, Mapping) and ("labels" in batch or "loss" not in returned):
        return returned, (returned["logits"], batch.get("labels"))
    if is_detections(returned):
        return None, (returned, batch[1] if is_pair(batch) else None)
    if type(returned) in (tuple, list):
        return returned[0], tuple(returned[1:])
    return returned, ()


def read_loss(loss: Any, rest: tuple[Any, ...], training: bool) -> Result:
    """A dict's loss is its "loss" entry, or else the sum of its entries."""
    if loss is None and rest and not training:
        return Result(NoLoss(), rest)
    if not isinstance(loss, Mapping):
        return Result(loss, rest)
    if _is_library_output(loss) and "loss" in loss:
        entries = {name: value for name, value in loss.items() if _is_scalar(value)}
    else:
        entries = dict(loss)
    values = {name: entry.value if isinstance(entry, Mean | Sum) else entry for name, entry in entries.items()}
    for name, value in values.items():
        if not isinstance(name, str) or not is_one_number(value):
            raise ValueError(
                f"A dict loss holds one number under each name, but {name!r} is {form_of(value)}. Reduce it, "
                "e.g. with .mean(). If it is the model's output, return (loss, output, target) from compute_loss."
            )
    if "loss" in loss:
        entries.pop("loss", None)
        return Result(loss["loss"], rest, entries)
    for name, value in values.items():
        if _is_no_term(name, value, values, training):
            raise ValueError(
                f"A dict loss with no 'loss' entry is the sum of its entries, but {name!r} does not look like a "
                "term of it. Put what is to be trained on under 'loss'; the other entries are then only logged."
            )
    return Result(sum(values.values()), rest, entries)


def _is_scalar(entry: Any) -> bool:
    """The logits of one item can be one number too, but have axes."""
    return isinstance(entry, Mean | Sum) or (is_one_number(entry) and not getattr(entry, "shape", ()))


def _is_no_term(name: str, value: Any, values: Mapping[str, Any], training: bool) -> bool:
    """A total would count every term twice, and a score such as an accuracy would be added to the loss."""
    if len(values) > 1 and re.fullmatch(r"(loss[\W_]?)?total([\W_]?loss)?|loss", name.lower()):
        return True
    if not training or getattr(value, "requires_grad", False):
        return False
    return any(getattr(each, "requires_grad", False) for each in values.values()) and bool(higher_is_better(name))


def _is_library_output(returned: Any) -> bool:
    """As of a Hugging Face model, which holds the logits beside the loss."""
    return isinstance(returned, Mapping) and type(returned) is not dict

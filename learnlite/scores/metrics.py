"""The built-in metrics, and the wrappers for those that are no batch mean."""

import math
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from fastcore.basics import camel2snake
from torch import Tensor

from ..base.device import has_float64
from .losses import Mean

IGNORED = -100
"""A target that counts for nothing, as in torch's cross-entropy."""


def metric_name(metric: Any) -> str:
    """The column name of a metric: its `name`, function name or class name."""
    for attribute in "name", "__name__":
        if isinstance(name := getattr(metric, attribute, None), str):
            return name.strip("<>")
    return metric_name(metric.func) if isinstance(metric, partial) else camel2snake(type(metric).__name__)


class WholeSet:
    """A metric that needs all validation outputs at once, such as F1 or AUC.

    `fn(outputs, targets)` is called once, on CPU tensors. A scikit-learn function gets
    `(y_true, y_pred)` as arrays: classes, probabilities or values, as it expects.
    `activ` is applied to the outputs instead, if given; other keywords go to `fn`.
    """

    def __init__(
        self, fn: Callable[..., Any], activ: Callable[[Any], Any] | None = None, name: str | None = None, **kwargs: Any
    ) -> None:
        self.fn, self.activ, self.name, self.kwargs = fn, activ, name or metric_name(fn), kwargs

    def __call__(self, output: Any, target: Any) -> Any:
        output = self.activ(output) if self.activ else output
        inner = self.fn.func if isinstance(self.fn, partial) else self.fn
        home = getattr(inner, "__module__", None) or ""
        if not home.startswith("sklearn."):
            return self.fn(output, target, **self.kwargs)
        output = output.double() if output.is_floating_point() else output
        if not self.activ and output.is_floating_point() and "regression" not in home:
            scores = "ranking" in home or inner.__name__ in ("log_loss", "brier_score_loss")
            output = _probabilities(output, target) if scores else _classes(output, target)
        if "regression" not in home and not self.activ and output.shape[: target.ndim] == target.shape:
            kept = _kept(target)
            if not kept.all():
                output, target = output[kept], target[kept]
        return self.fn(target.numpy(), output.numpy(), **self.kwargs)


class OfMean:
    """A metric that is `finish(mean)`, where `fn` gives a batch's mean; the finish comes last, on the whole set."""

    def __init__(self, fn: Callable[..., Any], finish: Callable[[float], float], name: str) -> None:
        self.fn, self.finish, self.name = fn, finish, name
        self.__doc__ = fn.__doc__

    def __call__(self, output: Any, target: Any) -> float:
        return self.finish(float(self.fn(output, target)))


def _is_binary(output: Tensor, target: Tensor) -> bool:
    return output.numel() == target.numel()


def _classes(output: Tensor, target: Tensor) -> Tensor:
    if _is_binary(output, target):
        return (output > 0).reshape(target.shape).long()
    return output.argmax(_class_axis(output, target)).reshape(target.shape)


def _probabilities(output: Tensor, target: Tensor) -> Tensor:
    if _is_binary(output, target):
        return output.sigmoid().reshape(target.shape)
    return output.softmax(-1)[..., 1] if output.shape[-1] == 2 else output.softmax(-1)


def _class_axis(output: Tensor, target: Tensor) -> int:
    """The last axis, as in language models, unless only torch's `(N, C, …)` fits the target."""
    return 1 if output.ndim > 2 and output.shape[:-1] != target.shape and output.shape[2:] == target.shape[1:] else -1


def is_built_in(fn: object) -> bool:
    """Whether `fn` is one of this module's means over targets."""
    while isinstance(fn, partial):
        fn = fn.func
    return isinstance(fn, FunctionType) and fn.__module__ == __name__


def counted(fn: Callable[..., Tensor], output: Tensor, target: Tensor) -> Mean:
    """A built-in metric's value, with the number of targets that it averages over."""
    return Mean(fn(output, target), target.numel() if fn in (mae, _squared_error) else _kept(target).sum())


def _kept(target: Tensor) -> Tensor:
    return target != IGNORED if target.dtype.is_signed else torch.ones_like(target, dtype=torch.bool)


def _share(hits: Tensor, target: Tensor) -> Tensor:
    kept = _kept(target).reshape(hits.shape)
    return (hits & kept).sum(dtype=torch.float64 if has_float64(hits.device) else torch.float32) / kept.sum()


def accuracy(output: Tensor, target: Tensor) -> Tensor:
    """The share of targets, other than -100, whose class has the highest score. One logit each means two classes."""
    return _share(_classes(output, target) == target, target)


def error_rate(output: Tensor, target: Tensor) -> Tensor:
    """One minus `accuracy`."""
    return 1 - accuracy(output, target)


def top_k_accuracy(output: Tensor, target: Tensor, k: int = 5) -> Tensor:
    """The share of targets among the `k` highest scores. Use `partial` for another `k`."""
    scores = output.movedim(_class_axis(output, target), -1)
    best = scores.topk(min(k, scores.shape[-1])).indices
    return _share((best == target.reshape(*best.shape[:-1], 1)).any(-1), target)


def mae(output: Tensor, target: Tensor) -> Tensor:
    """Mean absolute error."""
    return (output.reshape(target.shape) - target).abs().mean()


def _squared_error(output: Tensor, target: Tensor) -> Tensor:
    """Root mean squared error over the whole set."""
    return (output.reshape(target.shape) - target).abs().square().mean()


def _token_loss(output: Tensor, target: Tensor) -> Tensor:
    """The exponential of the cross-entropy over all targets of the set but those equal to -100."""
    scores = output.movedim(_class_axis(output, target), -1).flatten(0, -2)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    return F.cross_entropy(scores, target.flatten())


def _exp(value: float) -> float:
    return math.inf if value > 709 else math.exp(value)


rmse = OfMean(_squared_error, math.sqrt, "rmse")
perplexity = OfMean(_token_loss, _exp, "perplexity")

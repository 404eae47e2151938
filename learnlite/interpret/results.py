"""`Interpretation`: a confusion matrix and the items of highest loss."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Interpretation:
    """Where a model goes wrong, as `learn.interpret()` returns it.

    `losses[i]` is the loss of the item at `indices[i]` of the dataset, and `classes` are the classes' names.
    """

    def __init__(
        self,
        losses: Tensor,
        indices: Tensor,
        outputs: Any,
        targets: Any,
        classes: Sequence[object] | None,
        fetch: Callable[[list[int]], list[Any]],
    ) -> None:
        self.losses, self.indices, self._fetch = losses, indices, fetch
        self._predicted, self._actual, count = _decode(outputs, targets, losses)
        self.classes = [str(name) for name in (range(count) if classes is None else classes)]
        if count and len(self.classes) != count:
            raise ValueError(f"There are {len(self.classes)} names for {count} classes. Pass one for each, as classes.")
        self._classifies = count > 0
        if self._classifies:
            self._labelled = (self._actual >= 0) & (self._actual < count)  # an `ignore_index` is no class
            self.losses = losses.where(self._labelled.any(1) | ~losses.isnan(), 0.0)  # it was a mean over nothing

    def confusion_matrix(self) -> np.ndarray:
        """Counts, with a row for each actual class and a column for each predicted one."""
        return self._matrix(range(len(self.classes)))

    def most_confused(self, min_val: int = 1) -> list[tuple[str, str, int]]:
        """`(actual, predicted, count)` of each mistake that was made at least `min_val` times, the commonest first."""
        names = self.classes
        return [(names[a], names[p], count) for a, p, count in self._pairs() if a != p and count >= min_val]

    def top_losses(self, k: int | None = None, largest: bool = True) -> tuple[Tensor, Tensor]:
        """The `k` highest losses, by default all, and their items' indices in the dataset. NaN counts as highest."""
        rows = self._ranked(k, largest)
        return self.losses[rows], self.indices[rows]

    def plot_confusion_matrix(self, normalize: bool = False, max_classes: int = 25) -> "Figure":
        """Plot the counts, or with `normalize` the share of each actual class. Of many classes, the most confused."""
        from .plots import confusion_figure

        pairs, total = self._pairs(), len(self.classes)
        confused = [each for a, p, _ in pairs if a != p for each in (a, p)]
        shown = sorted(list(dict.fromkeys([*confused, *range(total)]))[:max_classes])
        sizes = self._actual[self._labelled].bincount(minlength=total)[shown].numpy()
        matrix = self._matrix(shown) / np.maximum(sizes, 1)[:, None] if normalize else self._matrix(shown)
        title = "confusion matrix" if len(shown) == total else f"the {len(shown)} most confused of {total} classes"
        return confusion_figure(matrix, [self.classes[index] for index in shown], title)

    def plot_top_losses(self, k: int = 9, largest: bool = True, show: Callable[[Any], Any] | None = None) -> "Figure":
        """Plot the items of highest loss. `show(item)` turns a dataset's item into an image or a text."""
        from .plots import items_figure

        rows = self._ranked(k, largest).tolist()
        items = self._fetch(self.indices[rows].tolist())
        title = f"the {len(rows)} {'highest' if largest else 'lowest'} losses of {len(self.losses)} items"
        return items_figure(list(map(show or _input_of, items)), list(map(self._caption, rows)), title)

    def _ranked(self, k: int | None, largest: bool) -> Tensor:
        if k is not None and k < 1:
            raise ValueError(f"k is a number of items, 1 or more; got {k}.")
        return self.losses.argsort(descending=largest, stable=True)[:k]

    def _pairs(self) -> list[tuple[int, int, int]]:
        """The cells of the matrix that are not zero, the largest first. The whole could be too large to hold."""
        if not self._classifies:
            raise ValueError(
                "A confusion matrix needs outputs with a score for each class and targets with one class each. "
                "A compute_loss must return them for each item, as (loss, output, target)."
            )
        total = len(self.classes)
        cells, counts = (self._actual * total + self._predicted)[self._labelled].unique(return_counts=True)
        pairs = [(cell // total, cell % total, count) for cell, count in zip(cells.tolist(), counts.tolist())]
        return sorted(pairs, key=lambda pair: -pair[2])

    def _matrix(self, shown: Sequence[int]) -> np.ndarray:
        place = {index: i for i, index in enumerate(shown)}
        matrix = np.zeros((len(shown), len(shown)), np.int64)
        for actual, predicted, count in self._pairs():
            if actual in place and predicted in place:
                matrix[place[actual], place[predicted]] = count
        return matrix

    def _caption(self, row: int) -> list[str]:
        lines = [f"item {self.indices[row]}, loss {self.losses[row]:.3g}"]
        if self._actual.shape[1] == 1:
            for word, value in ("actual", self._actual[row].item()), ("predicted", self._predicted[row].item()):
                is_class = self._classifies and 0 <= value < len(self.classes)
                lines.append(f"{word}: {self.classes[int(value)] if is_class else format(value, '.4g')}")
        return lines


def _decode(outputs: Any, targets: Any, losses: Tensor) -> tuple[Tensor, Tensor, int]:
    """What was predicted and what is true, with a row per item, and the number of classes; 0 if they are none."""
    nothing = torch.empty(0, 0), torch.empty(0, 0), 0
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor) and outputs.numel() and targets.numel()):
        return nothing
    rows = len(targets)
    if outputs.numel() != targets.numel():
        if (targets != targets.long()).any():
            return nothing
        # Classes are on axis 1, as torch's losses have them, or else on the last, as a sequence model does.
        for axis in 1, -1:
            if outputs.ndim > 1 and outputs.select(axis, 0).squeeze().shape == targets.squeeze().shape:
                return outputs.argmax(axis).reshape(rows, -1), targets.reshape(rows, -1).long(), outputs.shape[axis]
        return nothing
    outputs, targets = outputs.reshape(rows, -1), targets.reshape(rows, -1)
    if targets.shape[1] == 1 and ((targets == 0) | (targets == 1)).all():
        return (outputs > _threshold(outputs, targets, losses)).long(), targets.long(), 2
    if targets.shape[1] > 1 and (targets >= 0).all() and ((targets.sum(1) - 1).abs() < 1e-2).all():  # soft labels
        return outputs.argmax(1, keepdim=True), targets.float().argmax(1, keepdim=True), outputs.shape[1]
    return (outputs, targets, 0) if targets.shape[1] == 1 else nothing


def _threshold(outputs: Tensor, targets: Tensor, losses: Tensor) -> float:
    """Between two classes. Logits may all lie between 0 and 1 by chance, and then their losses tell."""
    negative = targets[:, 0] == 0
    as_logits = torch.nn.functional.softplus(outputs[negative, 0].float())
    fit_logits = negative.any() and torch.allclose(as_logits, losses[negative].float(), rtol=1e-2)
    return 0.0 if fit_logits or outputs.min() < 0 or outputs.max() > 1 else 0.5


def _input_of(item: Any) -> Any:
    return item[0] if isinstance(item, tuple | list) else item

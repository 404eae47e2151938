"""The base classes of callbacks."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from fastcore.basics import camel2snake

if TYPE_CHECKING:
    from ..learner import Learner

Changes = Mapping[str, Any] | None
"""What a hook returns: nothing, or new `last_*` values and flags."""


class Callback:
    """Subclass this and define `on_*` hooks, which run by ascending `_order`.

    A hook names the parts of the loop's state that it needs, and may return a dict of changes:

        def on_epoch_end(self, last_metrics, **_):
            return {"stop_training": last_metrics[0] < 0.1}

    A flag raised on one rank is followed by all. `self.learn` is the learner, once attached.
    """

    _order = 0
    _raises_flags = True  # False spares the ranks an agreement after this callback's hooks
    _in_lr_find = True
    changes_training: bool | None = None  # whether a resume needs the same callback; None judges by its code
    learn: "Learner"

    def around(self, fitting: bool) -> AbstractContextManager[object]:
        """A context held around a whole fit, or around `validate` or `get_preds`."""
        return nullcontext()

    # The hooks exist so that `super().on_…()` works; the loop leaves these empty ones out.
    def _ignore(self, *args: Any, **state: Any) -> Changes:
        return None

    on_train_begin = on_epoch_begin = on_batch_begin = on_loss_begin = on_backward_begin = _ignore
    on_backward_end = on_step_end = on_batch_end = _ignore
    on_validate_begin = on_validate_end = on_report = on_flush = on_epoch_end = on_train_end = _ignore


class LearnerCallback(Callback):
    """A callback that reads missing attributes from its learner: `self.model`, `self.data`, ….

    The learner keeps it under its class name in snake case.
    """

    def __init__(self, learn: "Learner") -> None:
        self.learn = learn
        name = camel2snake(type(self).__name__)
        if not hasattr(type(learn), name) and isinstance(getattr(learn, name, self), Callback):
            setattr(learn, name, self)

    def __getattr__(self, name: str) -> Any:
        if name == "learn" or name.startswith("_"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.learn, name)

"""The names of a validation's scores. A metric that gives a dict has a column for each key."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fastcore.basics import listify

from ..history.names import score_names
from .losses import Mean, Sum, form_of, is_one_number
from .metrics import WholeSet, metric_name
from .torchmetrics import is_torchmetric, members

if TYPE_CHECKING:
    from ..learner import Learner


def listed_metrics(learn: "Learner") -> list[Any]:
    """`learn.metrics` as a list, also if it is a dict by name, or one metric."""
    metrics = learn.metrics
    if callable(metrics):
        return [metrics]
    return list(metrics.values() if isinstance(metrics, Mapping) else listify(metrics))


class Columns:
    """Which keys a metric's dict has is known only once it has been called."""

    def __init__(self, learn: "Learner") -> None:
        self.learn = learn
        self.keys: dict[int, list[str]] = {}  # by the id of a metric; empty for one number
        self.keys_on_set: dict[tuple[str | None, int], list[str]] = {}  # sets may hold different classes

    def of_sets(self, sets: Iterable[str]) -> dict[str, bool | None]:
        """Each column of a validation on these sets, and whether its metric says that higher is better."""
        columns: list[tuple[str, bool | None]] = []
        for name in sets:
            prefix = f"{name}_" if name else ""
            columns.append((f"{prefix}loss", None))
            columns += [(prefix + metric, higher) for metric, higher in self._of_one_set(name)]
        names = score_names(name for name, _ in columns[1:])
        return dict(zip(names, (higher for _, higher in columns)))

    def of_fit(self) -> dict[str, bool | None]:
        """The same for the learner's own sets. Without any, the table still has the columns of one."""
        return self.of_sets(self.learn.data.valid_dls or [""])

    def note(self, metric: Any, result: Any) -> list[Any]:
        """Take a metric's keys from its `result`, and return the number for each of its columns."""
        entries = {}
        if isinstance(result, Mapping):
            # A metric from a library may add tables to its scores, such as a list of the classes.
            extras = result.keys() - members(metric).keys() if is_torchmetric(metric) else ()
            entries = {key: value for key, value in result.items() if key not in extras or is_one_number(value)}
        for key, value in entries.items():
            require_one_number(f"{metric_name(metric)}[{key!r}]", value)
        if not entries:
            require_one_number(metric_name(metric), result)
        self.keys[id(metric)] = self.keys_on_set[self.learn.state.valid_set, id(metric)] = list(map(str, entries))
        return list(entries.values()) or [result]

    def _of_one_set(self, name: str) -> Iterator[tuple[str, bool | None]]:
        metrics = listed_metrics(self.learn)
        given: Sequence[str] = list(self.learn.metrics) if isinstance(self.learn.metrics, Mapping) else ()
        for place, metric in enumerate(metrics):
            parts = members(metric)
            keys = self.keys_on_set.get((name, id(metric)), self.keys.get(id(metric), list(parts)))
            if not keys:
                yield str(given[place]) if given else metric_name(metric), _declared_direction(metric)
            for key in keys:
                yield f"{given[place]}_{key}" if given else key, _declared_direction(parts.get(key, metric))


def require_one_number(name: str, result: Any) -> None:
    """Refuse any other result of a metric."""
    value = result.value if isinstance(result, Mean | Sum) else result
    if not is_one_number(value):
        raise ValueError(
            f"The metric {name} must give one number, but gave {form_of(value)}. Reduce it, e.g. with .mean(), "
            "or give a dict with a number for each column, as torchmetrics' ClasswiseWrapper does."
        )


def _declared_direction(metric: Any) -> bool | None:
    higher = getattr(metric.fn if isinstance(metric, WholeSet) else metric, "higher_is_better", None)
    return higher if isinstance(higher, bool) else None

"""A run's settings as plain values, and those in which several runs differ."""

import argparse
import dataclasses
import enum
import inspect
import math
from collections.abc import Container, Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any

SETTINGS = ("lr", "wd", "optimizer", "schedule", "model", "batch_size", "world_size", "epochs", "steps")
"""The entries of a run's description that a user chooses, in the order in which they label runs."""
MAX_ITEMS = 10_000


def plain(value: Any, where: str, depth: int = 0) -> Any:
    """`value` as JSON can hold it. `where` names it in an error."""
    if depth > 20:
        raise ValueError(f"{where} contains itself, or is nested too deeply.")
    if isinstance(value, enum.Enum):
        return value.name
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__name__
    if _size(value) > MAX_ITEMS:
        raise ValueError(f"{where} has more than {MAX_ITEMS:,} values, which is data and no setting. Leave it out.")
    if hasattr(type(value), "tolist"):  # NumPy's and torch's numbers and arrays
        value = value.tolist()
    elif hasattr(type(value), "to_dict"):  # as in Hugging Face's settings, where it also hides the tokens
        value = value.to_dict()
    elif isinstance(value, argparse.Namespace | SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}

    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(each, f"{where}[{key!r}]", depth + 1) for key, each in value.items()}
    if isinstance(value, Set):
        value = sorted(value, key=str)
    if isinstance(value, Sequence) and not isinstance(value, bytes | range):
        return [plain(each, f"{where}[{i}]", depth + 1) for i, each in enumerate(value)]
    # An address would make every run differ from every other.
    return type(value).__name__ if " at 0x" in str(value) else str(value)


def plain_hparams(hparams: object) -> dict[str, Any]:
    """A plain copy of what was passed as `hparams`."""
    result = plain({} if hparams is None else hparams, "hparams")
    if not isinstance(result, dict):
        raise TypeError(f"hparams must be a dict, an argparse Namespace or a dataclass, not {type(hparams).__name__}.")
    return result


def flat_settings(run: Mapping[str, Any], taken: Container[str] = ()) -> dict[str, Any]:
    """The settings in a run's description, with dotted names for nested ones.

    An hparam whose name means something else here, or is `taken` in another run, goes under `hparams.<name>`.
    """
    settings = {name: run[name] for name in SETTINGS if run.get(name) is not None}
    settings |= {name: value for name, value in _flat(run.get("optimizer_settings")).items() if name not in settings}
    if run.get("seed_given"):
        settings["seed"] = run.get("seed")
    for name, value in _flat(run.get("hparams")).items():
        clashes = name in taken or settings.get(name, value) != value
        settings[f"hparams.{name}" if clashes else name] = value
    return settings


def differences(runs: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Each setting that differs, with its value in each run as text; "-" where a run has none."""
    hparams = {name for run in runs for name in _flat(run.get("hparams"))}
    names_alone = {name for run in runs for name in flat_settings(run)}
    taken = {name for name in hparams if f"hparams.{name}" in names_alone}
    settings = [flat_settings(run, taken) for run in runs]
    # Only the following differ by being absent: that Adam has no momentum says no more than its name does.
    optional = {"schedule", "epochs", "steps", *(f"hparams.{name}" if name in taken else name for name in hparams)}
    names = dict.fromkeys([*SETTINGS, *(name for each in settings for name in each)])
    found: dict[str, list[str]] = {}
    for name in names:
        values = [_text(each[name]) if name in each else "-" for each in settings]
        counted = {text for text, each in zip(values, settings) if name in each or name in optional}
        repeats = any(values == found.get(own) for own in ("lr", "wd", "batch_size", "epochs", "steps"))
        if len(counted) > 1 and not (repeats and name in optional):  # such as an hparam `learning_rate`
            found[name] = values
    return found


def _size(value: Any) -> int:
    if hasattr(type(value), "shape"):
        return math.prod(value.shape)
    return len(value) if isinstance(value, list | tuple | dict | set) else 1


def _flat(values: object, prefix: str = "") -> dict[str, Any]:
    if not isinstance(values, dict):
        return {}
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def _text(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else " ".join(str(value).split())

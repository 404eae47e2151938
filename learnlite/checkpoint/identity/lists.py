"""A digest of a long list, such as a dataset's samples or a split's indices."""

import enum
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

from . import facts
from .facts import Fact
from .functions import is_users

SCALARS = (type(None), bool, int, float, str)
ARRAYS = (Tensor, np.ndarray)
LEAVES = (*SCALARS, *ARRAYS, PurePath)
MAX_LEAVES, MAX_ARRAYS = 2**17, 2**10


def of_list(values: Sequence[object]) -> tuple[Fact, str]:
    """The digest, and the folder that its paths share, which is left out because it may have moved.

    Labels and indices are cheap, so far more of those count than of the arrays beside them.
    """
    leaves = _leaves(values[:: _stride(len(values) * len(_leaves(values[:1])), MAX_LEAVES)])
    texts, integers, numbers, arrays = [], [], [], []
    for leaf in leaves:
        if isinstance(leaf, ARRAYS) and leaf.shape in ((), (1,)):
            leaf = leaf.item()
        if isinstance(leaf, (int, np.integer)):
            integers.append(str(leaf))
        elif isinstance(leaf, (float, np.floating)):
            numbers.append(float(leaf))
        elif isinstance(leaf, (str, PurePath)):
            texts.append(str(leaf))
        elif isinstance(leaf, ARRAYS) and leaf.dtype != object:
            arrays.append(leaf)
    folder = os.path.dirname(os.path.commonprefix([text for text in texts if os.path.isabs(text)]))
    texts = [text.removeprefix(folder) for text in texts] + integers
    for leaf in arrays[:: _stride(len(arrays), MAX_ARRAYS)]:
        array = facts.of_array(leaf, 4096)
        numbers += array.pop(facts.SKETCH, ())
        texts.append(str(array))
    digest = {"checksum": facts.checksum(texts), "values": facts.of_array(np.array(numbers))}
    return {"length": len(values), **digest}, folder


def key_text(key: object) -> str:
    """Text that has no address in it."""
    if isinstance(key, tuple):
        return f"({', '.join(map(key_text, key))})"
    return str(key) if isinstance(key, (*SCALARS, np.generic, enum.Enum)) else type(key).__name__


def _leaves(values: Iterable[object], depth: int = 4) -> list[Any]:
    found: list[Any] = []
    for value in values:
        if isinstance(value, LEAVES) or not depth:
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _leaves(value, depth - 1)
        elif isinstance(value, Mapping) or (is_users(type(value)) and hasattr(value, "__dict__")):
            mapping = value if isinstance(value, Mapping) else vars(value)
            found += _leaves((mapping[key] for key in sorted(mapping, key=key_text)), depth - 1)
        else:
            found.append(value)
    return found


def _stride(size: int, limit: int) -> int:
    """An odd one, so that it takes from both arrays of each pair."""
    return -(-size // limit) | 1

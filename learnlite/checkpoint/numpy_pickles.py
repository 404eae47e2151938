"""Read the NumPy values that format 1 pickled. Stand-ins take the bytes, so no file reaches NumPy's own unpickling."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data.batches import map_leaves


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: object) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, fortran, raw = state
        self.values = np.frombuffer(raw, kind.dtype).reshape(shape, order="F" if fortran else "C").copy()


def _scalar(kind: _Dtype, raw: bytes) -> np.generic:
    return np.frombuffer(raw, kind.dtype)[0]  # it refuses a type that holds objects


def _no_bytes() -> bytes:
    return b""


def load_with_numpy(path: Path) -> Any:
    """`torch.load(weights_only=True)`, with NumPy's numbers and arrays."""
    stand_ins: list[Any] = [(_Dtype, "numpy.dtype"), (_Array, "numpy.ndarray"), (_no_bytes, "builtins.bytes")]
    for module in "numpy.core.multiarray", "numpy._core.multiarray":
        stand_ins += [(_scalar, f"{module}.scalar"), (_Array, f"{module}._reconstruct")]
    with torch.serialization.safe_globals(stand_ins):
        content = torch.load(path, map_location="cpu", weights_only=True)
    return map_leaves(lambda leaf: leaf.values if isinstance(leaf, _Array) else leaf, content)

"""Facts about a job are JSON values. They are compared with room for rounding, which differs between machines."""

import math
import zlib
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

Fact = Any
UNKNOWN = "<unknown>"
"""It matches any fact."""
ABSENT = "absent"
SKETCH, CODE = "sketch", "its code"
ROUNDING = 4e-6
"""More than another thread count or processor changes in float32, as a share of the norm."""
MAX_ELEMENTS = 2**22
BLOCKS = 256
ROW = 2053


def of_array(values: Tensor | np.ndarray, limit: int = MAX_ELEMENTS) -> Fact:
    """The shape and a digest of the values; beyond `limit` of them, of evenly spaced blocks."""
    fact: dict[str, Fact] = {"shape": list(values.shape)}
    if isinstance(values, Tensor):
        if type(values.data) is not Tensor or values.layout != torch.strided or values.is_meta or values.is_quantized:
            return fact
        sample = _sample(values.detach(), limit).cpu()
        flat = (sample.float() if sample.is_floating_point() and sample.itemsize < 4 else sample).resolve_conj().numpy()
    else:
        flat = np.asarray(_sample(values, limit))
    flat = np.ascontiguousarray(flat).ravel()
    if flat.dtype.kind in "fc":
        return {**fact, SKETCH: _sketch(flat.view(flat.real.dtype))}
    return {**fact, "checksum": zlib.crc32(flat.view(np.uint8).data)}


def checksum(texts: list[str]) -> int:
    """A digest of some strings."""
    return zlib.crc32("\n".join(texts).encode(errors="replace"))


def difference(then: Fact, now: Fact, name: str = "", upgraded: bool = False) -> str | None:
    """In words, the first thing that differs. If the software is `upgraded`, code and attribute names may."""
    if UNKNOWN in (then, now):
        return None
    if isinstance(then, dict) and isinstance(now, dict):
        for key in {**now, **then}:
            a, b = then.get(key, ABSENT), now.get(key, ABSENT)
            if upgraded and (key == CODE or ABSENT in (a, b)):
                continue
            if key in (SKETCH, "checksum"):
                found = None if a == b or (key == SKETCH and _close(a, b)) else f"{name} differs"
            else:
                found = difference(a, b, f"{name} > {key}" if name else key, upgraded)
            if found:
                return found
        return None
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, (a, b) in enumerate(zip(then, now)):
            if found := difference(a, b, f"{name}[{index}]" if len(now) > 1 else name, upgraded):
                return found
        return None
    numbers = isinstance(then, int | float) and isinstance(now, float) or isinstance(now, int) and type(then) is float
    if then == now or (numbers and math.isclose(then, now, rel_tol=ROUNDING / 4)):
        return None
    return f"{name} was {_brief(then)}, is {_brief(now)}"


def undo_changes(now: Fact, began: Fact, ended: Fact) -> Fact:
    """`now`, less what a fit has changed between its beginning and its end, where nobody has changed it since."""
    if now == ended:
        return began
    if all(isinstance(each, dict) for each in (now, began, ended)):
        keys = {**now, **began}
        undone = {key: undo_changes(*(each.get(key, ABSENT) for each in (now, began, ended))) for key in keys}
        return {key: fact for key, fact in undone.items() if fact != ABSENT}
    if all(isinstance(each, list) and len(each) == len(now) for each in (now, began, ended)):
        return list(map(undo_changes, now, began, ended))
    return now


def _sample(values: Any, limit: int) -> Any:
    size = math.prod(values.shape)
    if size <= limit:
        return values
    rows = limit * len(values) // size
    if not rows:  # one row is too much
        return _sample(values[len(values) // 2], limit)
    blocks = min(rows, BLOCKS)
    starts = np.linspace(0, len(values) - rows // blocks, blocks).astype(int)
    join: Any = torch.cat if isinstance(values, Tensor) else np.concatenate
    return join([values[start : start + rows // blocks] for start in starts])


def _sketch(flat: np.ndarray) -> list[float]:
    """A fixed random projection, which any changed or moved value shifts, and the norm."""
    width = min(ROW, max(1, len(flat)))
    table = np.zeros((-(-len(flat) // width), width))
    table.ravel()[: len(flat)] = flat
    np.clip(np.nan_to_num(table, copy=False, nan=1.5, posinf=2.5, neginf=-2.5), -1e100, 1e100, out=table)
    across, down = _projection()
    rows = np.einsum("ij,j->i", table, across[:width])
    return [float((rows * np.resize(down, len(rows))).sum()), math.sqrt(np.einsum("ij,ij->", table, table))]


@cache
def _projection() -> np.ndarray:
    draw = np.random.RandomState(0)  # NumPy keeps this stream the same for good
    return draw.uniform(0.5, 1.5, (2, ROW)) * draw.choice([-1, 1], (2, ROW))


def _close(then: Fact, now: Fact) -> bool:
    if ABSENT in (then, now):
        return False
    return all(abs(a - b) <= ROUNDING * now[1] for a, b in zip(then, now))


def _brief(fact: Fact) -> str:
    if isinstance(fact, dict):
        return str(fact.get("type", "there"))
    if isinstance(fact, float):
        return repr(float(f"{fact:.9g}"))
    text = f"[{', '.join(map(_brief, fact))}]" if isinstance(fact, list) else str(fact)
    return text if len(text) <= 60 else f"{text[:59]}…"

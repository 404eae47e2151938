"""Thin a long curve to what a plot can show, without losing its spikes."""

import numpy as np

BINS = 1000


def _starts(length: int) -> np.ndarray:
    return np.arange(0, length, max(1, -(-length // BINS)))


def envelope(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positions and values of a line through the lowest and highest finite value of each bin."""
    if len(values) <= 2 * BINS:
        return np.arange(len(values)), np.where(np.isfinite(values), values, np.nan)
    starts = _starts(len(values))
    positions = []
    for start, piece in zip(starts, np.split(values, starts[1:])):
        finite = np.isfinite(piece)
        low, high = (
            (piece, piece) if finite.all() else (np.where(finite, piece, np.inf), np.where(finite, piece, -np.inf))
        )
        positions += sorted([start + low.argmin(), start + high.argmax()])
    picked = values[positions]
    return np.array(positions), np.where(np.isfinite(picked), picked, np.nan)


def smoothed(values: np.ndarray, reach: float = 0.01) -> tuple[np.ndarray, np.ndarray]:
    """Positions and values of a centred moving average over `reach` of the curve on either side."""
    if not len(values):
        return np.empty(0), np.empty(0)
    starts, finite = _starts(len(values)), np.isfinite(values)
    sizes = np.diff(starts, append=len(values))
    whole = finite.all()
    sums = np.add.reduceat(values if whole else np.where(finite, values, 0.0), starts)
    counts = sizes if whole else np.add.reduceat(finite, starts, dtype=int)
    half = max(round(len(starts) * reach), min(3, len(starts) // 10))
    sums, totals = (np.convolve(each, np.ones(2 * half + 1))[half : half + len(starts)] for each in (sums, counts))
    return starts + (sizes - 1) / 2, np.where(counts > 0, sums / np.maximum(totals, 1), np.nan)


def non_finite(values: np.ndarray) -> np.ndarray:
    """Where the bins start that hold a NaN or an infinity."""
    starts = _starts(len(values))
    return starts[np.logical_or.reduceat(~np.isfinite(values), starts)] if len(values) else starts

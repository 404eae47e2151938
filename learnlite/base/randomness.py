"""The global random generators of torch, NumPy and Python, handled as one."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    """A 32-bit seed that depends on every part, and on nothing else."""
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=4).digest())


def seed_all(seed: int) -> None:
    """Seed the CPU generators, and that of the current GPU if CUDA is in use."""
    torch.default_generator.manual_seed(seed)
    # The three share one algorithm, so one seed would give them related numbers.
    np.random.seed(seed ^ 0x5BD1E995)
    random.seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def get_random_state() -> dict[str, Any]:
    """The generators' state, in types that `torch.load(weights_only=True)` accepts."""
    name, keys, *rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "numpy": (name, torch.from_numpy(np.asarray(keys, dtype=np.int64)), *rest),
        "python": random.getstate(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def set_random_state(state: dict[str, Any]) -> None:
    """Put back what `get_random_state` returned."""
    torch.set_rng_state(state["torch"])
    name, keys, position, has_gauss, gauss = state["numpy"]
    np.random.set_state((name, keys.tolist(), position, has_gauss, gauss))
    random.setstate(state["python"])
    if state["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


@contextmanager
def private_random_state(seed: int | None = None) -> Iterator[None]:
    """Run a block, from `seed` if given, and leave the caller's random state as it was."""
    outer = get_random_state()
    try:
        if seed is not None:
            seed_all(seed)
        yield
    finally:
        set_random_state(outer)

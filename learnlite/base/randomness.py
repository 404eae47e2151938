"""The global random generators of torch, NumPy and Python, and those of the accelerators in use, handled as one."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from . import device as devices

Accelerators = Sequence[torch.device] | None
"""None stands for those in use."""


def derive_seed(*parts: object) -> int:
    """A 32-bit seed that depends on every part, and on nothing else."""
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=4).digest())


def seed_all(seed: int) -> None:
    """Seed the generators. Each accelerator gets numbers of its own."""
    torch.default_generator.manual_seed(seed)
    # The three share one algorithm, so one seed would give them related numbers.
    np.random.seed(seed ^ 0x5BD1E995)
    random.seed(seed)
    for place, device in enumerate(devices.accelerators_in_use()):
        devices.seed(device, derive_seed(seed, place) if place else seed)


def get_random_state(accelerators: Accelerators = None) -> dict[str, Any]:
    """The generators' state, in types that `torch.load(weights_only=True)` accepts."""
    name, keys, *rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "numpy": (name, torch.from_numpy(np.asarray(keys, dtype=np.int64)), *rest),
        "python": random.getstate(),
        "accelerators": [(device.type, devices.generator_state(device)) for device in _listed(accelerators)],
    }


def host_random_state() -> object:
    """Something that changes whenever NumPy's or Python's global generator is drawn from."""
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2:], random.getstate()


def set_random_state(state: dict[str, Any], accelerators: Accelerators = None) -> None:
    """Put back what `get_random_state` returned. Accelerators go by their order, as a resumed fit may have others."""
    torch.set_rng_state(state["torch"])
    name, keys, position, has_gauss, gauss = state["numpy"]
    np.random.set_state((name, keys.tolist(), position, has_gauss, gauss))
    random.setstate(state["python"])
    saved = state["accelerators"] if "accelerators" in state else [("cuda", state["cuda"])]  # as 0.1.0 wrote it
    for device, (kind, generator) in zip(_listed(accelerators), saved):
        if kind == device.type and generator is not None:
            devices.set_generator_state(device, generator)


@contextmanager
def private_random_state(seed: int | None = None) -> Iterator[None]:
    """Run a block, from `seed` if given, and leave the caller's random state as it was."""
    accelerators = devices.accelerators_in_use()
    outer = get_random_state(accelerators)
    try:
        if seed is not None:
            seed_all(seed)
        yield
    finally:
        set_random_state(outer, accelerators)


class OwnRandomState:
    """A random state that runs on through several blocks, whatever is drawn between them."""

    def __init__(self, seed: int) -> None:
        self.accelerators = devices.accelerators_in_use()
        with private_random_state(seed):
            self.first = self.state = get_random_state(self.accelerators)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Draw from this state for the length of a block."""
        outer = get_random_state(self.accelerators)
        set_random_state(self.state, self.accelerators)
        try:
            yield
        finally:
            self.state = get_random_state(self.accelerators)
            set_random_state(outer, self.accelerators)

    def drop_unused_accelerators(self) -> None:
        """Leave their generators alone from now on, if nothing was drawn there: each reset rebuilds cuDNN's dropout."""
        pairs = zip(self.first["accelerators"], self.state["accelerators"])
        if all(torch.equal(first, now) for (_, first), (_, now) in pairs):
            self.accelerators = []


def _listed(accelerators: Accelerators) -> Sequence[torch.device]:
    return devices.accelerators_in_use() if accelerators is None else accelerators

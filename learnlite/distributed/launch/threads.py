"""Share a host's cores among its ranks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..comm.world import GroupWorld


def usable_cpus() -> frozenset[int]:
    """The CPUs that this process may run on."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def is_default() -> bool:
    """Whether torch still has its own thread count: one per CPU, or per core where each core is two."""
    if any(os.environ.get(name) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")):
        return False
    smt, counts = Path("/sys/devices/system/cpu/smt/active"), {len(usable_cpus()), os.cpu_count() or 1}
    doubled = not smt.exists() or smt.read_text().strip() == "1"
    return torch.get_num_threads() in counts | {count // 2 for count in counts if doubled}


@contextmanager
def shared_cores(world: GroupWorld) -> Iterator[None]:
    """Use this rank's part of the cores for the length of a block, unless the user set a thread count."""
    cpus, before = usable_cpus(), torch.get_num_threads()
    everyone = world.gather(tuple(cpus), "the start of work")
    rivals = sum(bool(cpus.intersection(everyone[rank])) for rank in world.neighbours)
    if rivals == 1 or not is_default():
        yield
        return
    torch.set_num_threads(max(1, min(before, len(cpus)) // rivals))
    try:
        yield
    finally:
        torch.set_num_threads(before)

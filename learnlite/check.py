"""`learnlite check`: try distributed training on the devices at hand, and say what to do where it fails."""

import argparse
import os
import platform
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from . import __version__
from .base import device as devices
from .base.output import say
from .data.bunch import DataBunch
from .distributed.comm.same_host import SameHost
from .distributed.launch import group
from .distributed.launch.launchers import detect, has_groups
from .learner import Learner
from .loop.callback import Callback
from .workers.launch import launch

T = TypeVar("T")
BATCH, STEPS = 8, 20
TOLERANCE = 1e-4  # float32 rounding reaches a hundredth of it
SETTINGS = ("CUDA_", "HIP_", "ROCR_", "ZE_", "NCCL_", "TORCH_NCCL_", "GLOO_", "MASTER_", "OMP_NUM_THREADS")

START_REMEDY = (
    "Under a launcher, run this on every node, with MASTER_ADDR a name of rank 0's host that all nodes resolve, and "
    "MASTER_PORT open in the firewall. With several networks, name the right one in GLOO_SOCKET_IFNAME. "
    "Start at most one rank per GPU, and see with nvidia-smi that each has memory free."
)
EXCHANGE_REMEDY = (
    "Run this again with NCCL_DEBUG=INFO to see the cause. On one node, try NCCL_P2P_DISABLE=1, and give a container "
    "more shared memory (docker run --shm-size=1g). Between nodes, name the network in NCCL_SOCKET_IFNAME, "
    "and try NCCL_IB_DISABLE=1."
)
FIT_REMEDY = (
    "Install the same versions of torch and learnlite on every node, and see that the temporary folder is writable. "
    "If that is so, please report this output as a bug."
)


def main(argv: list[str]) -> int:
    """Print a report on rank 0, and return the exit status."""
    parser = argparse.ArgumentParser(prog="learnlite check", description=__doc__.partition(": ")[2])
    parser.add_argument("--nprocs", type=int, metavar="N", help="ranks to start; default: one per GPU, else two")
    parser.add_argument("--timeout", type=float, default=40, metavar="SECONDS", help="per stage; default: %(default)s")
    args = parser.parse_args(argv)
    if args.timeout <= 0 or (args.nprocs is not None and args.nprocs < 1):
        parser.error("--nprocs and --timeout must be above 0")
    try:
        _check(args.nprocs, args.timeout)
    except _Failed:
        return 1
    return 0


def _check(nprocs: int | None, timeout: float) -> None:
    with _stage("the environment is valid", "Correct the variable that the error names.", timeout):
        _describe_machine()
    if group.in_launch():
        nprocs = None
    elif nprocs is None and has_groups():
        nprocs = devices.gpu_count() or 2
    ranks = nprocs or group.num_distrib() or 1

    if has_groups() or ranks > 1:
        with _stage("the ranks start and meet", START_REMEDY, timeout):
            _say(_on_ranks(_meet, nprocs))
        with _stage("they exchange a tensor", EXCHANGE_REMEDY, timeout):
            _on_ranks(_exchange, nprocs)
    with _stage("a fit equals one process's", FIT_REMEDY, timeout), tempfile.TemporaryDirectory() as folder:
        alone, spread = _learner(ranks, ranks * BATCH, folder), _learner(ranks, BATCH, folder)
        alone.device = devices.CPU
        alone.fit(1, 0.05)
        spread.to_distributed(nprocs=ranks)
        spread.fit(1, 0.05, callbacks=[stopwatch := _Stopwatch()])
        gap = float((_outcome(alone) - _outcome(spread)).abs().max())
        if not gap <= TOLERANCE:
            raise RuntimeError(f"The weights and losses differ by {gap:.1e}, where {TOLERANCE:.0e} is allowed.")
        _say(f"difference  {gap:.1e} at most, in the weights and losses")
        _say(f"step        {1000 * stopwatch.step_time():.2f} ms, for a small MLP on {ranks} rank(s)")
    _say("All is well.")


def _describe_machine() -> None:
    versions = [f"learnlite {__version__}", f"torch {torch.__version__}"]
    versions += [*devices.library_versions(), f"Python {platform.python_version()}", platform.platform()]
    _say(f"versions    {', '.join(versions)}")
    _say(f"devices     {devices.gpu_count()} GPU(s), {os.cpu_count()} CPU(s)")
    if not devices.gpu_count():
        _say("            If there should be a GPU: install a torch that is built for it, and check its driver.")
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(SETTINGS)]
    _say(f"settings    {' '.join(settings) or 'none'}")
    found = detect()
    _say(f"launcher    {f'{found.launcher}, {found.size} rank(s)' if found else 'none'}")


def _on_ranks(fn: Callable[[], T], nprocs: int | None) -> T:
    """The result of `fn` on new ranks, or on the launcher's."""
    return launch(fn, nprocs)[0] if nprocs else fn()


def _meet() -> str:
    group.setup_distrib()
    with group.open_world(shared_memory=True) as world:
        device = devices.current_gpu() or devices.CPU
        places = world.gather(f"{socket.gethostname()}, {devices.describe(device)}")
        host_data = "shared memory" if isinstance(world.transport, SameHost) else "gloo"
    lines = [f"rank {rank:<7}{place}" for rank, place in enumerate(places)]
    return "\n".join([*lines, f"backend     {dist.get_backend()}; data on the host goes through {host_data}"])


def _exchange() -> None:
    with group.open_world(shared_memory=True) as world:
        world.use(devices.current_gpu() or devices.CPU)
        # Large enough for the paths that gradients take.
        total = world.sum(torch.full((2**19,), world.rank + 1.0, device=world.device))
        if not (total == world.size * (world.size + 1) // 2).all():
            raise RuntimeError("The sum over the ranks is wrong.")


def _learner(ranks: int, batch: int, folder: str) -> Learner:
    torch.manual_seed(0)
    x = torch.randn(ranks * BATCH * STEPS + 3, 16)  # the last batch is uneven
    loader = DataLoader(TensorDataset(x, x[:, :4].argmax(1)), batch)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4))
    return Learner(DataBunch(loader, loader), model, torch.optim.SGD, F.cross_entropy, path=folder, silent=True)


def _outcome(learn: Learner) -> torch.Tensor:
    losses = torch.tensor([*learn.recorder.losses, *learn.recorder.val_losses])
    return torch.cat([losses, *(p.detach().flatten().cpu() for p in learn.model.parameters())])


class _Stopwatch(Callback):
    _raises_flags = False

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, **_: object) -> None:
        devices.synchronize(self.learn.device)
        self.times.append(time.perf_counter())

    def step_time(self) -> float:
        return median(later - earlier for earlier, later in zip(self.times, self.times[1:]))


class _Failed(Exception):
    """A stage failed, and has said so."""


@contextmanager
def _stage(claim: str, remedy: str, timeout: float) -> Iterator[None]:
    """Report whether a block ran through, and in time."""

    def report(cause: str) -> None:  # on any rank, as it may be the only one to know
        say(f"FAILED      {claim}\n{cause}\nremedy      {remedy}")

    def give_up() -> None:
        report(f"There was no answer in {timeout:g} s. On a slow machine, raise --timeout.")
        os._exit(1)  # nothing else ends a wait inside NCCL; ranks that were started here end with this process

    timer, began = threading.Timer(timeout, give_up), time.monotonic()
    timer.start()
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        sys.stderr.flush()
        report(f"{type(error).__name__}: {error}")
        raise _Failed from None
    finally:
        timer.cancel()
    _say(f"ok          {claim} ({time.monotonic() - began:.1f} s)")


def _say(text: str) -> None:
    try:
        first = group.rank_distrib() == 0
    except RuntimeError:  # the launcher's variables are half set
        first = True
    if first:
        say(text)

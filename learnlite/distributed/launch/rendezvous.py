"""Bring the ranks of a launch together on one key-value store."""

import importlib
import os
import socket
import sys
import time
import uuid
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .interfaces import choose_interface
from .launchers import LOOPBACK, Launch, loopback_interface

MEETING_TIMEOUT = timedelta(minutes=15)


def meet(launch: Launch) -> dist.Store:
    """A store that all ranks share, with no key left from an earlier attempt."""
    address, port = (launch.address, launch.port) if launch.address else _ask_mpi(launch)
    hosting = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    options: dict[str, Any] = {}
    try:
        if hosting and address == LOOPBACK:  # left to itself, the store listens on every interface
            options["master_listen_fd"] = socket.create_server((LOOPBACK, port)).detach()
            options["use_libuv"] = False  # in torch 2.6, the default server takes no socket
        store = dist.TCPStore(address, port, None, hosting, MEETING_TIMEOUT, wait_for_workers=False, **options)
    except (OSError, dist.DistError) as error:
        raise RuntimeError(
            f"Rank {launch.rank} could not {'listen on' if hosting else 'reach rank 0 at'} {address}:{port}: {error}. "
            "Set MASTER_ADDR to rank 0's host, and MASTER_PORT to a free port."
        ) from error
    job = dist.PrefixStore(f"learnlite/{launch.job}", store)
    attempt = dist.PrefixStore(_fresh_prefix(job, launch), job)
    if launch.one_node:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback_interface())
    else:
        choose_interface(attempt, launch.rank, launch.size, address)
    return attempt


def _fresh_prefix(store: dist.Store, launch: Launch) -> str:
    """A name that this attempt's ranks agree on. torchrun's store outlives restarts, with the dead ranks' keys."""
    own = uuid.uuid4().hex
    if launch.rank:
        store.set(f"hello/{launch.rank}", own)
        prefix = store.get(f"answer/{own}").decode()
        store.set(f"{prefix}/here/{launch.rank}", "")
        return prefix
    deadline = time.monotonic() + MEETING_TIMEOUT.total_seconds()
    absent = list(range(1, launch.size))
    while absent := [rank for rank in absent if not store.check([f"{own}/here/{rank}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"Rank(s) {absent} did not join within {MEETING_TIMEOUT}. Was the program started on every node?"
            )
        for rank in absent:
            if store.check([f"hello/{rank}"]):
                store.set(f"answer/{store.get(f'hello/{rank}').decode()}", own)
        time.sleep(0.005)
    return own


def _ask_mpi(launch: Launch) -> tuple[str, int]:
    """Rank 0's host and a free port, which MPI launchers do not put in the environment."""
    started_here = "mpi4py.MPI" not in sys.modules
    try:
        mpi: Any = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError):
        mpi = None
    if mpi is None or mpi.COMM_WORLD.size != launch.size:
        raise RuntimeError(
            f"This {launch.launcher} job spans several nodes, and MASTER_ADDR is not set. "
            "Pass it (mpirun -x MASTER_ADDR=<rank 0's host>), or install mpi4py."
        )
    with socket.socket() as probe:
        probe.bind(("", 0))
        port = launch.port if "MASTER_PORT" in os.environ else probe.getsockname()[1]
    place: tuple[str, int] = mpi.COMM_WORLD.bcast((socket.gethostname(), port))
    if started_here:  # at exit, a rank that failed would wait in this for the others
        mpi.Finalize()
    return place

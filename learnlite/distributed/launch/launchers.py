"""Read a launcher's environment variables."""

import json
import os
import re
import sys
import zlib
from dataclasses import dataclass

LOOPBACK = "127.0.0.1"


@dataclass
class Launch:
    """This process's place in a job. `address` is None where the launcher does not tell."""

    launcher: str
    rank: int
    size: int
    local_rank: int | None
    address: str | None
    port: int
    job: str = ""
    one_node: bool = False


def detect() -> Launch | None:
    """The innermost launcher, or None in a plain script. Launchers nest, so Slurm comes after those it can run."""
    for read in _torchrun, _open_mpi, _pals, _mpich, _srun, _sagemaker:
        if launch := read():
            if not 0 <= launch.rank < launch.size:
                raise RuntimeError(
                    f"The {launch.launcher} variables give rank {launch.rank} of {launch.size}; "
                    "check RANK and WORLD_SIZE, or their like."
                )
            return launch
    return None


def _torchrun() -> Launch | None:
    # SageMaker and some Slurm scripts export WORLD_SIZE for a launcher that names the rank otherwise.
    elsewhere = _any_set("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PALS_RANKID", "SLURM_STEP_NUM_TASKS", "SM_HOSTS")
    if not (_any_set("RANK") or (_any_set("WORLD_SIZE", "LOCAL_RANK") and not elsewhere)):
        return None
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    local_rank = _first_number("LOCAL_RANK")
    one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    return Launch("torchrun", rank, size, local_rank, _text("MASTER_ADDR"), _number("MASTER_PORT"), one_node=one_node)


def _open_mpi() -> Launch | None:
    if not _any_set("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"):
        return None
    rank, size, local_rank = (_number(f"OMPI_COMM_WORLD_{name}") for name in ("RANK", "SIZE", "LOCAL_RANK"))
    local_size = _first_number("OMPI_COMM_WORLD_LOCAL_SIZE")
    return _mpi("OpenMPI", rank, size, local_rank, local_size, os.environ.get("PMIX_NAMESPACE"))


def _pals() -> Launch | None:
    """Cray's mpiexec. srun sets the same variables on these machines, and another mpiexec inherits them."""
    if not _any_set("PALS_RANKID") or _any_set("SLURM_STEP_NUM_TASKS", "MPI_LOCALRANKID"):
        return None
    rank, size = _number("PALS_RANKID"), _first_number("PMI_SIZE", "WORLD_SIZE")
    local_size = _first_number("PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE")
    if size is None and rank == 0 and local_size == 1:  # as far as anyone can tell, a single process
        return None
    if size is None:
        raise RuntimeError("This mpiexec does not say how many ranks it started. Export their number as WORLD_SIZE.")
    local_rank = _first_number("PALS_LOCAL_RANKID", "PMI_LOCAL_RANK")
    return _mpi("Cray PALS", rank, size, local_rank, local_size, os.environ.get("PALS_APID"))


def _mpich() -> Launch | None:
    if not _any_set("PMI_RANK", "PMI_SIZE") or (_any_set("SLURM_STEP_NUM_TASKS") and not _any_set("MPI_LOCALRANKID")):
        return None
    local_rank = _first_number("MPI_LOCALRANKID", "PMI_LOCAL_RANK")
    local_size = _first_number("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE")
    return _mpi("MPICH", _number("PMI_RANK"), _number("PMI_SIZE"), local_rank, local_size, None)


def _mpi(name: str, rank: int, size: int, local_rank: int | None, local_size: int | None, job: str | None) -> Launch:
    one_node = size in (local_size, 1)
    hosts = _sagemaker_hosts()
    address = os.environ.get("MASTER_ADDR") or None
    if address is None and one_node:
        address = LOOPBACK
    elif address is None and hosts:
        address = hosts[0]
    if not job:  # the launcher names none, but a node's ranks have one parent
        job = str(os.getppid()) if one_node and not _any_set("MASTER_PORT") else ""
    return Launch(name, rank, size, local_rank, address, _port(zlib.crc32(job.encode())), job, one_node)


def _srun() -> Launch | None:
    # sbatch and salloc set SLURM_PROCID and SLURM_NTASKS too, for a single process.
    if not _any_set("SLURM_STEP_NUM_TASKS") or (size := _number("SLURM_STEP_NUM_TASKS")) == 1:
        return None
    job, step = _number("SLURM_JOB_ID"), _number("SLURM_STEP_ID")
    if step == 4294967290:  # salloc's interactive shell
        return None
    nodes = _text("SLURM_STEP_NODELIST")
    one_node = first_host(nodes) == nodes
    address = os.environ.get("MASTER_ADDR") or (LOOPBACK if one_node else first_host(nodes))
    ranks = _number("SLURM_PROCID"), size, _number("SLURM_LOCALID")
    return Launch("srun", *ranks, address, _port(job * 101 + step), f"{job}.{step}", one_node)


def _sagemaker() -> Launch | None:
    if len(hosts := _sagemaker_hosts()) < 2:
        return None
    if (host := _text("SM_CURRENT_HOST")) not in hosts:
        raise RuntimeError(f"SM_CURRENT_HOST is {host!r}, which is not among SM_HOSTS {hosts}.")
    port = _number("MASTER_PORT") if _any_set("MASTER_PORT") else 7777
    return Launch("SageMaker", hosts.index(host), len(hosts), 0, os.environ.get("MASTER_ADDR") or hosts[0], port)


def _sagemaker_hosts() -> list[str]:
    try:
        return sorted(json.loads(os.environ.get("SM_HOSTS") or "[]"))
    except ValueError:
        raise RuntimeError(f"SM_HOSTS must be a JSON list of host names, not {os.environ['SM_HOSTS']!r}.") from None


def first_host(nodes: str) -> str:
    """The first name in a Slurm list such as `a[01-03,07],b2`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]


def has_groups() -> bool:
    """Whether process groups work here. torch's builds for Windows lack NCCL and the default store's library."""
    return sys.platform != "win32"


def require_groups() -> None:
    """Refuse to start or join ranks where that cannot work."""
    if not has_groups():
        raise RuntimeError(
            "learnlite cannot run several ranks on Windows. Run the program under WSL 2, which can use the GPUs, "
            "or stay in one process with to_parallel() or to_distributed(0)."
        )


def loopback_interface() -> str:
    """The name of the interface that never leaves this host."""
    return "lo0" if sys.platform == "darwin" else "lo"


def _port(job: int) -> int:
    """MASTER_PORT, or else a port that depends on the job, below those the system hands out by itself."""
    return _number("MASTER_PORT") if _any_set("MASTER_PORT") else 20000 + job % 12007


def _any_set(*names: str) -> bool:
    return any(os.environ.get(name) for name in names)


def _text(name: str) -> str:
    if not _any_set(name):
        raise RuntimeError(
            f"The environment looks like a launcher's, but {name} is not set. "
            "Set it, or unset the launcher's other variables to run as a plain script."
        )
    return os.environ[name]


def _first_number(*names: str) -> int | None:
    return next((_number(name) for name in names if _any_set(name)), None)


def _number(name: str) -> int:
    if not (text := _text(name).strip()).isdecimal():
        raise RuntimeError(f"{name} must be a whole number, but is {text!r}.")
    return int(text)

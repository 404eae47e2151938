import os
import subprocess

import pytest

from learnlite import launch
from tests import gpu_run, support
from tests.support import finish, require, require_programs, run, start

# The loggers' libraries stay on this machine, also in the programs that tests start.
os.environ.update(
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="1"
)
for name in "MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID", "WANDB_RUN_ID":
    os.environ.pop(name, None)


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help="cuda runs the tests for GPUs: on this machine's, or without any on simulated ones",
    )


def pytest_configure(config):
    config.pluginmanager.register(gpu_run)


def pytest_generate_tests(metafunc):
    """The host's transport carries little for GPU ranks, so they run with one."""
    transports = ["shared-memory", "gloo"] if support.DEVICE == "cpu" else ["shared-memory"]
    ways = {
        "launched": transports,
        "everywhere": [f"{start}-{transport}" for start in ("nprocs", "launched") for transport in transports],
    }
    for fixture in ways.keys() & metafunc.fixturenames:
        metafunc.parametrize(fixture, ways[fixture], indirect=True)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def launched(request):
    """`launched(job, ranks)` runs `job(spread)` on each rank of a process group, as a launcher does."""
    shared = request.param.endswith("memory")

    def run(job, ranks=2):
        return launch(lambda: job(lambda learn, **more: learn.to_distributed(shared_memory=shared, **more)), ranks)

    return run


@pytest.fixture
def everywhere(request):
    """The same, and also with ranks that `spread(learn)` starts itself. It returns a list of results."""
    shared = request.param.endswith("memory")

    def run(job, ranks=2):
        def spread(learn, **more):
            return learn.to_distributed(nprocs=ranks, shared_memory=shared, **more)

        return [job(spread)] if request.param.startswith("nprocs") else launch(lambda: job(spread), ranks)

    return run


@pytest.fixture
def nodes():
    """`nodes(command_of)` runs a command on two nodes: network namespaces with a folder each."""
    require_programs("ip")
    names = [f"learnlite-{os.getpid()}-{node}" for node in range(2)]
    require(subprocess.run(["ip", "netns", "add", names[0]]).returncode == 0, "the right to make network namespaces")
    try:
        run("ip", "netns", "add", names[1])
        run("ip", "link", "add", "v0", "netns", names[0], "type", "veth", "peer", "name", "v0", "netns", names[1])
        for node, name in enumerate(names):
            run("ip", "-n", name, "addr", "add", f"10.77.0.{node + 1}/24", "dev", "v0")
            for link in "v0", "lo":
                run("ip", "-n", name, "link", "set", link, "up")

        def on_both(command_of, folders=("node0", "node1")):
            started = []
            for node, (name, folder) in enumerate(zip(names, folders)):
                os.makedirs(folder, exist_ok=True)
                inside = "ip", "netns", "exec", name, "env", "-C", folder
                started.append(start(*inside, *command_of(node), GLOO_SOCKET_IFNAME=None, OMP_NUM_THREADS=1))
            return [finish(process) for process in started]

        yield on_both
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "del", name], check=False)

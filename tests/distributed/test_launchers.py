"""The real launchers, on one node and two."""

import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from learnlite import (
    HistoryError,
    broadcast,
    launch,
    num_distrib,
    rank0_first,
    rank_distrib,
    read_history,
    setup_distrib,
)
from learnlite.distributed.launch import group
from learnlite.distributed.launch.launchers import Launch, detect, first_host
from tests.support import (
    close,
    finish,
    free_port,
    items,
    learner,
    plain_loop,
    require,
    require_programs,
    run,
    script,
    start,
    torchrun,
)

JOB = """
import sys
from learnlite import *
from tests.support import On, learner
note = On(train_begin=lambda learn, _: print(f"<{type(getattr(learn.world, 'transport', None)).__name__}>"))
{before}
learner(callbacks=[note]).to_distributed(cache_dir=sys.argv[1]).fit(1, 0.1)
"""


def job(before=""):
    return Path(script(JOB.replace("{before}", before))).absolute()


def check(folder, ranks=2):
    history = read_history(folder)
    assert history.run["world_size"] == ranks
    close(history.losses, plain_loop(DataLoader(items(23), 4 * ranks))[1])


def mpirun(*arguments, **environment):
    require_programs("mpirun.openmpi")
    loopback = {"OMPI_MCA_oob_tcp_if_include": "lo", "OMPI_MCA_btl_tcp_if_include": "lo"}
    options = "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"
    return run("mpirun.openmpi", *options, sys.executable, *arguments, **loopback, **environment)


def test_torchrun_with_teardown_and_a_second_setup():
    output = torchrun(job("assert setup_distrib('0') == 0 and num_distrib() == 2; teardown_distrib()"), "out")
    check("out")
    assert output.count("<SameHost>") == 2


def test_a_group_that_the_user_made():
    torchrun(job("import torch; torch.distributed.init_process_group('gloo'); assert setup_distrib() is None"), "out")
    check("out")


def test_open_mpi_inside_sbatch():
    mpirun(job(), "out", SLURM_PROCID=0, SLURM_NTASKS=2)
    check("out")


def test_open_mpi_finds_rank_0_through_mpi4py():
    spanning = (
        "import os, socket; os.environ['OMPI_COMM_WORLD_LOCAL_SIZE'] = '1'; socket.gethostname = lambda: '127.0.0.1'"
    )
    mpirun(job(spanning), "out", MPI4PY_LIBMPI="libmpi.so.40")
    check("out")


def test_a_rank_may_reach_the_last_save_after_rank_0_has_ended():
    late = """
import os, psutil
from learnlite import *
from tests.support import learner
learn, first = learner().to_distributed(), psutil.Process(broadcast(os.getpid()))
learn.fit(1, 0.1)
if rank_distrib():
    first.wait(60)
learner().load(learn.save("last"))
"""
    mpirun(script(late))


def test_mpich():
    require_programs("mpiexec.mpich")
    run("mpiexec.mpich", "-hosts", "127.0.0.1", "-iface", "lo", "-n", "2", sys.executable, job(), "out")
    check("out")


@pytest.fixture
def slurm():
    require_programs("slurmctld", "slurmd", "munged")
    require(os.geteuid() == 0, "root, to run Slurm")
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    folder.chmod(0o755)
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "AuthInfo": f"socket={folder}/munge.sock",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder,
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "node.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "NodeName": "localhost NodeAddr=127.0.0.1 CPUs=4",
        "PartitionName": "all Nodes=ALL Default=YES",
    }
    (folder / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    conf = {"SLURM_CONF": folder / "slurm.conf"}
    run("mungekey", "-c", "-k", folder / "munge.key")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    daemons = [start("munged", "-F", f"--socket={folder}/munge.sock", *files)]
    try:
        while not (folder / "munge.sock").exists():
            time.sleep(0.05)
        daemons += [start("slurmctld", "-D", "-c", **conf), start("slurmd", "-D", "-N", "localhost", **conf)]
        while run("sinfo", "-h", "-o", "%t", **conf).strip() != "idle":
            time.sleep(0.2)
        yield conf
    finally:
        for daemon in reversed(daemons):
            daemon.send_signal(signal.SIGTERM)
            daemon.wait(20)
        shutil.rmtree(folder)


def test_slurm_with_two_jobs_at_once_and_sbatch_alone(slurm):
    for step in [start("srun", "-n", "2", sys.executable, job(), name, **slurm) for name in "ab"]:
        finish(step)
    run("sbatch", "-W", "-n", "2", "--wrap", f"{sys.executable} {job()} batch", **slurm)
    for folder, ranks in ("a", 2), ("b", 2), ("batch", 1):
        check(folder, ranks)


@pytest.mark.parametrize("folders", [("node0", "node1"), ("disk", "disk")], ids=["own disks", "shared disk"])
def test_two_nodes(nodes, folders):
    torchrun_on = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=10.77.0.1"]
    path = job()
    outputs = nodes(lambda node: [*torchrun_on, f"--node-rank={node}", path, "out"], folders)
    assert all("<Transport>" in output for output in outputs)
    if folders[0] != folders[1]:
        with pytest.raises(HistoryError, match="Rank 1 is missing"):
            read_history("node0/out")
        shutil.copytree("node1/out", "node0/out", dirs_exist_ok=True)
    check(f"{folders[0]}/out")


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ("RANK=0", "WORLD_SIZE"),
        ("WORLD_SIZE=2", "RANK"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1", "MASTER_PORT"),
        ("RANK=x WORLD_SIZE=2", "RANK must be a whole number"),
        ("OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=0", "MASTER_ADDR"),
        ("PALS_RANKID=1 PALS_LOCAL_SIZE=2", "Export their number as WORLD_SIZE"),
        ("SLURM_STEP_NUM_TASKS=2", "SLURM_JOB_ID"),
        ('SM_HOSTS=["a","b"]', "SM_CURRENT_HOST"),
    ],
)
def test_a_half_set_environment_names_the_variable(monkeypatch, variables, named):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    with pytest.raises(RuntimeError, match=named):
        setup_distrib()


def test_the_innermost_launcher_wins(monkeypatch):
    def set_all(text):
        for pair in text.split():
            monkeypatch.setenv(*pair.split("="))
        return detect()

    assert set_all("SLURM_PROCID=3 SLURM_NTASKS=4 SLURM_JOB_ID=9 SLURM_LOCALID=1") is None and num_distrib() == 0
    srun = set_all("SLURM_STEP_NUM_TASKS=4 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=a[01-03,07],b2 PMI_RANK=3 PMI_SIZE=4")
    assert (srun.rank, srun.local_rank, srun.address) == (3, 1, "a01") and set_all("SLURM_STEP_ID=1").port != srun.port
    assert set_all("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1").size == 2
    assert set_all("RANK=5 WORLD_SIZE=8 MASTER_ADDR=h MASTER_PORT=1").rank == rank_distrib() == 5
    assert first_host("r[1-2]n[003,005],x") == "r1n003"


def test_rank0_first_and_broadcast():
    def download():
        time.sleep(0.2 * (rank_distrib() == 0))
        found = Path("data").exists()
        Path("data").touch()
        return found

    assert launch(lambda: (rank0_first(download), broadcast(rank_distrib() + 7)), 2) == [(False, 7), (True, 7)]


def test_one_line_says_when_the_ranks_are_not_what_was_asked(capsys):
    launch(lambda: learner().to_distributed(nprocs=3).fit(1), 2)
    assert capsys.readouterr().out.count("launcher's 2 rank(s), not the 3") == 1
    if not torch.cuda.is_available():
        with pytest.warns(UserWarning, match="CPU ranks"):
            learn = learner().to_distributed(0)
        learn.fit(1, 0.1)
        assert "one rank" in capsys.readouterr().out and not torch.distributed.is_initialized()
        check("tmp", 1)


def test_smddp_is_imported_before_it_is_asked_for():
    module = Path("smdistributed/dataparallel/torch/torch_smddp.py")
    module.parent.mkdir(parents=True)
    module.write_text(
        "import torch.distributed as d\nd.Backend.register_backend('smddp', d.ProcessGroupGloo, devices=['cpu'])"
    )
    torchrun(job("setup_distrib(backend='smddp')"), "out")
    check("out")


def test_a_missing_smddp_is_explained():
    with pytest.raises(RuntimeError, match="built for torch 2.4.*Leave the backend out"):
        group.join(Launch("test", 0, 1, 0, None, 0), torch.distributed.HashStore(), "smddp")


def test_rank_0s_name_may_be_loopback_on_its_own_host(nodes):
    path = job("import os; setup_distrib(); print(f\"<{os.environ.get('GLOO_SOCKET_IFNAME')}>\")")
    addresses = "127.0.1.1", "10.77.0.1"  # what one name resolves to on each node
    place = lambda node: [f"RANK={node}", "WORLD_SIZE=2", f"MASTER_ADDR={addresses[node]}", "MASTER_PORT=29500"]
    outputs = nodes(lambda node: ["env", *place(node), sys.executable, path, "out"], ("disk", "disk"))
    assert all("<v0>" in output for output in outputs)
    check("disk/out")


CRAY = {
    "PMI and PALS": "PMI_RANK={rank} PMI_SIZE=2 PALS_RANKID={rank} PALS_LOCAL_RANKID={rank} PALS_LOCAL_SIZE=2",
    "PMI alone": "PMI_RANK={rank} PMI_SIZE=2 PMI_LOCAL_RANK={rank} PMI_LOCAL_SIZE=2",
    "PALS alone": "PALS_RANKID={rank} PALS_LOCAL_RANKID={rank} PALS_LOCAL_SIZE=2 WORLD_SIZE=2",
}


@pytest.mark.parametrize("variables", CRAY.values(), ids=CRAY)
def test_crays_variables_are_read(monkeypatch, variables):
    for pair in variables.format(rank=1).split():
        monkeypatch.setenv(*pair.split("="))
    found = detect()
    assert (found.rank, found.size, found.local_rank, found.address) == (1, 2, 1, "127.0.0.1")


def test_a_fit_under_crays_variables():
    path, variables = job(), f"{CRAY['PMI and PALS']} PALS_APID={os.getpid()}"
    for rank in [start("env", *variables.format(rank=rank).split(), sys.executable, path, "out") for rank in range(2)]:
        finish(rank)
    check("out")

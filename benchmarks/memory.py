"""Peak resident memory of a rank, each contender in processes of its own (Linux)."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import contenders
from steps import step_time

from learnlite import launch, num_distrib, rank_distrib, setup_distrib


def peak(contender, workload):
    step_time(getattr(contenders, contender), workload, "cpu")
    megabytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    if rank_distrib() == 0:
        print(
            f"{workload:14}{contender:12}{'torchrun' if sys.argv[1:] else 'nprocs':10}{megabytes:6.0f} MB", flush=True
        )


if num_distrib():
    setup_distrib()
    peak(*sys.argv[1:])
else:
    torchrun = "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--master-port=29513", "--nproc-per-node=2"
    for workload in "small-mlp", "large-mlp", "transformer", "cnn":
        for contender in "plain_loop", "learnlite":
            subprocess.run([sys.executable, *torchrun, __file__, contender, workload], check=True)
        launch(partial(peak, "learnlite", workload), 2)

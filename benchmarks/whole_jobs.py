"""Time two real jobs on two CPU ranks, from the launcher's start to the saved result, each beside a peer."""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

HERE = Path(__file__).resolve().parent
JOBS = {
    "lora": {"learnlite": [HERE.parent / "examples/lora.py"], "Trainer": [HERE / "jobs/lora_trainer.py"]},
    "resnet": {
        "learnlite": [HERE / "jobs/resnet.py", "learnlite"],
        "Lightning": [HERE / "jobs/resnet.py", "lightning"],
    },
}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--master-port=29512"]


def seconds(command):
    with TemporaryDirectory() as folder:
        began = perf_counter()
        done = subprocess.run([*TORCHRUN, "--nproc-per-node=2", *command], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"default: all of {', '.join(JOBS)}")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for name in args.jobs or JOBS:
        ours, peer = JOBS[name]
        rounds = []
        for index in range(args.rounds):
            order = (ours, peer) if index % 2 else (peer, ours)
            rounds.append({each: seconds(JOBS[name][each]) for each in order})
        times = ", ".join(f"{each} {median(one[each] for one in rounds):.1f} s" for each in (ours, peer))
        print(f"{name}: {times}, ratio {median(one[peer] / one[ours] for one in rounds):.2f}x", flush=True)


if __name__ == "__main__":
    main()

"""Time a training step of learnlite, its peers, plain loops and the floor, interleaved in one run."""

import argparse
import io
import os
import random
import subprocess
import sys
from contextlib import redirect_stdout
from functools import partial
from statistics import median
from time import perf_counter

import contenders
import torch
import torch.distributed as dist
from workloads import WORKLOADS

from learnlite import launch, num_distrib, rank_distrib, setup_distrib
from learnlite.base.world import current_world

WARM_UP = 5


def step_time(contender, name, device_type):
    """Milliseconds from one forward pass to the next, so that every contender is timed by the same clock."""
    work, stamps = WORKLOADS[name], []
    device = torch.device("cuda", torch.cuda.current_device()) if device_type == "cuda" else torch.device("cpu")

    @torch.compiler.disable
    def stamp(*_):
        if (world := current_world()) and world.standing_in:  # the check of a loss, which takes no step
            return
        if device.type == "cuda" and len(stamps) in (WARM_UP, WARM_UP + work.steps):
            torch.cuda.synchronize()
        stamps.append(perf_counter())

    torch.manual_seed(0)
    model, data = work.model(), work.data((WARM_UP + work.steps + 1) * work.bs * max(1, num_distrib()))
    model.register_forward_pre_hook(stamp)
    contender(work, model, data, device)
    assert len(stamps) == WARM_UP + work.steps + 1, f"{contender.__name__} took {len(stamps)} steps"
    return 1000 * (stamps[-1] - stamps[WARM_UP]) / work.steps


def on_own_ranks(name, device):
    """learnlite on ranks that it starts itself, as from a notebook, while the launcher's ranks sleep."""
    result = 0
    if rank_distrib() == 0:
        with redirect_stdout(io.StringIO()):
            result = launch(partial(step_time, contenders.learnlite, name, device), num_distrib())[0]
    dist.barrier()
    return result


def compare(name, args):
    ranks = num_distrib()
    peers = [peer for peer in contenders.PEERS if not (ranks and peer is contenders.fastai) and not args.no_peers]
    others = [contenders.plain_loop, contenders.tuned_loop, contenders.floor, contenders.learnlite]
    others += [contenders.learnlite_gloo] * bool(ranks) + [contenders.learnlite_compiled] * args.compile
    timers = {each.__name__: partial(step_time, each, name, args.device) for each in peers + others}
    if ranks and os.environ["LOCAL_WORLD_SIZE"] == str(ranks):
        timers["learnlite_nprocs"] = partial(on_own_ranks, name, args.device)
    rounds = []
    for index in range(args.rounds + 1):
        rounds.append({key: timers[key]() for key in random.Random(index).sample(list(timers), len(timers))})
    del rounds[0]  # imports and caches
    times = {key: median(each[key] for each in rounds) for key in timers}
    best = min([peer.__name__ for peer in peers] or ["plain_loop"], key=times.get)
    if rank_distrib() == 0:
        print(f"\n{name}, {ranks or 1} process(es): ms per step, and the median of {best}'s time over it")
        for key, time in times.items():
            print(f"  {key:20}{time:9.3f}{median(each[best] / each[key] for each in rounds):7.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--ranks", type=int, help="default: 2, and then the small MLP in one process")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--compile", action="store_true", help='also learn.compile(mode="reduce-overhead")')
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    if num_distrib() or args.ranks == 1:
        setup_distrib(backend="gloo" if args.device == "cpu" else None)
        for name in args.workloads or WORKLOADS:
            compare(name, args)
        return
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--master-port=29511"]
    subprocess.run([*torchrun, f"--nproc-per-node={args.ranks or 2}", *sys.argv], check=True)
    if not args.ranks and not args.workloads:
        compare("small-mlp", args)


if __name__ == "__main__":
    main()

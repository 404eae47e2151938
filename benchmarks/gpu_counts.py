"""Count what a training step asks of two simulated GPUs and of the hosts, beside a plain DDP loop.

PYTHONPATH=.:benchmarks python -m tests.simcuda python benchmarks/gpu_counts.py
"""

import sys
import warnings
from collections import Counter
from dataclasses import replace
from functools import partial

import contenders
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import WORKLOADS

from learnlite import Callback, ClipGrad, launch, rank_distrib
from learnlite.distributed.comm.world import GroupWorld
from tests.simcuda.nccl import Nccl

FIRST, LAST = 4, 8  # the forward passes between which it counts
counts = Counter()


class Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        on_gpu = any(getattr(x, "is_cuda", False) for x in torch.utils._pytree.tree_leaves((args, result)))
        counts["kernels"] += on_gpu and not func.is_view and "empty" not in func.__name__
        return result


class Watching(Callback):
    def on_batch_end(self, **_):
        pass


def count_calls(owner, method, name):
    original = getattr(owner, method)
    setattr(owner, method, lambda *args, **kwargs: counts.update([name]) or original(*args, **kwargs))


def per_step(contender, work):
    seen, model = [], work.model()
    with warnings.catch_warnings(record=True, action="always") as caught, Kernels():
        syncs = lambda: sum("called a synchronizing" in str(each.message) for each in caught)  # noqa: E731
        model.register_forward_pre_hook(lambda *_: seen.append(Counter({**counts, "syncs": syncs()})))
        torch.cuda.set_sync_debug_mode("warn")
        contender(work, model, work.data((LAST + 2) * 2 * work.bs), torch.device("cuda", rank_distrib()))
        torch.cuda.set_sync_debug_mode("default")
    return {name: (seen[LAST][name] - seen[FIRST][name]) / (LAST - FIRST) for name in COLUMNS}


COLUMNS = "collectives", "kernels", "syncs", "host exchanges"
CONTENDERS = {
    "plain DDP": contenders.plain_loop,
    "tuned DDP": contenders.tuned_loop,
    "learnlite": contenders.learnlite_gloo,
    "with ClipGrad": partial(contenders.learnlite_gloo, callbacks=[ClipGrad()]),
    "with a hook": partial(contenders.learnlite_gloo, callbacks=[Watching()]),
}


def main():
    torch.distributed.Logger.set_runtime_stats_and_log = lambda _: None  # it needs a real GPU's timer
    count_calls(Nccl, "_collective", "collectives")
    count_calls(GroupWorld, "_reduce", "host exchanges")
    for name in sys.argv[1:] or ["small-mlp", "transformer"]:
        rows = {label: per_step(each, replace(WORKLOADS[name], bs=4)) for label, each in CONTENDERS.items()}
        if rank_distrib() == 0:
            print(f"\n{name:16}" + "".join(f"{column:>16}" for column in COLUMNS))
            for label, row in rows.items():
                print(f"{label:16}" + "".join(f"{value:16g}" for value in row.values()))


if __name__ == "__main__":
    launch(main, 2)

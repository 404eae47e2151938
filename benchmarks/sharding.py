"""`shard=True`: peak memory beside an unsharded fit (Linux), and step time beside a hand-written FSDP2 loop."""

import argparse
import gc
import os
import re
import tempfile
import threading
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter, process_time

import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

from learnlite import Callback, Checkpoint, DataBunch, Learner, launch, num_distrib, rank_distrib
from learnlite.base.world import current_world

WARM_UP = 3
MODELS = {"3 MB": (128, 4, 16), "50 MB": (512, 4, 16), "300 MB": (1024, 6, 8)}
"""To time: width, depth and a rank's batch size."""
TOKENS, LENGTH = 512, 32


def transformer(width, depth):
    torch.manual_seed(0)
    layer = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Embedding(TOKENS, width), *(layer() for _ in range(depth)), nn.Linear(width, TOKENS))


def text(items, length=LENGTH):
    return TensorDataset(*torch.randint(TOKENS, (2, items, length), generator=torch.Generator().manual_seed(0)))


def loss(output, target):
    return F.cross_entropy(output.flatten(0, 1), target.flatten())


def learner(model, data, bs, device, folder, **options):
    bunch = DataBunch(DataLoader(data, bs), None)
    return Learner(bunch, model, loss_func=loss, device=device, path=folder, silent=True, seed=0, **options)


def hand_written(model, data, bs, device, folder):
    mesh = init_device_mesh(device, (num_distrib(),))
    for module in *model[1:-1], model:
        fully_shard(module, mesh=mesh)
    opt = torch.optim.AdamW(model.parameters(), fused=True)
    for x, y in DataLoader(data, bs, sampler=range(rank_distrib(), len(data), num_distrib())):
        loss(model(x.to(device)), y.to(device)).backward()
        opt.step()
        opt.zero_grad()


def learnlite(model, data, bs, device, folder, **options):
    learner(model, data, bs, device, folder).to_distributed(shard=True, **options).fit(1)


CONTENDERS = {
    "hand-written FSDP2": hand_written,
    "learnlite": learnlite,
    "shared_memory=False": partial(learnlite, shared_memory=False),
}


def step_time(contender, name, args, folder):
    """Milliseconds of wall and of CPU time from one forward pass to the next, by the same clock for all."""
    (width, depth, bs), stamps = MODELS[name], []

    def stamp(*_):
        if torch.is_grad_enabled() and not getattr(current_world(), "alone", False):  # not the check of the loss
            if args.device == "cuda":
                torch.cuda.synchronize()
            stamps.append((perf_counter(), process_time()))

    model = transformer(width, depth)
    model.register_forward_pre_hook(stamp)
    contender(model, text((WARM_UP + args.steps + 1) * bs * num_distrib()), bs, args.device, folder)
    return [1000 * (last - first) / args.steps for first, last in zip(stamps[WARM_UP], stamps[-1])]


def rounds(name, args, folder):
    """Each round starts with another contender."""
    times, order = {each: [] for each in CONTENDERS}, list(CONTENDERS)
    for _ in range(args.rounds):
        for each in (order := [*order[1:], order[0]]):
            times[each].append(step_time(CONTENDERS[each], name, args, folder))
    return times


def compare_times(args, folder):
    for name in args.models:
        times = launch(partial(rounds, name, args, folder), args.ranks or 2)[0]
        for each, own in times.items():
            ratios = [mine[0] / theirs[0] for mine, theirs in zip(own, times["hand-written FSDP2"])]
            wall, cpu = map(median, zip(*own))
            spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{name:8}{each:22}{wall:8.1f} ms{cpu:8.1f} ms of CPU   {spread}", flush=True)


class GpuPeak(Callback):
    """Leaves the GPU's peak in a file, since the ranks of `nprocs` end with the fit."""

    _order = -100  # so that its `around` ends last
    changes_training = False

    @contextmanager
    def around(self, fitting):
        yield
        if self.learn.device.type == "cuda":
            (self.learn.path / f"peak-{os.getpid()}").write_text(str(torch.cuda.max_memory_allocated()))


class Save(Callback):
    changes_training = False

    def on_train_end(self, **_):
        self.learn.save("model")


def life(size, device, folder, **spread):
    """A fit. Sharded, it writes checkpoints and a saved file, and a second learner resumes it."""
    data = text(3 * (spread.get("nprocs") or num_distrib()), 4)
    learn = learner(transformer(*size), data, 1, device, folder, callbacks=[GpuPeak()])
    if not spread:
        learn.fit(1)
        return
    learn.to_distributed(**spread).fit(1, callbacks=[Checkpoint(keep=1), Save()])
    del learn
    gc.collect()
    learn = learner(transformer(*size), data, 1, device, folder, callbacks=[GpuPeak()])
    learn.to_distributed(**spread).fit(1, resume=True)


def peak(work, device):
    """The most bytes that any process started by `work(folder)` had to itself, on its GPU or in the host's memory."""
    done, most = threading.Event(), 0

    def watch():
        nonlocal most
        while not done.is_set():
            children = psutil.Process().children(recursive=True)
            for _ in range(50):
                for child in children:
                    with suppress(OSError, TypeError):
                        status = Path(f"/proc/{child.pid}/status").read_text()
                        most = max(most, 1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1]))
                done.wait(0.005)

    with tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=watch, daemon=True).start()
        work(folder)
        done.set()
        return most if device == "cpu" else max(int(path.read_text()) for path in Path(folder).glob("peak-*"))


def compare_memory(args):
    """Less that of the same work on a tiny model, which is Python's and torch's own."""
    ranks, device = args.ranks or 4, args.device
    ways = {
        "unsharded": lambda size, folder: launch(partial(life, size, device, folder), 1),
        "sharded, launcher": lambda size, folder: launch(partial(life, size, device, folder, shard=True), ranks),
        "sharded, nprocs": lambda size, folder: life(size, device, folder, shard=True, nprocs=ranks),
    }
    weights, found = 4 * sum(p.numel() for p in transformer(1024, args.depth).parameters()), []
    if psutil.virtual_memory().available < 15 * weights:  # all ranks, and the whole state on its way back
        raise SystemExit(f"This needs {15 * weights / 1e9:.0f} GB of free memory. Pass a lower --depth.")
    print(f"{weights / 1e6:.0f} MB of weights, AdamW, {ranks} ranks on {device}")
    for name, way in ways.items():
        found.append(peak(partial(way, (1024, args.depth)), device) - peak(partial(way, (8, args.depth)), device))
        print(f"{name:20}{found[-1] / 1e6:8.0f} MB{found[-1] / found[0]:6.0%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "time"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--ranks", type=int, help="by default 4 for memory, and 2 for time")
    parser.add_argument("--depth", type=int, default=20, help="for memory: blocks of 50 MB")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="for time")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    if arguments.what == "memory":
        compare_memory(arguments)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare_times(arguments, scratch)

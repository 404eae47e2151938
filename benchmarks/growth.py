"""What grows with the size of a job, and what does not (Linux). Each row runs in a process of its own.

`python benchmarks/growth.py [ROW …]`; the row `imports` needs transformers.
"""

import os
import re
import subprocess
import sys
import threading
import time
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from learnlite import Callback, Checkpoint, DataBunch, Learner, WholeSet, own_share
from learnlite.base.memory import release_freed_memory

sys.path.append(str(Path(__file__).parents[1]))
from tests.distributed.mirrored import mirrored

MB = 1e6


def noise(items):
    return TensorDataset(torch.randn(items, 4), torch.randint(3, (items,)))


def learner(train_dl=None, valid_dl=None, model=None, **options):
    data = DataBunch(DataLoader(noise(16), 4) if train_dl is None else train_dl, valid_dl)
    return Learner(data, model or nn.Linear(4, 3), loss_func=F.cross_entropy, silent=True, **options)


def seconds(fn, clock=time.perf_counter):
    began = clock()
    fn()
    return clock() - began


def later_calls(learn, repeats=5):
    """The seconds of the first fit on two ranks, and the median of those after it."""
    learn.to_distributed(nprocs=2)
    first, *later = (seconds(lambda: learn.fit(1)) for _ in range(1 + repeats))
    return first, median(later)


def status(pid, field):
    """A size from the process's status, in bytes."""
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def memory_in_use(pids):
    """What the processes have written to, with the memory files that carry work to the ranks and back."""
    files = [file.stat() for file in Path("/proc/self/fd").iterdir() if "memfd" in os.path.realpath(file)]
    return sum(status(pid, "RssAnon") for pid in pids) + sum({file.st_ino: file.st_size for file in files}.values())


def peak_memory(fn):
    """The highest sum over this process and all below it while `fn` runs, by sampling."""
    peaks, done = [], threading.Event()

    def sample():
        while not done.wait(0.002):
            with suppress(OSError, psutil.Error):  # a process has ended, or a file was closed
                below = psutil.Process().children(recursive=True)
                peaks.append(memory_in_use([os.getpid(), *(each.pid for each in below)]))

    (sampler := threading.Thread(target=sample)).start()
    fn()
    done.set()
    sampler.join()
    return max(peaks)


def checkpoint():
    for steps in 2_000, 20_000:
        learner([noise(2)[:]] * (steps // 10), path=str(steps), callbacks=[Checkpoint(keep=1)]).fit(10, 0.0)
        size = max(file.stat().st_size for file in Path(str(steps)).rglob("*.pth"))
        print(f"a checkpoint after {steps:,} steps of one process: {size / 1e3:.0f} kB")


class PeakGrowth(Callback):
    """The sum of the ranks' own peaks in a pass, which sampling could miss."""

    def on_validate_begin(self, **_):
        self.start = status("self", "VmHWM")

    def on_validate_end(self, **_):
        self.total = self.learn.world.sum(status("self", "VmHWM") - self.start)


def predictions():
    """Beyond the same call on few items, which is what the processes need to start."""
    learn = learner(model=nn.Linear(4, 5000), metrics=[WholeSet(lambda outputs, targets: outputs[0, 0])])
    learn.callbacks.append(growth := PeakGrowth())
    few, many = DataLoader(noise(96), 16), DataLoader(noise(10_000), 16)
    learn.get_preds(few)
    start = status("self", "VmHWM")
    learn.get_preds(many)
    local = status("self", "VmHWM") - start
    print(f"get_preds on 200 MB of outputs, in one process: {local / MB:.0f} MB")
    learn.to_distributed(nprocs=6).validate(few)
    for name, call in ("get_preds", learn.get_preds), ("WholeSet", learn.validate):
        release_freed_memory()
        start = peak_memory(partial(call, few))
        extra = max(peak_memory(partial(call, many)) - start, growth.total)
        print(f"{name} on the same, six ranks: {extra / MB:.0f} MB in all ({extra / local:.1f}x)")


def sending():
    series = np.zeros(2**20, np.float32)
    _, plain = later_calls(learn := learner())
    loads = {
        "a sliding-window view of 4 MB": lambda: np.lib.stride_tricks.sliding_window_view(series, 256),
        "100,000 small tensors": lambda: [torch.randn(4) for _ in range(100_000)],
        "2 million strings in a list": lambda: [f"images/{i}.jpg" for i in range(2_000_000)],
        "2 million strings in an array": lambda: np.array([f"images/{i}.jpg" for i in range(2_000_000)], bytes),
    }
    for name, make in loads.items():
        learn.data.train_ds.extra = None
        before = peak_memory(lambda: learn.fit(1)) - memory_in_use([os.getpid()])
        learn.data.train_ds.extra = make()
        held = memory_in_use([os.getpid()])
        extra = peak_memory(lambda: learn.fit(1)) - held - before
        print(f"{name}, to two ranks: {later_calls(learn, 2)[1] - plain:+.2f} s a call, {extra / MB:+.0f} MB in all")


def load():
    times = {}
    for tensors in 1250, 5000:
        learn = learner(model=nn.Sequential(*[nn.Linear(4, 4) for _ in range(tensors // 2)]))
        learn.fit(1)
        learn.save("wide")
        times[tensors] = min(seconds(lambda learn=learn: learn.load("wide"), time.process_time) for _ in range(3))
    print(f"load of 5,000 tensors: {times[5000]:.2f} s of CPU, {times[5000] / times[1250]:.1f}x that of 1,250")


def imports():
    _, plain = later_calls(learner())
    print(f"a call on two ranks, plain model: {plain:.2f} s")
    from transformers import GPT2Config, GPT2Model

    class WithGPT2(nn.Linear):
        """It holds a frozen transformer and never runs it, so that only the call's own cost counts."""

        def __init__(self, **sizes):
            super().__init__(4, 3)
            self.body = GPT2Model(GPT2Config(**sizes)).requires_grad_(False)

    for name, sizes in ("a tiny GPT-2", {"n_layer": 1, "n_head": 1, "n_embd": 4}), ("a frozen GPT-2 of 500 MB", {}):
        first, later = later_calls(learner(model=WithGPT2(**sizes)))
        print(f"the same with {name}: {first:.2f} s at first, then {later:.2f} s ({later / plain:.1f}x)")


class Slow(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        for item in noise(self.items):
            time.sleep(0.004)
            yield item


def stream():
    shared, own = DataLoader(Slow(400), 4), own_share(lambda rank, size: DataLoader(Slow(400 // size), 4))
    for name, loader in ("read by both", shared), ("with own_share(fn)", own):
        print(f"a slow stream on two ranks, {name}: {later_calls(learner(loader), 1)[1]:.2f} s")


class StepCost(Callback):
    """CPU time and messages per step, once the fit has settled."""

    def on_batch_end(self, iteration, **_):
        now = np.array([time.process_time(), self.learn.world.transport.group.messages])
        if iteration == 50:
            self.start = now
        elif iteration > 50:
            self.cost = (now - self.start) / (iteration - 50)


def ranks():
    """One rank's own work. A real step adds the network's latency per message, and the sum of the gradients."""
    for size in 2, 16, 256, 1024:
        loader = DataLoader(noise(2 * 550 * size), 2)
        with mirrored(learner(loader, callbacks=[step := StepCost()]), size) as learn:
            learn.fit(1)
        cpu, messages = step.cost
        print(f"a step on {size} ranks, stubbed transport: {cpu * 1e6:.0f} µs of CPU, {messages:.0f} host messages")


ROWS = {row.__name__: row for row in (checkpoint, predictions, sending, load, imports, stream, ranks)}

if len(sys.argv) == 2:
    with TemporaryDirectory() as folder, chdir(folder):
        ROWS[sys.argv[1]]()
else:
    for row in sys.argv[1:] or ROWS:
        subprocess.run([sys.executable, __file__, row], check=True)

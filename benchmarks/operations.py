"""Time everything around the training step, at a usual size and at ten times it, through each interface."""

import os
import subprocess
import sys
import time
from contextlib import chdir
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from workloads import mlp, noise

from learnlite import Checkpoint, DataBunch, Learner, accuracy, plot_metrics, rank_distrib, read_metrics
from learnlite.history.files import TIMINGS
from learnlite.history.write import RankWriter, claimed

HERE = Path(__file__).parent


def report(name, *jobs, repeats=5):
    """Median seconds of each job, interleaved, after one unmeasured call."""
    rounds = []
    for _ in range(repeats + 1):
        rounds.append([])
        for job in jobs:
            began = time.perf_counter()
            job()
            rounds[-1].append(time.perf_counter() - began)
    if rank_distrib() == 0:
        print(f"  {name:46}", *(f"{median(times):8.3f}" for times in zip(*rounds[1:])), flush=True)


def make(items, width=128, spread=lambda learn: learn):
    torch.manual_seed(0)
    data = noise(784)(items)
    bunch = DataBunch.create(data, data, bs=64)
    return spread(Learner(bunch, mlp(784, width, 10), loss_func=F.cross_entropy, metrics=[accuracy], silent=True))


def operations(spread):
    sizes = [make(n, spread=spread) for n in (10_000, 100_000)]
    report("validate, 10k and 100k items", *(learn.validate for learn in sizes))
    report("get_preds, 10k and 100k items", *(learn.get_preds for learn in sizes))
    report("lr_find, 10k and 100k items", *(learn.lr_find for learn in sizes))
    report("one-step fit", partial(make(128, spread=spread).fit, 1))
    models = [make(128, width, spread) for width in (1_570, 15_700)]
    for learn in models:
        learn.model_dir = f"models-{len(learn.model[0].bias)}"
        learn.fit(1, callbacks=[Checkpoint()])

    def resume(learn):
        learn.bookkeeping.fits_done = 0
        learn.fit(1, resume="run-001")  # by name, as the learner does not hold the run's initial weights

    report("save, 5 and 50 MB with AdamW state", *(partial(learn.save, "model") for learn in models))
    report("resume, 5 and 50 MB with AdamW state", *(partial(resume, learn) for learn in models))


@torch.no_grad()
def plain_predictions(learn):
    return torch.cat([learn.model(x) for x, _ in DataLoader(learn.data.valid_ds, 64)])


def plain_save(learn):
    with open("plain.pth", "wb") as file:
        torch.save({"model": learn.model.state_dict(), "opt": learn.opt.state_dict()}, file)


def write_history(batches, epochs):
    run = {"run_id": "bench", "world_size": 2, "names": ["valid_loss"], "status": "finished"}
    with claimed(folder := Path(f"history-{batches}").absolute(), run):
        for rank in range(2):
            timings = np.repeat(np.arange(1, epochs + 1) * batches // epochs, len(TIMINGS))
            tables = dict.fromkeys(["losses", "weights", "lrs"], np.random.rand(batches))
            tables |= dict.fromkeys(["metrics", "metric_weights"], np.random.rand(epochs))
            RankWriter(folder, run, rank).write(tables | {"timings": timings}, "finished")
    return folder


def save_plot(folder):
    plot_metrics(folder).savefig("plot.png")


def python(*arguments):
    return lambda: subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)


def in_notebook():
    import nbclient
    import nbformat

    code = f"import sys; sys.path.append({str(HERE)!r}); import operations as o; o.operations(o.on_two_ranks)"
    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]))
    print("".join(output.get("text", "") for output in notebook.cells[0].outputs), end="")


def on_two_ranks(learn):
    return learn.to_distributed(nprocs=2)


def main():
    print("Seconds. Plain PyTorch, one process:")
    report("predict, 10k and 100k items", *(partial(plain_predictions, make(n)) for n in (10_000, 100_000)))
    models = [make(128, width) for width in (1_570, 15_700)]
    for learn in models:
        learn.fit(1)
    report("torch.save, 5 and 50 MB with AdamW state", *(partial(plain_save, learn) for learn in models))
    print("One process:")
    operations(lambda learn: learn)
    print("Script, nprocs=2:")
    began = time.perf_counter()
    make(128, spread=on_two_ranks).fit(1)
    print(f"  {'first one-step fit, straight after the call':46} {time.perf_counter() - began:8.3f}")
    operations(on_two_ranks)
    large = [make(128, width, on_two_ranks) for width in (15_700, 157_000)]
    report("send and return 50 and 500 MB (no epoch)", *(partial(learn.fit, 0) for learn in large), repeats=3)
    print("Notebook, nprocs=2:")
    in_notebook()
    print("torchrun, 2 ranks:", flush=True)
    torchrun = "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--master-port=29512", "--nproc-per-node=2"
    subprocess.run([sys.executable, *torchrun, __file__], check=True, env={**os.environ, "OMP_NUM_THREADS": "1"})
    print("History of 2 ranks, 1M and 10M batches:")
    folders = write_history(10**6, 100), write_history(10**7, 1000)
    report("read_metrics", *(partial(read_metrics, folder) for folder in folders))
    report("plot_metrics, saved", *(partial(save_plot, folder) for folder in folders))
    report("learnlite show (2 batches first)", *(python("-m", "learnlite", "show", x) for x in ("tmp", *folders)))
    imports = "from learnlite import read_metrics", "from learnlite import Learner", "import torch"
    report("import read_metrics, Learner, torch alone", *(python("-c", line) for line in imports))


if __name__ == "__main__":
    if "RANK" in os.environ:
        operations(on_two_ranks)
    else:
        with TemporaryDirectory() as scratch, chdir(scratch):
            main()

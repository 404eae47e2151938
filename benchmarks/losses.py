"""Time a training step with each way of merging a loss, beside a plain DDP loop, which merges none of them."""

import argparse
import random
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
import torch.nn.functional as F
from contenders import loader
from steps import step_time
from torch.nn.parallel import DistributedDataParallel

from learnlite import DataBunch, Learner, gather_batch, launch


def two_terms(output, target):
    return F.cross_entropy(output, target, ignore_index=0) + 0.1 * output.square().sum() / len(target)


def of_batch(loss):
    return {"compute_loss": lambda model, batch: loss(model(batch[0]), batch[1])}


LOSSES = {
    "torch's loss": {"loss_func": F.cross_entropy},
    "torch's loss in compute_loss": of_batch(F.cross_entropy),
    "two terms, gathered": {"loss_func": two_terms},
    "two terms, traced": of_batch(two_terms),
    "two terms, gather_batch": of_batch(lambda *both: two_terms(*gather_batch(both))),
}


def learnlite(options, shared_memory, work, model, data, device):
    with TemporaryDirectory() as folder:
        learn = Learner(DataBunch(loader(work, data)), model, path=folder, device=device, silent=True, **options)
        learn.to_distributed(shared_memory=shared_memory).fit(1)


def plain_ddp(work, model, data, device):
    wrapped, opt = DistributedDataParallel(model), torch.optim.AdamW(model.parameters())
    for x, y in loader(work, data, sharded=True):
        two_terms(wrapped(x), y).backward()
        opt.step()
        opt.zero_grad()


def measure(workload, rounds):
    """Milliseconds per step, and seconds for the whole fit, which has the first checks in it."""
    contenders = {("plain DDP, two terms", False): plain_ddp}
    for name, options in LOSSES.items():
        contenders.update({(name, shared): partial(learnlite, options, shared) for shared in (True, False)})
    times = {key: [] for key in contenders}
    for index in range(rounds + 1):
        for key in random.Random(index).sample(list(contenders), len(contenders)):
            began = perf_counter()
            step = step_time(contenders[key], workload, "cpu")
            times[key].append((step, perf_counter() - began))
    return {key: [median(column) for column in zip(*values[1:])] for key, values in times.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["small-mlp", "transformer"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for workload in args.workloads:
        print(f"\n{workload}, two ranks: ms per step, and s per fit")
        for (name, shared), (step, whole) in launch(partial(measure, workload, args.rounds), 2)[0].items():
            print(f"  {name:32}{'shared memory' if shared else 'gloo':15}{step:8.2f}{whole:8.2f}")

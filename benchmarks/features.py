"""Time a whole fit on two ranks with each feature, on the small MLP and on one ten times as wide."""

import argparse
import random
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import torch.nn.functional as F
from torch.utils.data import DataLoader
from workloads import mlp, noise

from learnlite import (
    EMA,
    Accumulate,
    Callback,
    Checkpoint,
    ClipGrad,
    DataBunch,
    Learner,
    MixUp,
    SaveBest,
    TensorBoard,
    accuracy,
    broadcast,
    launch,
    log,
)

STEPS, BATCH_SIZE, WIDTHS = 300, 64, (128, 1280)


class Logging(Callback):
    def on_batch_end(self, last_loss, **_):
        log("loss again", last_loss)


def two_terms(output, target):
    return {"fit": F.cross_entropy(output, target), "size": 0.1 * output.square().mean()}


def errors(output, target):
    wrong = output.argmax(1) != target
    return {"errors": wrong.sum(), "share": wrong.float().mean()}


def features():
    """For each, what goes to the learner and what to the fit."""
    return {
        "none": ({}, {}),
        "validate_every=100": ({}, {"validate_every": 100}),
        "a dict metric": ({"metrics": [errors]}, {}),
        "a dict loss": ({"loss_func": two_terms}, {}),
        "a callback that logs": ({}, {"callbacks": Logging()}),
        "TensorBoard": ({}, {"callbacks": TensorBoard()}),
        "ClipGrad": ({}, {"callbacks": ClipGrad()}),
        "Accumulate(4)": ({}, {"callbacks": Accumulate(4)}),
        "EMA": ({}, {"callbacks": EMA()}),
        "MixUp": ({}, {"callbacks": MixUp()}),
        "wd_bn_bias=False": ({"wd_bn_bias": False}, {}),
        "Checkpoint(100), SaveBest": ({}, {"callbacks": [Checkpoint(100), SaveBest()]}),
    }


def seconds(name, width, data):
    of_learner, of_fit = features()[name]
    with TemporaryDirectory() as folder:
        options = {"loss_func": F.cross_entropy, "metrics": [accuracy], "path": broadcast(folder), **of_learner}
        learn = Learner(data, mlp(784, width, 10), silent=True, **options).to_distributed()
        began = perf_counter()
        learn.fit(1, **of_fit)
        return perf_counter() - began


def measure(width, rounds):
    data = DataBunch(*(DataLoader(noise(784)(2 * BATCH_SIZE * n), BATCH_SIZE) for n in (STEPS, STEPS // 10)))
    names = list(features())
    times = [
        {name: seconds(name, width, data) for name in random.Random(index).sample(names, len(names))}
        for index in range(rounds + 1)
    ][1:]
    return {name: (median(t[name] for t in times), median(t[name] / t["none"] for t in times)) for name in names}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    sizes = [launch(partial(measure, width, args.rounds), 2)[0] for width in WIDTHS]
    print(f"{STEPS} steps and a validation: seconds, and the median ratio to a fit without the feature")
    for name in sizes[0]:
        print(f"  {name:28}" + "".join("{:8.3f}{:7.2f}x".format(*size[name]) for size in sizes))

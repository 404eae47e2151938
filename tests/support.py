"""Small models and data, and the plain PyTorch loop that learnlite is compared with."""

import os
import shutil
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learnlite import Callback, DataBunch, Learner

ROOT = Path(__file__).parents[1]
DEVICE = os.environ.get("LEARNLITE_TEST_DEVICE", "cpu")
"""Where `learner` trains: what `pytest --device` says, in the programs that tests start too."""
SGD = partial(torch.optim.SGD, momentum=0.9)
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]


def items(n, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(n, 4, generator=generator).double(), torch.randint(3, (n,), generator=generator))


def net(*middle, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), *middle, nn.Tanh(), nn.Linear(5, 3)).double()


def learner(train=23, valid=7, bs=4, model=None, **options):
    """A learner on unshuffled data. `train` and `valid` are sizes, datasets or loaders."""

    def loader(data, seed):
        data = items(data, seed) if isinstance(data, int) else data
        return DataLoader(data, bs) if isinstance(data, torch.utils.data.Dataset) else data

    options = {"opt_func": SGD, "loss_func": F.cross_entropy, "silent": True, "seed": 1, "device": DEVICE, **options}
    return Learner(DataBunch(loader(train, 0), loader(valid, 1)), net() if model is None else model, **options)


def plain_loop(batches, model=None, epochs=1, lr=0.1, opt_func=SGD, loss_func=F.cross_entropy, before_step=None):
    """Returns the model and its losses."""
    model = net() if model is None else model
    opt, losses = opt_func(model.parameters(), lr=lr), []
    for _ in range(epochs):
        for x, y in batches:
            if before_step:
                before_step(model, opt, len(losses))
            loss = loss_func(model(x), y)
            opt.zero_grad()
            loss.backward()
            opt.step()
            losses.append(loss.item())
    return model, losses


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()]).cpu()


def close(actual, expected, tolerance=1e-9):
    actual, expected = (weights(x) if isinstance(x, nn.Module) else x for x in (actual, expected))
    actual, expected = (x.cpu() if isinstance(x, torch.Tensor) else x for x in (actual, expected))
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


class On(Callback):
    """A callback from lambdas: `On(batch_end=lambda learn, state: …)`, on one rank or all.

    A lambda's result counts as changes only if it is a dict.
    """

    def __init__(self, rank=None, **hooks):
        self.rank = rank
        for event, hook in hooks.items():
            setattr(self, f"on_{event}", partial(self._call, hook))

    def _call(self, hook, **_):
        if self.rank not in (None, self.learn.world.rank):
            return None
        result = hook(self.learn, self.learn.state)
        return result if isinstance(result, dict) else None


class Seen(Callback):
    """Collects all ranks' real training batches, step by step."""

    def __init__(self):
        self.steps = []

    def on_batch_begin(self, train, stand_in, last_input, last_target, **_):
        if train:
            ranks = self.learn.world.gather(None if stand_in else (last_input, last_target))
            self.steps.append([batch for batch in ranks if batch is not None])

    def global_batches(self):
        return [tuple(torch.cat(column).cpu() for column in zip(*step)) for step in self.steps]


def raising(error):
    raise error


def require(available, what):
    """Skip without something optional; CI, which installs it all, fails instead."""
    if not available:
        (pytest.fail if os.environ.get("LEARNLITE_REQUIRE_ALL") else pytest.skip)(f"needs {what}")


def require_programs(*names):
    require(all(map(shutil.which, names)), " and ".join(names))


def start(*command, **environment):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", **environment}
    environment = {name: str(value) for name, value in environment.items() if value is not None}
    return subprocess.Popen(
        list(map(str, command)), env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process, ok=True, timeout=200):
    """A started process's output. It and its children are ended if it takes too long."""
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        if process.poll() is None:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()
    assert (process.returncode == 0) == ok, output
    return output


def run(*command, ok=True, **environment):
    return finish(start(*command, **environment), ok)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def torchrun(*arguments, **options):
    return run(*TORCHRUN, f"--master-port={free_port()}", *arguments, **options)


def script(text, name="job.py"):
    Path(name).write_text(text)
    return name

"""Apple's GPUs and Windows, as far as their limits can be imitated here."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from learnlite import launch, read_metrics, setup_distrib
from learnlite.cli import main
from learnlite.distributed.launch import launchers
from tests import support
from tests.gpus import require_simulator
from tests.support import close, items, learner, plain_loop, run, script

ON_A_GPU_LIKE_MPS = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from learnlite import Accumulate, accuracy, launch, perplexity
from tests.support import close, items, learner, net, plain_loop

x, y = items(23).tensors
data = TensorDataset(x.float(), y)

def trained(spread, *middle, **options):
    model = net(*middle).float().cuda()
    torch.seed()
    learn = spread(learner(data, data, model=model, device=None, metrics=[accuracy, perplexity], **options))
    learn.fit(1, 0.1)
    assert learn.device.type == "cuda" and all(p.is_cuda for p in model.parameters())
    return model.cpu()

expected = plain_loop(DataLoader(data, 8), net().float())[0]
close(trained(lambda learn: learn.to_distributed(), callbacks=[Accumulate(2)]), expected, 1e-6)
close(trained(lambda learn: learn.to_distributed(nprocs=2)), expected, 1e-6)
close(launch(lambda: trained(lambda learn: learn.to_distributed()), 2)[1], expected, 1e-6)
close(*(trained(lambda learn: learn, nn.Dropout()) for _ in range(2)), 0)
assert learner(device=None).device.type == "cpu"
"""


@pytest.mark.gpu
def test_a_model_on_a_gpu_like_mps_is_seeded_and_stays_there():
    require_simulator()
    run(sys.executable, script(ON_A_GPU_LIKE_MPS), SIMCUDA_LIKE_MPS=1, SIMCUDA_GPUS=1)


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(launchers, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *_, **__: pytest.fail("a group was made"))
    monkeypatch.setattr("learnlite.workers.pool.start_rank", lambda *_: pytest.fail("a rank was started"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: int(support.DEVICE == "cuda"))


@pytest.mark.any_device
@pytest.mark.parametrize("options", [{}, {"nprocs": 1}])
def test_on_windows_a_world_of_one_trains_and_writes_its_history(windows, options):
    learn = learner().to_distributed(**options)
    learn.fit(1, 0.1)
    model, losses = plain_loop(DataLoader(items(23), 4))
    close(learn.model, model)
    close(read_metrics("tmp")[0], losses)


@pytest.mark.parametrize("start", [lambda: learner().to_distributed(nprocs=2), lambda: launch(print, 2)])
def test_on_windows_starting_ranks_is_refused_at_once(windows, start):
    with pytest.raises(RuntimeError, match="Windows.*WSL"):
        start()


@pytest.mark.parametrize("join", [setup_distrib, lambda: learner().to_distributed()])
def test_on_windows_a_launchers_ranks_are_refused_at_once(windows, monkeypatch, join):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match="Windows.*WSL"):
        join()


def test_on_windows_check_tries_one_process(windows, capsys):
    assert main(["check"]) == 0
    assert "on 1 rank(s)" in capsys.readouterr().out

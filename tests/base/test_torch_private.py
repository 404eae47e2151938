"""Each private torch interface still does what the package relies on."""

import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from learnlite import launch
from learnlite.base import torch_private as private
from tests.support import close, items, net, run, weights


def test_the_reducer_exchanges_only_while_armed_and_attached():
    def job(rank):
        model = nn.Linear(1, 1, bias=False)
        wrapper, seen = DistributedDataParallel(model), []
        for prepare in [], [private.arm_reducer], [private.arm_reducer, private.release_reducer]:
            for each in prepare:
                each(wrapper)
            model.weight.grad = None
            model(torch.full((1,), float(rank))).backward()
            seen.append(model.weight.grad.item())
        with private.inside_ddp_forward(wrapper):
            assert DistributedDataParallel._get_active_ddp_module() is wrapper
        wrapper.register_comm_hook("state", hook := lambda state, bucket: None)
        private.default_store().set(f"key {rank}", "value")
        return seen, private.comm_hooks(wrapper) == [(hook, "state")], private.default_store().get("key 0")

    assert launch(job, 2) == [([rank, 0.5, rank], True, b"value") for rank in range(2)]


def test_one_rank_can_wrap_alone():
    def job(rank):
        return weights(private.wrap_alone(DistributedDataParallel, net(seed=1))) if rank else None

    close(launch(job, 2)[1], net(seed=1), 0)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_direct_adam_step_is_torchs_to_the_bit_and_yields_to_hooks(kind):
    models = net(), net()
    ours, theirs = (kind(model.parameters(), 0.1, weight_decay=0.1, fused=True) for model in models)
    for step in range(3):
        for model in models:
            model(items(4).tensors[0]).sum().backward()
        assert private.fused_adam_step(ours) == (step > 0)
        for opt in [theirs] if step else [ours, theirs]:
            opt.step()
    close(*models, 0)
    ours.register_step_post_hook(lambda *_: None)
    assert not private.fused_adam_step(ours)


def test_buffers_and_norms():
    norm = nn.InstanceNorm1d(2, track_running_stats=True)
    norm.register_buffer("cache", torch.zeros(7), persistent=False)
    assert [b.numel() for b in private.persistent_buffers(norm)] == [2, 2, 1]
    assert isinstance(norm, private.RunningNorm) and not isinstance(norm, private.BatchNorm)
    assert isinstance(nn.BatchNorm3d(1), private.BatchNorm)


def test_loader_workers_stop():
    reading = iter(DataLoader(range(9), num_workers=1))
    private.stop_loader_workers(reading)
    assert not reading._workers[0].is_alive()


def test_compiling_is_undone():
    model, graphs = net(), []
    with private.compiled(model, {"backend": lambda graph, _: graphs.append(graph) or graph}):
        assert private.is_compiled(model)
        model(items(2).tensors[0])
    assert len(graphs) == 1 and not private.is_compiled(model)


def test_importing_the_learner_leaves_the_compiler_alone():
    program = f"import sys, learnlite.learner; print({private.PRELOADED!r} in sys.modules)"
    assert run(sys.executable, "-c", program).split() == ["False"]


def test_the_preloaded_module_is_all_that_an_optimizer_imports():
    def job():
        before = len(sys.modules)
        torch.optim.AdamW(nn.Linear(1, 1).parameters())
        return private.PRELOADED in sys.modules and len(sys.modules) - before < 50

    assert launch(job, 1) == [True]

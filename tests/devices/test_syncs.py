"""The host does not wait for the GPU, and pins no more than it sends."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset

from learnlite import EMA, Accumulate, ClipGrad, MixUp, accuracy, log
from learnlite.base.device import move
from tests.gpus import StepSyncs, require_gpus
from tests.support import close, items, learner, net

pytestmark = pytest.mark.gpu
WAYS = {
    "local": lambda learn: learn,
    "two ranks": lambda learn: learn.to_distributed([0, 1]),
    "to_parallel": lambda learn: learn.to_parallel([0, 1]),
}


def step_syncs(prepare, *callbacks, length=None, **options):
    require_gpus(2)
    x, y = items(80).tensors
    options = {"model": net().float(), "opt_func": torch.optim.AdamW, "metrics": [accuracy], **options}
    learn = prepare(learner(TensorDataset(x.float(), y), None, **options))
    learn.fit_one_cycle(**(length or {"epochs": 1}), callbacks=[*callbacks, syncs := StepSyncs(5)])
    return syncs.places


@pytest.mark.parametrize("way", WAYS)
def test_a_default_step_makes_no_host_sync(way):
    assert not any(step_syncs(WAYS[way]))


def test_nor_do_bf16_clipping_accumulation_batchnorm_and_a_counted_loss():
    options = {"model": net(nn.BatchNorm1d(5)).float(), "loss_func": nn.CrossEntropyLoss(torch.ones(3), ignore_index=0)}
    prepare = lambda learn: learn.to_bf16().to_distributed([0, 1], sync_bn=True)
    assert step_syncs(prepare, ClipGrad(1.0), Accumulate(2), **options) == [[], []]


def test_nor_does_an_average_of_the_weights():
    assert step_syncs(WAYS["two ranks"], EMA(), model=net(nn.BatchNorm1d(5)).float()) == [[], []]


@pytest.mark.parametrize("loss_func", [nn.CrossEntropyLoss(torch.ones(3)), lambda o, t: F.cross_entropy(o, t) * 2])
def test_nor_does_mixup(loss_func):
    assert step_syncs(WAYS["two ranks"], MixUp(), loss_func=loss_func) == [[], []]


def logging_loss(output, target):
    log("hits", (output.argmax(1) == target).float().mean())
    return F.cross_entropy(output, target)


def dict_loss(output, target):
    return {"fit": F.cross_entropy(output, target), "size": output.square().mean()}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("loss_func", [logging_loss, dict_loss])
def test_nor_do_logged_values_in_a_fit_by_steps_that_spares_biases(loss_func, way):
    length = {"steps": 10, "validate_every": 10}
    assert not any(step_syncs(WAYS[way], length=length, loss_func=loss_func, wd=0.1, wd_bn_bias=False))


def test_fp16_makes_one_host_sync_a_step():
    assert list(map(len, step_syncs(lambda learn: learn.to_fp16().to_distributed([0, 1])))) == [1, 1]


def test_a_sync_in_the_users_code_is_seen():
    places = step_syncs(WAYS["local"], loss_func=lambda o, t: F.cross_entropy(o, t) * bool(o.sum() != 0))
    assert len(places[0]) == 1


@pytest.mark.parametrize(
    "part", [lambda x: x[:, :2], lambda x: x[3:5], lambda x: x[0].expand(2, -1)], ids=["columns", "rows", "expanded"]
)
def test_a_slice_pins_its_own_size(part):
    pinned = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.to and args[0].is_pinned():
                pinned.append(args[0].untyped_storage().nbytes())
            return func(*args, **kwargs or {})

    piece = part(torch.randn(500, 500))
    with Watch():
        moved = move(piece, torch.device("cuda"))
    close(moved, piece, 0)
    assert pinned == [piece.nbytes]

"""Fits on GPUs equal a plain loop on the CPU."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learnlite import accuracy, launch
from tests.gpus import opened_gpus, require_gpus
from tests.support import On, close, items, learner, net, plain_loop

pytestmark = pytest.mark.gpu


def trained(spread, **options):
    learn = spread(learner(device="cuda", metrics=[accuracy], **options))
    learn.fit(2, 0.1)
    return learn.model.cpu()


def expected(bs, model=None, n=23):
    return plain_loop(DataLoader(items(n), bs), model, 2)[0]


def test_nccl_with_one_rank():
    backends = []
    look = On(train_begin=lambda *_: backends.append(torch.distributed.get_backend()))
    close(trained(lambda learn: learn.to_distributed(0), callbacks=[look]), expected(4))
    assert backends == ["nccl"]


def test_two_gloo_ranks_on_one_card_after_cuda_was_used():
    close(trained(lambda learn: learn), expected(4))
    close(trained(lambda learn: learn.to_distributed([0, 0])), expected(8))


@pytest.mark.parametrize("n", [23, 19], ids=["uneven", "stand-in"])
def test_sync_bn_equals_one_process(n):
    model = trained(lambda learn: learn.to_distributed([0, 0], sync_bn=True), train=n, model=net(nn.BatchNorm1d(5)))
    close(model, expected(8, net(nn.BatchNorm1d(5)), n), 1e-6)
    assert type(model[1]) is nn.BatchNorm1d


def test_sync_bn_in_bf16_with_an_idle_rank_equals_one_process():
    require_gpus(2)
    x, y = items(17).tensors  # the last item leaves rank 1 idle

    def model_after(spread, bs):
        loader = DataLoader(TensorDataset(x.float().view(17, 1, 4).expand(17, 3, 4), y), bs)
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(3), nn.Flatten(), nn.Linear(12, 3))
        return trained(lambda learn: spread(learn.to_bf16()), train=list(loader), valid=None, model=model)

    spread = model_after(lambda learn: learn.to_distributed([0, 1], sync_bn=True), 4)
    alone = model_after(lambda learn: learn, 8)
    close(spread, alone, 0.02)
    close(spread[0].running_var, alone[0].running_var, 1e-5)


def test_data_parallel():
    close(trained(lambda learn: learn.to_parallel([0, torch.cuda.device_count() - 1]), bs=5), expected(5))


def test_fp16():
    x, y = items(23).tensors
    model = trained(lambda learn: learn.to_fp16(), train=TensorDataset(x.float(), y), valid=None, model=net().float())
    close(model.double(), expected(4), 0.02)


def test_a_default_step_does_not_wait_for_the_gpu():
    def guard(_, state):
        torch.cuda.set_sync_debug_mode("error" if state.train and 2 <= state.num_batch < 4 else "default")

    try:
        close(trained(lambda learn: learn.to_distributed(0), callbacks=[On(batch_begin=guard)]), expected(4))
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_gpu_that_does_not_exist():
    with pytest.raises(ValueError, match="no GPU 99"):
        learner().to_distributed([0, 99])


def test_eight_ranks_equal_one_process():
    require_gpus(8)
    close(trained(lambda learn: learn.to_distributed(nprocs=8), train=43, bs=2), expected(16, n=43))


@pytest.mark.parametrize("how", ["learner", "method", "function", "layer"])
def test_data_parallel_runs_a_compiled_model(how):
    require_gpus(2)
    model = torch.compile(net(), backend="eager") if how == "function" else net()
    if how == "method":
        model.compile(backend="eager")
    if how == "layer":
        model[0] = torch.compile(model[0], backend="eager")
    compiled = lambda learn: learn.compile(backend="eager") if how == "learner" else learn
    close(trained(lambda learn: compiled(learn).to_parallel([0, 1]), model=model), expected(4))


def test_gathered_tensors_and_modules_arrive_on_this_ranks_gpu():
    require_gpus(2)

    def gather(learn, _):
        own = torch.full((2,), learn.world.rank, device=learn.device), nn.Linear(1, 1, device=learn.device)
        numbers, layers = zip(*learn.world.gather(own))
        learn.found = torch.cat(numbers).tolist(), {layer.weight.device.index for layer in layers}, opened_gpus()

    def job():
        (learn := learner()).to_distributed().fit(1, callbacks=[On(epoch_end=gather)])
        return learn.found

    assert launch(job, 2) == [([0, 0, 1, 1], {rank}, [rank]) for rank in range(2)]

"""The simulator bites where CUDA and NCCL do. What holds for any GPU runs on real ones too, and so checks the model."""

import copy
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from learnlite import RankFailure, launch, rank_distrib
from tests.gpus import host_syncs, opened_gpus, require_gpus, require_simulator
from tests.support import close

pytestmark = pytest.mark.gpu


def ones(*size):
    return torch.ones(size, device="cuda")


def connected_group(**options):
    group = dist.new_group(**options)
    dist.all_reduce(ones(1), group=group)
    torch.cuda.synchronize()
    return group


def test_tensors_of_two_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        ones(2) + torch.ones(2)
    assert (ones(2) + torch.tensor(1.0)).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda x: x.sum().item(), True),
        (lambda x: x.cpu(), True),
        (lambda x: x[x > 0], True),
        (lambda x: torch.ones(2).cuda(), True),
        (lambda x: torch.ones(2).pin_memory().cuda(non_blocking=True), False),
        (lambda x: torch.where(x > 0, x, 0).softmax(0), False),
    ],
    ids=["item", "download", "mask", "upload", "pinned upload", "arithmetic"],
)
def test_host_syncs_are_reported(action, waits):
    x = ones(2)
    with host_syncs() as places:
        action(x)
    assert {place.split(":")[0] for place in places} == ({"test_simcuda.py"} if waits else set())


def test_an_upload_reads_pinned_memory_later():
    require_simulator()
    pinned = torch.ones(2).pin_memory()
    uploaded = pinned.cuda(non_blocking=True)
    pinned.zero_()
    assert uploaded.tolist() == [0, 0]


def test_a_download_arrives_when_the_host_waits():
    require_simulator()
    pinned = torch.zeros(2).pin_memory().copy_(ones(2), non_blocking=True)
    assert pinned.tolist() == [0, 0]
    torch.cuda.synchronize()
    assert pinned.tolist() == [1, 1]


def test_each_gpu_has_its_own_generator():
    require_gpus(2)
    torch.manual_seed(0)
    on_cpu = torch.get_rng_state()
    draws = [nn.functional.dropout(torch.ones(99, device=gpu)).tolist() for gpu in (0, 1, 1)]
    assert draws[0] == draws[1] != draws[2] and torch.equal(torch.get_rng_state(), on_cpu)


def test_memory_is_counted_and_runs_out():
    def job():
        torch.cuda.set_per_process_memory_fraction(2**23 / torch.cuda.get_device_properties().total_memory)
        kept = ones(2**18) + 1
        with pytest.raises(torch.OutOfMemoryError):
            kept.repeat(16)
        return torch.cuda.memory_allocated()

    assert launch(job, 1) == [2**20]


def test_using_a_gpu_opens_it():
    require_gpus(2)
    assert launch(lambda: (opened_gpus(), torch.ones(1, device=1).item(), opened_gpus()), 1) == [([0], 1, [0, 1])]


def test_a_failed_kernel_spoils_every_later_call():
    def job():
        for action in lambda: ones(2)[torch.tensor([7]).cuda()].cpu(), lambda: ones(1).item():
            with pytest.raises(RuntimeError, match="device-side assert"):
                action()
        return "spoiled"

    assert launch(job, 1) == ["spoiled"]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_equal_the_cpus(kind):
    layer, x = kind(3, 4).double(), torch.randn(5, 2, 3).double()
    on_gpu = copy.deepcopy(copy.deepcopy(layer).cuda())
    layer(x)[0].sum().backward()
    on_gpu(x.cuda())[0].sum().backward()
    close(on_gpu.weight_hh_l0.grad, layer.weight_hh_l0.grad)


def test_torchs_sync_batchnorm_equals_one_batch():
    require_gpus(2)
    x = torch.randn(6, 3, 2).double()

    def through(norm, x):
        x = x.clone().requires_grad_()
        norm(x).pow(3).sum().backward()
        return x.grad.cpu(), norm.running_var.cpu()

    parts = launch(lambda rank: through(nn.SyncBatchNorm(3).double().cuda(), x.split(4)[rank].cuda()), 2)
    gradient, variance = through(nn.BatchNorm1d(3).double(), x)
    close(torch.cat([part[0] for part in parts]), gradient)
    close(parts[1][1], variance)


def test_the_collectives_results():
    require_gpus(2)

    def job(rank):
        summed, sent, gathered, scattered = ones(2) * (rank + 1), ones(1) * rank, ones(2), ones(1)
        dist.all_reduce(summed)
        dist.all_gather(list(gathered.split(1)), sent)
        dist.reduce_scatter(scattered, [sent, sent + 1])
        dist.broadcast(sent, 1)
        return torch.cat([summed, sent, gathered, scattered]).tolist()

    assert launch(job, 2) == [[3, 3, 1, 0, 1, 1], [3, 3, 1, 0, 1, 3]]


def test_the_host_runs_ahead_of_a_late_collective():
    require_gpus(2)

    def job(rank):
        group, host_group, x = connected_group(), dist.new_group(backend="gloo"), ones(2)
        (3 * x + torch.rand_like(x)).floor_().sum()  # a real GPU may wait as it loads these kernels
        if rank == 1:
            dist.barrier(host_group)
        dist.all_reduce(x, group=group)
        total = (3 * x + torch.rand_like(x)).floor_().sum()
        if rank == 0:
            assert not torch.cuda.current_stream().query()
            dist.barrier(host_group)
        return total.item()

    assert launch(job, 2) == [12, 12]


def test_an_abort_releases_a_blocked_read():
    require_gpus(2)

    def job(rank):
        group, began, x = connected_group(), time.monotonic(), ones(1)
        abort = threading.Timer(1, group._get_backend(x.device).abort)
        abort.start()
        if rank == 0:
            dist.all_reduce(x, group=group)
            x.item()
        took = time.monotonic() - began
        abort.join()
        with pytest.raises(dist.DistBackendError, match="aborted"):
            dist.all_reduce(x, group=group)
        return took

    assert launch(job, 2)[0] > 1


def test_a_timeout_ends_the_process():
    require_gpus(2)

    def job():
        group = connected_group(timeout=timedelta(seconds=2))
        if rank_distrib() == 0:
            dist.all_reduce(x := ones(1), group=group)
            x.item()

    with pytest.raises(RankFailure, match="Rank 0 was killed by SIGABRT"):
        launch(job, 2)


def test_collectives_that_do_not_match_are_an_error():
    require_simulator()
    with pytest.raises(dist.DistBackendError, match="would hang.*1 x .*2 x "):
        launch(lambda rank: (dist.all_reduce(ones(1 + rank)), torch.cuda.synchronize()), 2)


def test_two_ranks_on_one_gpu_are_refused():
    require_gpus(2)
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        launch(lambda: dist.all_reduce(torch.ones(1, device=0)), 2)

"""Each rank computes on the GPU that is meant, and no process opens another."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from learnlite import launch, setup_distrib
from tests.gpus import opened_gpus, require_gpus
from tests.support import On, close, items, learner, net, plain_loop, run, script, torchrun

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def two_gpus():
    require_gpus(2)


def ranks_gpus(learn):
    """Fit, and return each rank's GPU, with those that its process has opened."""

    def look(learn, _):
        learn.found = learn.world.gather((learn.device.index, opened_gpus()))

    learn.fit(1, 0.1, callbacks=[On(train_end=look)])
    return learn.found


def made_current(gpu):
    torch.cuda.set_device(gpu)
    return learner()


NAMINGS = {
    "setup_distrib": lambda gpu: (setup_distrib(gpu), learner())[1],
    "setup_distrib after .cuda()": lambda gpu: (learner(model=net().cuda()), setup_distrib(gpu))[0],
    "device": lambda gpu: learner(device=gpu),
    "model.to": lambda gpu: learner(model=net().to(gpu), device=None),
    "set_device": made_current,
}


@pytest.mark.parametrize("make", NAMINGS.values(), ids=NAMINGS)
def test_the_gpu_that_a_rank_names_is_used(make):
    assert [gpu for gpu, _ in launch(lambda rank: ranks_gpus(make(1 - rank).to_distributed()), 2)[0]] == [1, 0]


@pytest.mark.parametrize("gpu", [0, 1])
@pytest.mark.parametrize("naming", ["setup_distrib", "model.to"])
def test_ranks_that_all_name_one_gpu_get_one_each(naming, gpu):
    found = launch(lambda: ranks_gpus(NAMINGS[naming](gpu).to_distributed()), 2)[0]
    assert [used for used, _ in found] == [0, 1]


def test_cuda_after_to_distributed_is_the_ranks_own_and_only_gpu():
    program = script("""
import torch, torch.nn.functional as F
from tests.devices.test_placement import learner, ranks_gpus
learn = learner().to_distributed()
class_weights = torch.ones(3).double().cuda()
learn.loss_func = lambda output, target: F.cross_entropy(output, target, class_weights)
assert ranks_gpus(learn) == [(0, [0]), (1, [1])]
""")
    torchrun(program)


def test_a_launcher_may_show_each_rank_one_gpu():
    program = script("""
import os
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
from learnlite import rank_distrib, setup_distrib
from tests.devices.test_placement import learner, ranks_gpus
setup_distrib(rank_distrib())
assert ranks_gpus(learner().to_distributed()) == [(0, [0]), (0, [0])]
""")
    torchrun(program)


def test_a_captured_device_stands_for_each_ranks_own():
    device = torch.device("cuda:0")
    loss_func = lambda output, target: F.cross_entropy(
        output, target, torch.ones(3, dtype=torch.float64, device=device)
    )
    (model := net()).device_of_mine = device
    learn = learner(model=model, loss_func=loss_func).to_distributed([1, 0])
    assert ranks_gpus(learn) == [(1, [1]), (0, [0])] and model.device_of_mine is device


def test_started_ranks_begin_at_the_learners_gpu():
    assert ranks_gpus(learner(device=1).to_distributed(nprocs=1)) == [(1, [1])]


def test_each_of_eight_ranks_touches_only_its_own_gpu():
    require_gpus(8)
    learn = learner(model=net(nn.BatchNorm1d(5), nn.Dropout()).cuda()).to_distributed(nprocs=8, sync_bn=True)
    assert ranks_gpus(learn) == [(gpu, [gpu]) for gpu in range(8)]


def test_the_caller_opens_no_gpu_that_it_was_not_using():
    program = script("""
import torch
from learnlite import Checkpoint
from tests.devices.test_placement import learner, net, nn, opened_gpus

def use(learn):
    learn.fit(1, callbacks=[Checkpoint()])
    learn.load(learn.save("model")).get_preds()
    return opened_gpus()

assert use(learner(model=net(nn.BatchNorm1d(5))).to_distributed([0, 1])) == [] and not torch.cuda.is_initialized()
assert use(learner(device=1)) == [1]
assert use(learner(model=net(nn.BatchNorm1d(5)).to(1), device=None).to_distributed([0, 1])) == [1]
""")
    run(sys.executable, program)


def test_a_fit_on_the_cpu_leaves_the_driver_free_for_forked_children():
    program = script("""
import os, torch
from tests.support import learner
learner(device="cpu").fit(1)
if os.fork() == 0:
    os._exit(torch.cuda._is_in_bad_fork())
assert os.wait()[1] == 0
""")
    run(sys.executable, program)


def test_the_template_has_not_started_the_driver():
    """A rank that was forked after that could use no GPU."""
    assert launch(lambda: (torch.cuda._is_in_bad_fork(), opened_gpus()), 2) == [(False, [0]), (False, [1])]


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(4))

    def forward(self, batch):
        return batch[0] - self.shift, batch[1]


def test_modules_among_transforms_and_metrics_follow_the_batch(everywhere):
    def job(spread):
        learn = spread(learner(metrics=[nn.CrossEntropyLoss(torch.ones(3).double())]))
        learn.data.dl_tfms = {"train": [Shifted()], "valid": Shifted().forward}
        learn.fit(1, 0.1)
        return learn.recorder.losses, learn.recorder.val_losses, learn.recorder.metrics[0]

    losses, valid_losses, metrics = everywhere(job)[0]
    close(losses, plain_loop(DataLoader(items(23), 8))[1])
    close(metrics, valid_losses)


OWN_GROUP = """
import os, torch
from tests.devices.test_placement import learner, net, ranks_gpus
torch.distributed.init_process_group("nccl")
gpu = 1 - int(os.environ["RANK"])
print("found", [used for used, _ in ranks_gpus(learner(model=net().to(gpu), device=None).to_distributed())])
torch.distributed.destroy_process_group()
"""


def test_the_users_own_group_on_two_nodes_needs_no_interface_named(nodes):
    path = Path(script(OWN_GROUP)).absolute()
    addresses = "127.0.1.1", "10.77.0.1"  # what rank 0's name resolves to on each node
    place = lambda node: [f"RANK={node}", "WORLD_SIZE=2", f"MASTER_ADDR={addresses[node]}", "MASTER_PORT=29500"]
    for output in nodes(lambda node: ["env", *place(node), sys.executable, path]):
        assert "found [1, 0]" in output

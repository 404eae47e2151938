"""Losses that reach across the ranks themselves: with `gather_batch`, `world.sum` or torch's own collectives."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from learnlite import Mean, gather_batch, launch, num_distrib
from tests.scores.catalogue import COMPARING, ce, each, fit_with, require_one_process
from tests.support import close, items, learner, plain_loop, weights


def gathered_negatives(output, target):
    return COMPARING["in-batch negatives"](*gather_batch((output, target)))


@pytest.mark.parametrize(("n", "ranks"), [(19, 2), (14, 3)], ids=["short last batch", "idle ranks"])
def test_gather_batch_gives_the_whole_batchs_loss(everywhere, n, ranks):
    outcome = everywhere(lambda spread: fit_with(spread, gathered_negatives, "compute_loss", n), ranks)[-1]
    require_one_process(outcome, gathered_negatives, n, 4 * ranks)


@pytest.mark.parametrize("form", ["loss_func", "compute_loss"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t: ce(gather_batch(o), gather_batch(t), reduction="sum"),
        lambda o, t: gathered_negatives(o, t) + ce(o, t, ignore_index=0) + 0.1 * o.square().sum(),
        lambda o, t: (o - gather_batch(o).mean(0)).abs().mean(),
    ],
    ids=["a sum is not added up again", "beside terms of the own rows", "own rows against all"],
)
def test_gather_batch_among_other_terms(loss, form):
    outcome = launch(lambda: fit_with(lambda learn: learn.to_distributed(), loss, form, 14), 3)[0]
    require_one_process(outcome, loss, 14, 12)


def test_gather_batch_outside_a_fit_gives_its_argument():
    x = torch.ones(2)
    assert gather_batch(x) is x


def test_gather_batch_names_rows_that_do_not_fit_together():
    ragged = lambda model, batch: gather_batch(model(batch[0])[:, : 1 + dist.get_rank()]).mean()
    with pytest.raises(ValueError, match=r"\(1,\) on rank 0.*\(2,\) on rank 1.*pad"):
        learner(compute_loss=ragged).to_distributed(nprocs=2).fit(1)


@pytest.mark.parametrize(
    "share",
    [
        lambda world, total, count: total / world.sum(count),
        lambda world, total, count: world.sum(total) / world.sum(count),
        lambda world, total, count: total / (world.sum(count) / world.size),
        lambda world, total, count: total / (world.sum(count.item()) / max(1, num_distrib())),
    ],
    ids=["own share", "both summed", "for DDP", "for DDP in Python"],
)
def test_a_loss_that_uses_world_sum(share):
    def job():
        loss = lambda o, t: share(learn.world, (each(o, t) * (t > 0)).sum(), (t > 0).double().sum())
        learn = learner(14, None, 2, loss_func=loss)
        learn.to_distributed().fit(2, 0.1)
        return weights(learn.model), learn.recorder.losses

    model, losses = plain_loop(DataLoader(items(14), 6), epochs=2, loss_func=lambda o, t: ce(o, t, ignore_index=0))
    trained, recorded = launch(job, 3)[0]
    close(recorded, losses)
    close(trained, model)


def test_a_number_that_may_be_the_number_of_ranks_is_asked_about():
    learn = learner(loss_func=lambda o, t: 3 * each(o, t).sum() / learn.world.sum(len(t)))
    with pytest.raises(ValueError, match="whether the 3 in it is the number of ranks"):
        learn.to_distributed(nprocs=3).fit(1)


def shared_count(output, target):
    count = (target > 0).sum().double()
    if dist.is_initialized():
        dist.all_reduce(count)
        count /= dist.get_world_size()
    return (output[:, 0].abs() * (target > 0)).sum() / count


def gathered_by_hand(output, target):
    rows = [torch.empty_like(output) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, output.detach())
    return (output - torch.cat(rows).mean(0)).abs().mean()


@pytest.mark.parametrize("form", ["loss_func", "compute_loss"])
def test_a_loss_written_for_ddp_is_right_on_full_batches(form):
    def job():
        options = {"compute_loss": lambda m, b: shared_count(m(b[0]), b[1])} if form == "compute_loss" else {}
        learn = learner(24, 16, loss_func=shared_count, **options)
        learn.to_distributed().fit(2, 0.1)
        return weights(learn.model), learn.recorder.val_losses[-1]

    trained, valid_loss = launch(job, 2)[0]
    model, _ = plain_loop(DataLoader(items(24), 8), epochs=2, loss_func=shared_count)
    close(trained, model)
    close([valid_loss], learner(valid=16, bs=8, model=model, loss_func=shared_count).validate())


@pytest.mark.parametrize("loss", [shared_count, gathered_by_hand])
def test_a_loss_written_for_ddp_is_refused_on_a_short_batch(loss):
    with pytest.raises(ValueError, match="talks to the other ranks.*gather_batch.*drop_last.*Mean"):
        learner(23, None, loss_func=loss).to_distributed(nprocs=2).fit(1)


def test_a_loss_written_for_ddp_may_accept_a_short_batch():
    learn = learner(23, None, loss_func=lambda o, t: Mean(shared_count(o, t)))
    learn.to_distributed(nprocs=2).fit(1)
    assert len(learn.recorder.losses) == 3

"""W ranks with batch size b equal a plain loop with batch size W * b."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from learnlite import Accumulate, Mean, Sum, WholeSet, accuracy, launch, perplexity, rank_distrib, read_metrics
from learnlite.distributed.comm.world import GroupWorld
from learnlite.loop import gradients
from learnlite.scores import losses
from tests.support import DEVICE, On, Seen, close, items, learner, net, plain_loop, weights

pytestmark = pytest.mark.any_device
CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0]).double()


def masked(output, target):
    kept = target > 0
    return Mean((output[:, 0] ** 2 * kept).sum() / kept.sum().clamp(min=1), kept.sum())


LOSSES = {
    "plain": F.cross_entropy,
    "weighted module": nn.CrossEntropyLoss(CLASS_WEIGHTS),
    "ignoring partial": partial(F.cross_entropy, ignore_index=0),
    "weighted, ignoring nll in a lambda": lambda o, t: F.nll_loss(
        o.log_softmax(1), t, CLASS_WEIGHTS.to(o), ignore_index=1
    ),
    "smoothed": nn.CrossEntropyLoss(label_smoothing=0.1, ignore_index=2),
    "scaled": lambda o, t: 0.5 * F.cross_entropy(o, t, CLASS_WEIGHTS.to(o)).mean() / 2,
    "summed": nn.CrossEntropyLoss(reduction="sum"),
    "own count": masked,
    "own sum": lambda o, t: Sum((o**2).sum() / 10),
}


def bare(loss_func):
    return lambda output, target: getattr(loss := loss_func(output, target), "value", loss)


@pytest.mark.parametrize(("n", "bs", "ranks"), [(23, 4, 2), (13, 2, 3)])
def test_uneven_last_batch(everywhere, n, bs, ranks):
    def job(spread):
        learn = spread(learner(n, bs=bs, opt_func=torch.optim.AdamW))
        learn.fit(2, 0.1)
        return weights(learn.model), learn.recorder.losses, read_metrics("tmp")[0]

    model, expected = plain_loop(DataLoader(items(n), bs * ranks), epochs=2, opt_func=torch.optim.AdamW)
    results = everywhere(job, ranks)
    for trained, recorded, merged in results:
        close(trained, model)
        close(recorded, expected)
        close(merged, expected)
        assert torch.equal(trained, results[0][0])


@pytest.mark.parametrize(("n", "ranks"), [(7, 2), (7, 3), (1, 3)])
def test_validation_counts_each_item_once(everywhere, n, ranks):
    x = items(n).tensors[0]
    y = net()(x).argmax(1)
    y[0] = (y[0] + 1) % 3

    def job(spread):
        learn = spread(learner(valid=TensorDataset(x, y), bs=2, metrics=[accuracy, perplexity]))
        learn.fit(1, 0.0)
        return learn.validate(), [*learn.recorder.val_losses, *learn.recorder.metrics[0]], read_metrics("tmp")[1][0]

    loss = F.cross_entropy(net()(x), y).item()
    for result in everywhere(job, ranks):
        close(result, [[loss, (n - 1) / n, np.exp(loss)]] * 3)


def test_whole_set_metrics_where_each_shard_holds_one_class(everywhere):
    from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score

    x, y = items(4).tensors[0], torch.tensor([0, 0, 1, 1])

    def recall_product(output, target):
        return (output[target == 0, 0].mean() * output[target == 1, 1].mean()).item()

    metrics = [WholeSet(recall_product), MulticlassF1Score(3), MulticlassAUROC(3, average="weighted")]

    def job(spread):
        learn = spread(learner(valid=TensorDataset(x, y), bs=2, metrics=metrics))
        learn.fit(1, 0.0)
        return learn.recorder.metrics[0], read_metrics("tmp")[1][0, 1:]

    results = everywhere(job, 3)
    for result in results:
        close(result, [[float(metric(net()(x).detach(), y)) for metric in metrics]] * 2, 1e-7)


def test_every_kind_of_loss(everywhere):
    def job(spread):
        found = {}
        for name, loss_func in LOSSES.items():
            learn = spread(learner(bs=3, loss_func=loss_func))
            learn.fit(1, 0.05)
            found[name] = weights(learn.model), learn.recorder.losses, learn.recorder.val_losses, read_metrics("tmp")
        return found

    for name, (trained, recorded, valid, files) in everywhere(job)[-1].items():
        model, expected = plain_loop(DataLoader(items(23), 6), lr=0.05, loss_func=bare(LOSSES[name]))
        x, y = items(7, 1).tensors
        close(trained, model)
        close([recorded, files[0]], [expected] * 2)
        close([valid, files[1][0]], [[bare(LOSSES[name])(model(x), y).item()]] * 2)


def test_padded_pieces_with_1_9_0_and_4_targets_inside_compute_loss(everywhere):
    x, y = items(36).tensors
    x, y = x.view(4, 9, 4), y.view(4, 9).masked_fill(torch.arange(9) >= torch.tensor([[1], [9], [0], [4]]), -100)

    def loss_func(output, target):
        return F.cross_entropy(output.flatten(0, 1), target.flatten())

    def job(spread):
        options = {"compute_loss": lambda model, batch: loss_func(model(batch[0]), batch[1])}
        learn = spread(learner(TensorDataset(x, y), None, 1, callbacks=[Accumulate(2)], **options))
        learn.fit(2, 0.1)
        return weights(learn.model)

    close(everywhere(job)[0], plain_loop([(x, y)], epochs=2, loss_func=loss_func)[0])


def test_accumulation_exchanges_once_per_update(everywhere):
    def count(exchanges, bucket):
        exchanges.append(bucket.index())
        return (
            torch.distributed.all_reduce(bucket.buffer().div_(2), async_op=True)
            .get_future()
            .then(lambda f: f.value()[0])
        )

    def job(spread):
        hook = On(train_begin=lambda learn, _: learn.model.register_comm_hook(hook_state(learn), count))
        learn = spread(learner(19, bs=2, callbacks=[Accumulate(2), hook]))
        learn.fit(1, 0.1)
        return weights(learn.model), learn.exchanges

    def hook_state(learn):
        learn.exchanges = []
        return learn.exchanges

    for trained, exchanges in everywhere(job):
        close(trained, plain_loop(DataLoader(items(19), 8))[0])
        assert exchanges == [0, 0, 0]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_one_cycle_is_torchs_curve_over_real_updates(everywhere, ranks):
    def job(spread):
        learn = spread(learner(70, bs=6 // ranks, callbacks=[Accumulate(2)]))
        learn.fit_one_cycle(2, 0.1)
        return weights(learn.model), learn.recorder.lrs[1::2]

    rates, schedule = [], []

    def follow(model, opt, step):
        if step == 0:
            schedule.append(torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=12))
        else:
            schedule[0].step()
        rates.append(opt.param_groups[0]["lr"])

    model, _ = plain_loop(DataLoader(items(70), 12), epochs=2, before_step=follow)
    trained, recorded = everywhere(job, ranks)[0]
    close(recorded, rates, 1e-15)
    close(trained, model)


def test_batchnorm_score_is_that_of_the_saved_model(everywhere):
    x, y = items(16).tensors
    x = x + torch.tensor([-5.0] * 4 + [5.0] * 4).repeat(2)[:, None]

    def job(spread):
        learn = spread(learner(TensorDataset(x, y), model=net(nn.BatchNorm1d(5))))
        learn.fit(2, 0.1)
        learn.save("model")
        return learn.recorder.val_losses[-1], learner(model=net(nn.BatchNorm1d(5))).load("model").validate()[0]

    for live, alone in everywhere(job):
        close(live, alone)


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(5))

    def forward(self, x):
        output = x - self.centre
        if self.training:
            self.centre.data.lerp_(x.detach().mean(0), 0.5)
        return output


def test_a_buffer_that_forward_reads_is_equal_at_each_step(everywhere):
    def job(spread):
        watch = On(batch_begin=lambda learn, _: learn.centres.append(learn.world.gather(learn.model.module[1].centre)))
        learn = spread(learner(model=net(Codebook()), callbacks=[watch]))
        learn.centres = []
        learn.fit(1, 0.1)
        return learn.centres

    centres = everywhere(job)[0]
    assert all(torch.equal(*pair) for pair in centres)
    assert not torch.equal(centres[1][0], centres[2][0])


def test_no_rank_gets_a_batch_of_one(everywhere):
    def job(spread):
        spread(learner(97, bs=32, model=net(nn.BatchNorm1d(5)), callbacks=[seen := Seen()])).fit(1, 0.1)
        return [[len(x) for x, _ in step] for step in seen.steps]

    assert everywhere(job)[0] == [[32, 32], [17, 16]]


def test_predictions_come_in_dataset_order_with_their_structure(everywhere):
    x, y = items(7).tensors

    def compute_loss(model, batch):
        output = model(batch[0])
        return output.mean(), {"scores": output, "parts": (output[:, 0], None)}, batch[1]

    def job(spread):
        loader = DataLoader(items(7), 2, sampler=[3, 6, 0, 5, 1, 4, 2], drop_last=True)
        return spread(learner(compute_loss=compute_loss)).get_preds(loader)

    for outputs, targets in everywhere(job, 3):
        close(outputs["scores"], net()(x).detach())
        assert torch.equal(outputs["parts"][0], outputs["scores"][:, 0]) and outputs["parts"][1] is None
        assert torch.equal(targets, y)


def test_all_start_from_rank_0s_weights_and_optimizer(launched):
    def job(spread):
        rank = rank_distrib()
        learn = learner(model=net(seed=rank), seed=rank)
        learn.fit(1, 0.1 / (1 + rank))
        spread(learn).fit(1)
        return weights(learn.model)

    alone = learner()
    alone.fit(1, 0.1)
    alone.data.train_dl = DataLoader(items(23), 8)
    alone.fit(1)
    close(torch.stack(launched(job)), torch.stack([weights(alone.model)] * 2))


def test_order_depends_on_the_seed_and_not_on_the_ranks(everywhere):
    def job(spread, bs=2, seed=5):
        learn = spread(
            learner(DataLoader(items(23), bs, shuffle=True, drop_last=True), seed=seed, callbacks=[seen := Seen()])
        )
        learn.fit(2, 0.1)
        learn.fit(1, 0.1)
        return torch.cat([x for x, _ in seen.global_batches()]).view(3, 18, 4)

    alone = job(lambda learn: learn, 6)
    assert torch.equal(everywhere(job, 3)[0], alone)
    assert len({epoch.sum().item() for epoch in alone}) == 3
    assert not torch.equal(job(lambda learn: learn, 6, seed=6), alone)


def test_numbers_that_stay_on_the_device(launched):
    """The arithmetic that GPUs use, where losses and counts are tensors that the host never reads."""

    def job(spread):
        GroupWorld.keeps_numbers_on_device = True
        gradients.as_number = losses.as_number = lambda x: x.detach().double() if torch.is_tensor(x) else float(x)
        learn = spread(learner(bs=2, loss_func=LOSSES["weighted, ignoring nll in a lambda"], callbacks=[Accumulate(2)]))
        learn.fit(1, 0.1)
        return weights(learn.model), learn.recorder.losses, read_metrics("tmp")[0]

    model, _ = plain_loop(DataLoader(items(23), 12), loss_func=LOSSES["weighted, ignoring nll in a lambda"])
    trained, recorded, merged = launched(job, 3)[0]
    close(trained, model)
    close(recorded, merged)


@pytest.mark.parametrize("case", range(40 if DEVICE == "cpu" else 10))
def test_random_jobs_equal_a_plain_loop(case):
    draw = random.Random(case)
    ranks, bs, every = draw.randint(1, 4), draw.randint(1, 5), draw.choice([1, 1, 2, 3])
    n, n_valid, drop_last = draw.randint(ranks * bs, 40), draw.randint(1, 12), draw.random() < 0.3
    kind, name = draw.choice(["plain", "shuffled", "weighted", "subset", "distributed"]), draw.choice(list(LOSSES))
    in_group, shared = draw.random() < 0.5, draw.random() < 0.5

    def job():
        data = items(n, case)
        order = {
            "plain": {},
            "shuffled": {"shuffle": True},
            "weighted": {"sampler": WeightedRandomSampler(range(1, n + 1), n)},
            "subset": {"sampler": SubsetRandomSampler(range(n))},
            "distributed": {"sampler": DistributedSampler(data, ranks, 0)},
        }[kind]
        callbacks = [Accumulate(every), seen := Seen()]
        loader = DataLoader(data, bs, drop_last=drop_last, **order)
        learn = learner(loader, n_valid, bs, loss_func=LOSSES[name], metrics=[accuracy], callbacks=callbacks, seed=case)
        learn.to_distributed(nprocs=ranks, shared_memory=shared).fit(2, 0.05)
        return weights(learn.model), seen.global_batches(), learn.recorder.losses, learn.recorder.history.metrics

    trained, batches, recorded, scores = launch(job, ranks)[-1] if in_group else job()

    size, loss_func, model = ranks * bs, bare(LOSSES[name]), net()
    sizes = [size] * (n // size) + [n % size] * (n % size > 0 and not drop_last)
    assert [len(y) for _, y in batches] == sizes * 2
    opt, expected, expected_scores = torch.optim.SGD(model.parameters(), 0.05, 0.9), [], []
    for epoch in batches[: len(sizes)], batches[len(sizes) :]:
        if kind != "weighted":
            assert len(torch.cat([x for x, _ in epoch]).unique(dim=0)) == sum(sizes)
        for start in range(0, len(epoch), every):
            window = epoch[start : start + every]
            expected += [loss_func(model(x), y).item() for x, y in window]
            x, y = map(torch.cat, zip(*window))
            opt.zero_grad()
            loss_func(model(x), y).backward()
            opt.step()
        x, y = items(n_valid, 1).tensors
        expected_scores.append([loss_func(model(x), y).item(), (model(x).argmax(1) == y).double().mean().item()])
    close(trained, model)
    # A batch with no counted target has no loss, whatever the loss function made of it.
    close(np.nan_to_num(recorded), np.nan_to_num(expected))
    close(np.nan_to_num(scores), np.nan_to_num(expected_scores))
    close(np.nan_to_num(read_metrics("tmp")[0]), np.nan_to_num(expected))

"""Any loss equals one process, or is refused before the first update."""

import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from learnlite import Accumulate, Checkpoint, Mean, launch, read_metrics
from tests.checkpoint.test_checkpoint import failing_at
from tests.scores.catalogue import (
    COMPARING,
    MERGING,
    ce,
    dice,
    divided_in_place,
    each,
    fit_with,
    is_refusal,
    masked_mean,
    require_one_process,
)
from tests.support import On, close, items, learner, net, plain_loop, weights

SAMPLE = ["two sums", "ignored targets plus a term", "a term only if there are positives"]


def distributed(learn):
    return learn.to_distributed()


@pytest.mark.parametrize(
    ("form", "ranks", "bs", "n"), [("loss_func", 2, 4, 19), ("large", 2, 4, 19), ("compute_loss", 3, 2, 14)]
)
def test_sums_and_means_in_any_arithmetic(form, ranks, bs, n):
    def job():
        return {name: fit_with(distributed, loss, form, n, bs) for name, loss in MERGING.items()}

    for name, outcome in launch(job, ranks)[-1].items():
        print(name)
        require_one_process(outcome, MERGING[name], n, bs * ranks)


@pytest.mark.parametrize("form", ["loss_func", "large"])
def test_a_loss_func_may_compare_items(form):
    def job():
        return {name: fit_with(distributed, loss, form, 14, 2) for name, loss in COMPARING.items()}

    for name, outcome in launch(job, 3)[-1].items():
        print(name)
        require_one_process(outcome, COMPARING[name], 14, 6)


@pytest.mark.parametrize("bs", [3, 4])
def test_a_compute_loss_that_compares_items_is_refused(bs):
    def job():
        return {name: fit_with(distributed, loss, "compute_loss", bs=bs) for name, loss in COMPARING.items()}

    for outcomes in launch(job, 2):
        assert [name for name, outcome in outcomes.items() if not is_refusal(outcome)] == []


def test_a_comparison_that_first_batches_of_one_class_hide_is_found_later():
    x, y = items(400).tensors
    y[:160] = 0
    loss = COMPARING["class weights from the batch"]
    learn = learner(TensorDataset(x, y), None, 8, compute_loss=lambda m, b: loss(m(b[0]), b[1]))
    with pytest.raises(ValueError, match="gather_batch"):
        learn.to_distributed(nprocs=2).fit(1)


def test_ranks_with_one_item_each_still_notice_a_loss_that_compares_them():
    def job():
        return [fit_with(distributed, COMPARING["dice per class"], form, 9, 1) for form in ("large", "compute_loss")]

    gathered, refused = launch(job, 2)[0]
    require_one_process(gathered, COMPARING["dice per class"], 9, 2)
    assert is_refusal(refused)


@pytest.mark.parametrize("name", SAMPLE)
def test_on_every_kind_of_ranks(everywhere, name):
    def job(spread):
        return [fit_with(spread, MERGING[name], form, 17) for form in ("loss_func", "compute_loss")]

    for outcome in everywhere(job)[-1]:
        require_one_process(outcome, MERGING[name], 17)
    close(read_metrics("tmp")[0], outcome[1])


@pytest.mark.parametrize("form", ["loss_func", "compute_loss"])
def test_accumulation_equals_one_process_and_for_one_count_a_larger_batch(form):
    one_count = {name: MERGING[name] for name in ("two sums", "mean times length", "masked mean", "divided in place")}
    losses = {**one_count, "two counts": MERGING["ignored targets plus a term"], "dice": dice}

    def job():
        return {name: fit_with(distributed, loss, form, 21, 3, accumulate=2) for name, loss in losses.items()}

    for name, outcome in launch(job, 2)[0].items():
        print(name)
        close(outcome[0], fit_with(lambda learn: learn, losses[name], form, 21, 6, accumulate=2)[0])
        if name in one_count:
            batches = DataLoader(items(21), 12)
            close(outcome[0], plain_loop(batches, None, 2, 0.02, torch.optim.SGD, losses[name])[0])


@pytest.mark.parametrize("loss", [divided_in_place, masked_mean, MERGING["two sums"]])
def test_the_validation_loss_of_one_count_is_that_of_the_whole_set(loss):
    x, y = items(19, 1).tensors
    close(learner(valid=19, loss_func=loss).validate(), [loss(net()(x), y).item()])


def test_a_batch_without_labels_does_not_turn_a_mean_into_a_sum():
    def loss(output, target):
        return ce(output, target) if target.any() else output.sum() * 0

    x, y = items(12).tensors
    y[8:] = 0
    close(learner(valid=TensorDataset(x, y), loss_func=loss).validate(), [ce(net()(x[:8]), y[:8]).item() * 8 / 12])


def penalty(model):
    return 0.1 * sum(p.square().sum() for p in model.parameters())


@pytest.mark.parametrize("where", ["compute_loss", "loss_func", "callback", "in place"])
def test_a_penalty_on_the_weights_counts_once_beside_a_sum(where):
    def job():
        model = net()
        options = {"loss_func": lambda o, t: ce(o, t, reduction="sum") + penalty(model)}
        if where == "compute_loss":
            options = {"compute_loss": lambda m, b: ce(m(b[0]), b[1], reduction="sum") + penalty(m)}
        elif where != "loss_func":
            plus = torch.add if where == "callback" else torch.Tensor.add_
            add = On(backward_begin=lambda _, state: {"last_loss": plus(state.last_loss, penalty(model))})
            options = {"loss_func": nn.CrossEntropyLoss(reduction="sum"), "callbacks": [add]}
        learner(14, None, 2, model, **options).to_distributed().fit(2, 0.02)
        return weights(model)

    model = net()
    plain_loop(
        DataLoader(items(14), 6), model, 2, 0.02, loss_func=lambda o, t: ce(o, t, reduction="sum") + penalty(model)
    )
    close(launch(job, 3)[0], model)


@pytest.mark.parametrize("form", ["loss_func", "compute_loss"])
def test_callbacks_may_change_a_merged_loss_or_skip_a_ranks_batch(form):
    loss = MERGING["ignored targets plus a term"]

    def job():
        change = On(backward_begin=lambda _, s: {"last_loss": s.last_loss.mul_(3)})
        skip = On(rank=1, backward_begin=lambda _, s: {"skip_bwd": s.iteration == 1})
        options = {"compute_loss": lambda m, b: loss(m(b[0]), b[1])} if form == "compute_loss" else {}
        learn = learner(24, None, loss_func=loss, callbacks=[change, skip], **options)
        learn.to_distributed().fit(1, 0.02)
        return weights(learn.model)

    batches = list(DataLoader(items(24), 8))
    batches[1] = [part[:4] for part in batches[1]]
    close(launch(job, 2)[0], plain_loop(batches, lr=0.02, loss_func=lambda o, t: 3 * loss(o, t))[0])


class Changing:
    """A loss that counts its own calls: a term is annealed, and another comes on every third step."""

    def __init__(self):
        self.calls = 0

    def __call__(self, output, target):
        self.calls += 1
        loss = ce(output, target, ignore_index=0) + (self.calls - 1) / 10 * output.square().mean()
        return loss + output[target > 0].abs().mean() if self.calls % 3 == 0 else loss


@pytest.mark.parametrize("form", ["loss_func", "compute_loss"])
def test_a_loss_that_changes_from_step_to_step(form):
    def job():
        loss = Changing()
        options = {"compute_loss": lambda m, b: loss(m(b[0]), b[1])} if form == "compute_loss" else {}
        learn = learner(39, None, loss_func=loss, **options)
        learn.to_distributed().fit(2, 0.02)
        return weights(learn.model), loss.calls

    trained, calls = launch(job, 2)[0]
    close(trained, plain_loop(DataLoader(items(39), 8), epochs=2, lr=0.02, loss_func=Changing())[0])
    assert calls == 10


NOISES = {
    "normal": lambda o: torch.randn_like(o),
    "dropout": lambda o: F.dropout(o, 0.3),
    "by probability": lambda o: torch.bernoulli(o.detach().sigmoid()),
    "numpy": lambda o: torch.from_numpy(np.random.rand(*o.shape)).to(o.device),
    "own generator": lambda o: torch.from_numpy(np.random.default_rng().random(o.shape)).to(o.device),
    "one number": lambda o: random.random() * o,
}


def test_noise_is_merged_by_the_same_rules_and_never_refused():
    def noisy(noise):
        # The noise is large to the check, which looks at each term, and too small to move the result.
        return lambda o, t: ce(o, t, ignore_index=0) + 1e-13 * (o + noise(o)).square().sum()

    def job():
        return {name: fit_with(distributed, noisy(noise), "compute_loss", 19) for name, noise in NOISES.items()}

    expected, _ = plain_loop(DataLoader(items(19), 8), None, 2, 0.02, torch.optim.SGD, noisy(lambda o: 0))
    for name, outcome in launch(job, 2)[0].items():
        assert not isinstance(outcome[0], str), name
        close(outcome[0], expected)


def test_a_branch_taken_by_chance_is_not_refused():
    def loss(output, target):
        return ce(output, target) if random.random() < 0.5 else each(output, target).mean()

    require_one_process(launch(lambda: fit_with(distributed, loss, "compute_loss"), 2)[0], loss)


def test_dropout_and_batchnorm_neither_hide_nor_fake_a_comparison_of_items():
    def job():
        losses = MERGING["two sums"], COMPARING["in-batch negatives"]
        model = lambda: net(nn.BatchNorm1d(5), nn.Dropout())
        return [fit_with(distributed, loss, "compute_loss", model=model())[0] for loss in losses]

    merged, refused = launch(job, 2)[0]
    assert merged.isfinite().all() and "gather_batch" in refused


def test_mean_without_a_count_accepts_an_average_of_the_ranks():
    def halves(output, target):
        return sum(dice(o, t, 0) * len(t) for o, t in zip(output.split(4), target.split(4))) / len(target)

    outcome = launch(lambda: fit_with(distributed, lambda o, t: Mean(dice(o, t, 0)), "compute_loss", 23), 2)[0]
    close(outcome[0], plain_loop(DataLoader(items(23), 8), None, 2, 0.02, torch.optim.SGD, halves)[0])


def test_large_outputs_are_gathered_only_for_a_loss_that_needs_it():
    def most_rows(loss):
        def counting(output, target):
            if not learn.world.standing_in:
                learn.rows.append(len(target))
            return loss(output, target)

        learn = learner(32, None, 8, nn.Linear(4, 9000).double(), loss_func=counting)
        learn.rows = []
        learn.to_distributed().fit(1)
        return max(learn.rows)

    losses = masked_mean, COMPARING["in-batch negatives"]
    assert launch(lambda: [most_rows(loss) for loss in losses], 2)[0] == [8, 16]


def test_half_precision_does_not_hide_that_large_outputs_must_be_gathered():
    x, y = items(16).tensors

    def first_loss(spread, bs):
        loss = lambda o, t: dice(o[:, :3].float(), t, 0) + 0 * torch.cdist(o, o).mean()
        torch.manual_seed(0)
        learn = learner(TensorDataset(x.float(), y), None, bs, nn.Linear(4, 9000), loss_func=loss).to_bf16()
        spread(learn).fit(1, 0.0)
        return learn.recorder.losses

    close(launch(lambda: first_loss(distributed, 8), 2)[0], first_loss(lambda learn: learn, 16), 1e-6)


def test_a_compiled_model_with_its_loss_inside_stays_one_graph():
    loss = MERGING["masked mean"]

    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net()

        def forward(self, x, y):
            output = self.net(x)
            return 1 - 2 * loss(output, y) + ce(output, y, ignore_index=1) / 3

    def job():
        graphs = []
        learn = learner(24, None, model=WithLoss(), compute_loss=lambda model, batch: model(*batch))
        learn.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        learn.to_distributed().fit(1, 0.02)
        return weights(learn.model), len(graphs)

    whole = lambda o, t: 1 - 2 * loss(o, t) + ce(o, t, ignore_index=1) / 3
    trained, graphs = launch(job, 2)[0]
    close(trained, plain_loop(DataLoader(items(24), 8), lr=0.02, loss_func=whole)[0])
    assert graphs == 1


@pytest.mark.parametrize("compiled_steps", [range(6), range(3), range(3, 6)])
def test_a_loss_that_is_compiled_on_one_rank_only(compiled_steps):
    """As when one rank has reached the recompile limit, for a part of the fit or all of it."""

    def loss(output, target):
        return ce(output, target, ignore_index=0).sqrt() + output.square().mean().sqrt()

    def job(rank):
        compiled = torch.compile(loss, backend="eager", dynamic=True)

        def compute_loss(model, batch):
            is_compiled = rank == 1 and learn.current_run.state.iteration in compiled_steps
            return (compiled if is_compiled else loss)(model(batch[0]), batch[1])

        learn = learner(48, None, compute_loss=compute_loss)
        learn.to_distributed().fit(1, 0.02)
        return weights(learn.model)

    close(launch(job, 2)[0], plain_loop(DataLoader(items(48), 8), lr=0.02, loss_func=loss)[0])


def train_both_ways(build, bs=3, ranks=2):
    """`build(bs)` makes a learner. Its weights and losses on several ranks are those of one process."""

    def result(learn):
        learn.fit(2, 0.02)
        return weights(learn.model), learn.recorder.losses, learn.recorder.val_losses

    for spread, alone in zip(launch(lambda: result(build(bs).to_distributed()), ranks)[0], result(build(bs * ranks))):
        close(spread, alone)


def join_graphs(graphs):
    sizes = torch.tensor([len(x) for x, _ in graphs])
    x, y = map(torch.cat, zip(*graphs))
    return {"x": x, "y": y, "graph": torch.arange(len(graphs)).repeat_interleave(sizes), "sizes": sizes}


def test_a_mean_over_the_nodes_of_graphs_beside_one_over_the_graphs():
    graphs = [items(1 + 7 * i % 5, i).tensors for i in range(11)]

    def compute_loss(model, batch):
        output = model(batch["x"])
        pooled = output.new_zeros(len(batch["sizes"]), 3).index_add(0, batch["graph"], output)
        return each(output, batch["y"]).mean() + pooled.square().mean()

    def build(bs):
        loader = DataLoader(graphs, bs, collate_fn=join_graphs)
        return learner(loader, loader, compute_loss=compute_loss)

    train_both_ways(build)


def test_a_batch_that_its_collate_function_has_thinned():
    def thin(rows):
        return default_collate([{"x": x, "y": y} for x, y in rows if x[0] > -1])

    def build(bs):
        loader = DataLoader(items(24), bs, collate_fn=thin)
        return learner(loader, loader, compute_loss=lambda m, b: each(m(b["x"]), b["y"]).sum() / len(b["y"]))

    train_both_ways(build, 4)


class Keeping(nn.Module):
    """It keeps a term for the loss, or returns it."""

    def __init__(self, returns):
        super().__init__()
        self.net, self.returns = net(), returns

    def forward(self, x):
        output = self.net(x)
        self.term = output.square().sum()
        return (output, self.term) if self.returns else output


@pytest.mark.parametrize("returns", [False, True])
def test_a_summed_term_that_the_model_computes(returns):
    def build(bs):
        model = Keeping(returns)
        if returns:
            return learner(bs=bs, model=model, loss_func=lambda o, t: ce(o[0], t) + 0.1 * o[1])
        return learner(bs=bs, model=model, loss_func=lambda o, t: ce(o, t) + 0.1 * model.term)

    train_both_ways(build)


class Scaled(nn.Module):
    """Its rows lie along the second axis, and it also returns a weight."""

    def __init__(self):
        super().__init__()
        self.net, self.scale = net(), nn.Parameter(torch.ones(()).double())

    def forward(self, x):
        return self.net(x).T, self.scale.exp()


def test_outputs_with_rows_on_another_axis_and_one_without_any():
    loss = lambda output, target: COMPARING["in-batch negatives"](output[0].T * output[1], target)
    train_both_ways(lambda bs: learner(bs=bs, model=Scaled(), loss_func=loss))


def test_targets_that_a_callback_keeps_for_the_loss():
    def build(bs):
        keep = On(batch_begin=lambda learn, state: setattr(keep, "other", 2 - state.last_target))
        return learner(bs=bs, loss_func=lambda o, t: ce(o, t) + ce(o, keep.other, ignore_index=1), callbacks=[keep])

    train_both_ways(build, 4)


@pytest.mark.parametrize("name", ["ignored targets plus a term", "centred"])
def test_a_loss_that_takes_one_batch_size_only(name):
    loss = {**MERGING, **COMPARING}[name]

    def build(bs):
        return learner(24, None, bs, compute_loss=lambda m, b: loss(m(b[0].view(bs, 4)), b[1]))

    if name in MERGING:
        train_both_ways(build, 4)
    else:
        with pytest.raises(ValueError, match="gather_batch"):
            build(4).to_distributed(nprocs=2).fit(1)


def test_a_loss_that_cannot_be_checked_is_refused():
    class Opaque:
        def __init__(self, rows):
            self.x, self.y = default_collate(rows)

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(items(16))

    def compute_loss(model, batch):
        return each(model(batch.x.to(learn.device)), batch.y.to(learn.device)).sum() / 4

    learn = learner(DataLoader(Stream(), 4, collate_fn=Opaque), None, compute_loss=compute_loss)
    with pytest.raises(ValueError, match="could not be checked.*Mean"):
        learn.to_distributed(nprocs=2).fit(1)


def test_a_loss_that_differentiates_the_model_validates():
    def compute_loss(model, batch):
        x = batch[0].clone().requires_grad_()
        output = model(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return ce(output, batch[1]) + slope.square().mean(), output, batch[1]

    train_both_ways(lambda bs: learner(bs=bs, compute_loss=compute_loss))
    learn = learner(compute_loss=compute_loss)
    close(learn.validate(), [compute_loss(net(), items(7, 1).tensors)[0].item()])
    assert not learn.get_preds()[0].requires_grad


class Remembering(nn.Module):
    """It changes a buffer, a weight and an attribute at each call."""

    def __init__(self):
        super().__init__()
        self.net, self.scale, self.calls = net(nn.BatchNorm1d(5), nn.Dropout()), nn.Parameter(torch.ones(())), 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.total += 1
        with torch.no_grad():
            self.scale.mul_(0.9)
        return self.net(x) * self.scale


def test_the_check_leaves_no_trace(capsys):
    def job(declare):
        seen, model, own = [], Remembering(), np.random.default_rng(0)

        def compute_loss(model, batch):
            print("called")
            seen.append((torch.rand(()).item(), np.random.rand(), random.random(), own.random()))
            output = model(batch[0])
            return declare(ce(output, batch[1]) + output.square().mean())

        learner(24, None, model=model, compute_loss=compute_loss).to_distributed().fit(1, 0.1)
        return torch.cat([t.flatten() for t in model.state_dict().values()]).cpu(), seen, model.calls

    checked, unchecked = launch(lambda: [job(lambda loss: loss), job(Mean)], 2)[0]
    close(checked[0], unchecked[0])
    assert checked[1:] == unchecked[1:] and checked[2] == 3
    assert capsys.readouterr().out.count("called") == 2 * 2 * 3


def test_a_loss_that_is_made_anew_for_each_batch_is_checked_once():
    def renew(learn, _):
        def loss(output, target):
            with open("calls", "a") as file:  # which a check cannot undo
                file.write("x")
            return each(output, target).sum() / len(target)

        learn.loss_func = loss

    learner(64, None, 2, callbacks=[On(batch_begin=renew)]).fit(1)
    assert 32 < os.path.getsize("calls") < 48


def test_a_loss_that_uses_vmap():
    def compute_loss(model, batch):
        output = model(batch[0])
        slopes = torch.func.vmap(torch.func.grad(lambda row, label: ce(row, label) + row.square().sum()))
        return slopes(output, batch[1]).square().mean() + ce(output, batch[1], ignore_index=0)

    train_both_ways(lambda bs: learner(bs=bs, compute_loss=compute_loss), 4)


@pytest.mark.parametrize("name", ["divergence", "masked mean"])
def test_a_resumed_fit_rounds_as_an_unbroken_one(name):
    def job(path, *more):
        compute_loss = lambda m, b: MERGING[name](m(b[0]), b[1])
        learn = learner(35, None, 3, compute_loss=compute_loss, path=path, callbacks=[Checkpoint(1), *more])
        learn.to_distributed(nprocs=2).fit(1, 0.1, resume=True)
        return weights(learn.model)

    with pytest.raises(OSError, match="crash"):
        job("broken", failing_at(2))
    close(job("broken"), job("whole"), 0)


@pytest.mark.parametrize("form", ["loss_func", "compute_loss"])
@pytest.mark.parametrize("fn", [F.l1_loss, F.mse_loss, F.huber_loss])
def test_torchs_losses_keep_their_weights(fn, form):
    def loss(output, target):
        wanted = F.one_hot(target, 3).double()
        return fn(output, wanted, weight=1 + target[:, None] * wanted)

    require_one_process(launch(lambda: fit_with(distributed, loss, form, 19), 2)[0], loss, 19)


def summed_if_any(output, target):
    return ce(output, target, ignore_index=0, reduction="sum") if target.any() else output.sum() * 0


def declared_if_any(output, target):
    return Mean(masked_mean(output, target), (target > 0).sum()) if target.any() else output.sum() * 0


@pytest.mark.parametrize("loss", [summed_if_any, declared_if_any])
@pytest.mark.parametrize("every", [1, 2])
def test_a_plain_zero_for_a_batch_without_labels_counts_for_nothing(loss, every):
    x, y = items(16).tensors
    y[:] = torch.tensor([0, 0, 1, 2, 2, 1, 0, 0, 1, 1, 2, 0, 0, 0, 2, 1])
    if loss is summed_if_any:
        y[:4] = 0
    data = TensorDataset(x, y)

    def job():
        learn = learner(data, None, 2, compute_loss=lambda m, b: loss(m(b[0]), b[1]), callbacks=[Accumulate(every)])
        learn.to_distributed().fit(1, 0.1)
        return weights(learn.model)

    bare = lambda o, t: getattr(result := loss(o, t), "value", result)
    close(launch(job, 2)[0], plain_loop(DataLoader(data, 4 * every), loss_func=bare)[0])


def test_a_term_on_the_model_whose_weight_starts_at_zero():
    def build(bs):
        model = Keeping(returns=False)
        learn = learner(bs=bs, model=model, loss_func=lambda o, t: ce(o, t) + 0.01 * learn.state.iteration * model.term)
        return learn

    train_both_ways(build)


def test_one_process_takes_nothing_more_from_an_iterator_in_its_loss():
    extra = iter(range(100))
    compute_loss = lambda m, b: each(m(b[0]), b[1]).sum() / len(b[1]) + 0 * next(extra)
    learner(valid=None, compute_loss=compute_loss).fit(1)
    assert next(extra) == 6


@pytest.mark.parametrize("form", ["loss_func", "large", "compute_loss"])
def test_a_loss_that_changes_its_arguments_in_place(form):
    def loss(output, target):
        output /= 2
        output[:, 0] -= 1
        return ce(output, target) + output.mean()

    require_one_process(launch(lambda: fit_with(distributed, loss, form, 19), 2)[0], loss, 19)


def test_a_compute_loss_that_takes_its_labels_out_of_the_batch():
    def compute_loss(model, batch):
        labels = batch.pop("y")
        return MERGING["a term only if there are positives"](model(**batch), labels)

    rows = [{"input": x, "y": y} for x, y in items(23)]
    train_both_ways(lambda bs: learner(DataLoader(rows, bs), None, compute_loss=compute_loss))


class Centring:
    """It keeps a running mean of the outputs."""

    centre = 0.0

    def __call__(self, output, target):
        loss = ce(output - self.centre, target)
        self.centre = 0.9 * self.centre + 0.1 * output.detach().mean(0)
        return loss


def test_a_loss_that_remembers_earlier_batches_is_gathered_or_refused():
    def job():
        return [fit_with(distributed, Centring(), form, 19, valid=None) for form in ("large", "compute_loss")]

    gathered, refused = launch(job, 2)[0]
    close(gathered[0], plain_loop(DataLoader(items(19), 8), None, 2, 0.02, torch.optim.SGD, Centring())[0])
    assert is_refusal(refused)


def test_a_comparison_that_is_switched_on_later_is_refused_at_once():
    def compute_loss(model, batch):
        losses = each(model(batch[0]), batch[1])
        return (losses.topk(len(losses) // 2).values if learn.state.iteration > 4 else losses).mean()

    learn = learner(160, None, 8, compute_loss=compute_loss)
    with pytest.raises(ValueError, match=r"the `mean` at test_losses.py:\d+ .*gather_batch"):
        learn.to_distributed(nprocs=2).fit(1)
    assert len(learn.recorder.losses) == 5


def test_time_first_sequences_as_long_as_the_batch():
    x, y = items(72).tensors
    data = TensorDataset(x.view(18, 4, 4), y.view(18, 4))
    time_first = lambda rows: [part.transpose(0, 1).contiguous() for part in default_collate(rows)]
    last_step = lambda o, t: (o[-1].argmax(-1) == t[-1]).double().mean()
    loss = lambda o, t: each(o.flatten(0, 1), t.flatten()).view(t.shape).sum(0).mean()

    def scores(spread, bs):
        loader = DataLoader(data, bs, collate_fn=time_first)
        learn = spread(learner(loader, loader, loss_func=loss, metrics=[last_step]))
        learn.fit(1, 0.1)
        return [*learn.recorder.losses, *learn.recorder.val_losses, *learn.recorder.metrics[0]]

    close(launch(lambda: scores(distributed, 4), 2)[0], scores(lambda learn: learn, 8))


def test_a_model_that_carries_its_hidden_state():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.rnn, self.hidden = nn.GRU(4, 3).double(), None

        def forward(self, x):
            output, hidden = self.rnn(x[None], self.hidden)
            self.hidden = hidden.detach()
            return output[0]

        def reset(self):
            self.hidden = None

    compute_loss = lambda m, b: MERGING["masked mean"](m(b[0]), b[1])
    train_both_ways(lambda bs: learner(24, None, bs, Recurrent(), compute_loss=compute_loss), 4)


def test_each_row_keeps_its_state_when_a_rank_is_left_with_one_item():
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.before = net(), None

        def forward(self, x):
            output = self.net(x if self.before is None else x + self.before[: len(x)])
            self.before = x
            return output

        def reset(self):
            self.before = None

    train_both_ways(lambda bs: learner(21, None, bs, Remembering()), 4)


def test_one_process_takes_an_output_that_cannot_be_rebuilt():
    class Twice(list):
        def __init__(self, output):
            super().__init__([output, output])

    learn = learner(8, None, loss_func=lambda twice, target: masked_mean(twice[0], target))
    learn.model.register_forward_hook(lambda module, inputs, output: Twice(output))
    learn.fit(1, 0.1)
    close(learn.model, plain_loop(DataLoader(items(8), 4), loss_func=masked_mean)[0])


def test_accumulation_in_one_process_is_never_refused():
    loss = COMPARING["in-batch negatives"]
    learn = learner(8, None, compute_loss=lambda m, b: loss(m(b[0]), b[1]), callbacks=[Accumulate(2)])
    learn.fit(1, 0.1)
    halves = lambda o, t: (loss(o[:4], t[:4]) + loss(o[4:], t[4:])) / 2
    close(learn.model, plain_loop(DataLoader(items(8), 8), loss_func=halves)[0])

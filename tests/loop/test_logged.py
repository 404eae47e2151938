"""Logged values and dict losses are those of one process."""

from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from learnlite import Alternating, Checkpoint, ClipGrad, Learner, Mean, Sum, Turn, launch, log
from tests.support import On, close, items, learner, net, plain_loop, raising, weights

pytestmark = pytest.mark.any_device


def logged(learn):
    return {name: (list(each.steps), list(each.values)) for name, each in learn.recorder.record.logged().items()}


def same(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        close(found[name], expected[name])


class Logging(nn.Module):
    def forward(self, x):
        positive = x[x > 0]
        log("mean", x.mean())
        log("items", Sum(len(x)))
        log("positive", Mean(positive.mean(), len(positive)))
        return x


def test_a_models_values_are_those_of_the_whole_batch(everywhere):
    def job(spread):
        learn = spread(learner(25, bs=4, model=net(Logging())))
        learn.fit(1, 0.1)
        return logged(learn)

    seen = []
    model = net(nn.Identity())
    model[1].register_forward_hook(lambda *call: seen.append(call[2].detach()))
    plain_loop(torch.utils.data.DataLoader(items(25), 8), model)
    model(items(7, 1).tensors[0])
    expected = {}
    for name, fn in {"mean": torch.mean, "items": len, "positive": lambda x: x[x > 0].mean()}.items():
        *training, validation = (float(fn(x)) for x in seen)
        expected |= {name: ([0, 1, 2, 3], training), f"valid_{name}": ([4], [validation])}
    for found in everywhere(job):
        same(found, expected)


def test_one_rank_may_log_alone_and_a_gathered_loss_counts_once(launched):
    def loss_func(output, target):
        log("rows", Sum(len(target)))
        return F.cross_entropy(output, target).sqrt()

    def job(spread):
        learn = spread(learner(16, None, loss_func=loss_func))
        learn.fit(1, callbacks=On(rank=1, step_end=lambda _, state: state.iteration and log("late", 3)))
        return logged(learn)

    assert launched(job) == [{"rows": ([0, 1], [8, 8]), "late": ([1], [3])}] * 2


def test_clipping_logs_the_norm_before_it():
    learn = learner(4, None)
    learn.fit(1, callbacks=ClipGrad(1e-3))
    model, _ = plain_loop([items(4).tensors])
    close(logged(learn)["grad_norm"], ([0], [torch.cat([p.grad.flatten() for p in model.parameters()]).norm()]))


def test_a_value_that_is_computed_again_counts_once():
    def compute_loss(model, batch):
        return F.cross_entropy(checkpoint(model, batch[0], use_reentrant=False), batch[1])

    learn = learner(4, None, model=net(Logging()), compute_loss=compute_loss, opt_func=torch.optim.LBFGS)
    learn.fit(1, 0.1)
    assert logged(learn)["items"] == ([0], [4])


def test_turns_that_log_one_name_are_kept_apart():
    def turn(module, value):
        return Turn(module, lambda model, batch: log("x", value) or F.cross_entropy(model(batch[0]), batch[1]))

    model = net()
    learn = learner(4, None, model=model, step=Alternating(turn(model[0], 1), turn(model[2], 5)))
    learn.fit(1)
    assert logged(learn) == {"x": ([0], [1]), "x_2": ([0], [5])}


def test_logged_values_survive_a_resume():
    def job(path, failing):
        watch = On(
            epoch_begin=lambda _, state: log("epoch", state.epoch),
            batch_end=lambda _, state: state.iteration == failing and raising(KeyError()),
        )
        watch.changes_training = False
        learn = learner(model=net(Logging()), path=path)
        learn.fit(2, 0.1, callbacks=[Checkpoint(2), watch], validate_every=4, resume=True)
        return logged(learn)

    with pytest.raises(KeyError):
        job("cut", 9)
    assert job("cut", None) == job("whole", None)


def test_the_record_is_flushed_during_a_long_epoch():
    counts = []
    learn = learner(1200, None, bs=2, model=net(Logging()))
    learn.fit(1, callbacks=On(flush=lambda learn, _: counts.append(len(logged(learn)["mean"][0]))))
    assert counts[0] <= 250 and counts[-1] == 600


def test_log_takes_one_number_and_does_nothing_outside_a_fit():
    with pytest.raises(ValueError, match=r"'x' and shape \(4, 3\)"):
        learner().fit(1, callbacks=On(loss_begin=lambda _, state: log("x", state.last_output)))
    learn = learner(model=net(Logging()))
    learn.fit(1)
    before = logged(learn)
    learn.validate()
    learn.model(items(1).tensors[0].to(learn.device))
    assert logged(learn) == before


def summed_terms(output, target):
    return {"fit": F.cross_entropy(output, target, reduction="sum"), "size": output.square().sum() * 0.1}


def terms_and_extras(output, target):
    kept = target > 0
    fit = (F.cross_entropy(output, target, reduction="none") * kept).sum() / kept.sum().clamp(min=1)
    spread = output.square().mean().sqrt()
    hits = (output.argmax(-1) == target).double()
    return {
        "loss": fit + 0.3 * spread,
        "fit": fit.detach(),
        "spread": spread.item(),
        "perplexity": fit.exp(),
        "share": hits.mean(),
        "hits": Sum(hits.sum()),
    }


def one_term(output, target):
    loss = F.cross_entropy(output, target)
    return {"loss": loss, "perplexity": loss.exp()}


def total(entries):
    return entries["loss"] if "loss" in entries else sum(entries.values())


@pytest.mark.parametrize("terms", [summed_terms, terms_and_extras, one_term])
def test_a_dict_loss_trains_and_logs_as_one_process(terms):
    def fitted(bs, spread):
        results = []
        for loss in {"loss_func": terms}, {"compute_loss": lambda model, batch: terms(model(batch[0]), batch[1])}:
            learn = spread(learner(25, 15, bs=bs, **loss))
            learn.fit(1, 0.01)
            results.append((weights(learn.model), logged(learn)))
        return results

    steps = []
    model, _ = plain_loop(
        torch.utils.data.DataLoader(items(25), 12),
        lr=0.01,
        loss_func=lambda *both: steps.append(terms(*both)) or total(steps[-1]),
    )
    alone = fitted(12, lambda learn: learn)
    for trained, found in *alone, *launch(lambda: fitted(4, Learner.to_distributed), 3)[0]:
        close(trained, model)
        same(found, alone[0][1])
    for name in steps[0].keys() - {"loss"}:
        expected = [torch.as_tensor(getattr(step[name], "value", step[name]), dtype=float).item() for step in steps]
        close(alone[0][1][name], ([0, 1, 2], expected))


def test_a_validations_terms_add_up_to_its_loss():
    learn = learner(valid=11, loss_func=summed_terms)
    learn.fit(1, 0.01)
    close(logged(learn)["valid_fit"][1][0] + logged(learn)["valid_size"][1][0], learn.recorder.val_losses[0])


@pytest.mark.gpu
def test_a_dict_loss_is_logged_over_the_gpus_of_to_parallel():
    def fitted(spread):
        learn = spread(learner(14, bs=7, compute_loss=lambda model, batch: terms_and_extras(model(batch[0]), batch[1])))
        learn.fit(1, 0.01)
        return logged(learn)

    same(fitted(lambda learn: learn.to_parallel([0, 1])), fitted(lambda learn: learn))


def test_an_entry_that_is_no_number_is_named():
    with pytest.raises(ValueError, match=r"'logits' is shape \(4, 3\)"):
        learner(loss_func=lambda output, target: {"loss": output.sum(), "logits": output}).fit(1)


def test_a_failed_fit_in_a_world_of_one_keeps_its_values():
    learn = learner().to_distributed(nprocs=1)
    fail = On(batch_begin=lambda _, state: raising(KeyError()) if state.iteration == 2 else log("one", 1))
    with pytest.raises(KeyError):
        learn.fit(1, callbacks=fail)
    assert list(learn.recorder.history.logged["one"][1]) == [1, 1]


def test_an_ordered_dict_keeps_its_plain_numbers():
    learn = learner(4, None, loss_func=lambda *both: OrderedDict(loss=F.cross_entropy(*both), beta=0.5))
    learn.fit(1)
    assert logged(learn) == {"beta": ([0], [0.5])}

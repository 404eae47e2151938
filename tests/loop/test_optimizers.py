"""Optimizers that need more than `step()`, and groups that the user has made."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from learnlite import Checkpoint, ClosureStep
from tests.support import SGD, On, close, items, learner, net, plain_loop, raising, weights

BATCHES = DataLoader(items(23), 8)


class ScheduleFree(torch.optim.Optimizer):
    """Trains between its iterate `z` and their average, which is what it evaluates."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "steps": 0, "training": False})

    def train(self):
        self._move(True, 0.1)

    def eval(self):
        self._move(False, 1 - 1 / 0.9)

    @torch.no_grad()
    def _move(self, training, weight):
        (group,) = self.param_groups
        if group["training"] != training:
            for p, state in self.state.items():
                p.lerp_(state["z"], weight)
        group["training"] = training

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        assert group["training"]
        group["steps"] += 1
        for p in (p for p in group["params"] if p.grad is not None):
            z, share = self.state[p].setdefault("z", p.clone()), 1 / group["steps"]
            p.lerp_(z, share).add_(p.grad, alpha=group["lr"] * (0.9 * (1 - share) - 1))
            z.sub_(p.grad, alpha=group["lr"])


def schedule_free_loop(steps):
    """The model in its optimizer's eval mode, and its validation loss."""
    opt = ScheduleFree((model := net()).parameters())
    opt.train()
    plain_loop((list(BATCHES) * 2)[:steps], model, opt_func=lambda *_, lr: opt)
    opt.eval()
    x, y = items(7, 1).tensors
    return model, F.cross_entropy(model(x), y).item()


def test_a_schedule_free_optimizer_is_switched_for_training_and_validation(everywhere):
    def job(spread):
        learn = spread(learner(opt_func=ScheduleFree))
        learn.fit(2)
        return learn.model, learn.recorder.val_losses, learn.validate()

    model, recorded, after = everywhere(job)[-1]
    close(model, schedule_free_loop(6)[0])
    close(recorded + after, [schedule_free_loop(steps)[1] for steps in (3, 6, 6)])


def test_validating_and_saving_in_mid_epoch_see_the_average_and_change_nothing(everywhere):
    def look(learn, state):
        if state.train and state.iteration == 1:
            learn.scores = learn.validate()
            learn.save("midway")
            if learn.world.rank == 0:
                learn.scores += learn.validate(local=True)

    def job(spread):
        watched, plain = (spread(learner(opt_func=ScheduleFree)) for _ in range(2))
        watched.fit(1, callbacks=[On(batch_end=look)])
        plain.fit(1)
        return watched.scores, torch.equal(weights(watched.model), weights(plain.model))

    scores, unchanged = everywhere(job)[0]
    model, loss = schedule_free_loop(2)
    close(scores, [loss, loss])
    close(learner().load("midway", with_opt=False).model, model)
    assert unchanged


def test_a_schedule_free_optimizer_resumes_bit_for_bit(tmp_path):
    def fit(path, *callbacks):
        learn = learner(opt_func=ScheduleFree, path=path, callbacks=[Checkpoint(5, keep=1)]).to_distributed(nprocs=2)
        learn.fit(2, callbacks=callbacks, resume=True)
        return weights(learn.model)

    with pytest.raises(KeyError):
        fit("cut", On(batch_begin=lambda _, state: state.iteration == 5 and raising(KeyError())))
    (path,) = tmp_path.glob("cut/models/**/step-*.pth")
    close(learner().load(path, with_opt=False).model, schedule_free_loop(5)[0])
    assert torch.equal(fit("cut"), fit("whole"))


class Sam(torch.optim.Optimizer):
    """As it is usually written: around a base optimizer, and through `.data`. It leaves zeroing to the closure."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.base = SGD(self.param_groups, lr)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        climbs = {p: 0.3 * p.grad for p in self.param_groups[0]["params"]}
        for p, climb in climbs.items():
            p.data.add_(climb)
        torch.enable_grad()(closure)()
        for p, climb in climbs.items():
            p.data.sub_(climb)
        self.base.step()


class Zeroing(torch.optim.SGD):
    def step(self, closure):
        for p in self.param_groups[0]["params"]:
            p.grad.data.zero_()
        return super().step(closure)


def closure_loop(opt_func, rates):
    def closure():
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()

    opt = opt_func((model := net()).parameters())
    for opt.param_groups[0]["lr"] in rates:
        for x, y in BATCHES:  # noqa: B007
            closure()
            opt.step(closure)
    return model


@pytest.mark.parametrize("opt_func", [Sam, Zeroing])
def test_the_closure_computes_once_weights_or_gradients_have_changed(everywhere, opt_func):
    def job(spread):
        spread(learn := learner(opt_func=opt_func, step=ClosureStep())).fit(2, 0.1)
        return learn.model

    close(everywhere(job)[-1], closure_loop(opt_func, [0.1, 0.1]))


@pytest.mark.parametrize("opt_func", [torch.optim.Adam, partial(torch.optim.LBFGS, max_iter=1)])
def test_an_unchanged_point_is_not_evaluated_twice(opt_func):
    calls = []
    count = On(backward_begin=lambda *_: calls.append(1))
    learner(12, opt_func=opt_func, step=ClosureStep(), callbacks=[count]).fit(1)
    assert len(calls) == 3


def test_a_wrapped_optimizers_state_is_saved_and_its_rate_still_follows():
    first, second = (learner(bs=8, opt_func=Sam, step=ClosureStep()) for _ in range(2))
    first.fit(1, 0.1)
    second.load(first.save("sam")).fit(1, 0.05)
    close(second.model, closure_loop(Sam, [0.1, 0.05]))


def with_groups(opt_func, **options):
    learn = learner(bs=8, **options)
    matrices, biases = ([p for p in learn.model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    learn.opt = opt_func([{"params": matrices}, {"params": biases, "weight_decay": 0.0}])
    return learn


@pytest.mark.parametrize("opt_func", [torch.optim.AdamW, SGD], ids=["decays by default", "does not"])
def test_wd_spares_a_group_without_decay(opt_func):
    learn, expected = with_groups(opt_func, wd=0.3), with_groups(partial(opt_func, lr=0.1, weight_decay=0.3))
    learn.to_distributed(nprocs=2).fit(1, 0.1)
    plain_loop(DataLoader(items(23), 16), expected.model, opt_func=lambda *_, lr: expected.opt)
    close(learn.model, expected.model)


def test_a_slice_over_groups_that_are_no_layers_is_refused():
    with pytest.raises(ValueError, match="group 1.*biases.*a rate for each of its 2 groups"):
        with_groups(torch.optim.AdamW).fit(1, slice(1e-4, 1e-2))


def test_assigned_layer_groups_take_a_slice_and_wd():
    learn = learner()
    learn.opt = SGD([{"params": learn.model[i].parameters()} for i in (0, 2)])
    learn.fit(1, slice(1e-4, 1e-2), wd=0.1)
    assert [(group["lr"], group["weight_decay"]) for group in learn.opt.param_groups] == [(1e-4, 0.1), (1e-2, 0.1)]

"""One process: events, changes, optimizers, and a beginner's mistakes."""

import copy
import os
import signal
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learnlite import Callback, DataBunch, Learner, LearnerCallback, accuracy
from learnlite.loop.events import EVENTS
from tests.loaders.test_shard import Continuing, Rows
from tests.support import On, close, items, learner, net, plain_loop, weights


def test_a_fit_equals_a_plain_loop_with_the_optimizers_own_defaults():
    learn = learner(opt_func=torch.optim.AdamW)
    learn.fit(2)
    model, losses = plain_loop(DataLoader(items(23), 4), epochs=2, lr=1e-3, opt_func=torch.optim.AdamW)
    close(learn.model, model)
    close(learn.recorder.losses, losses)
    assert type(learn.opt) is torch.optim.AdamW and learn.opt.param_groups[0]["fused"]


def test_events_come_in_order():
    seen = []
    log = On(**{event[3:]: partial(lambda name, *_: seen.append(name), event) for event in EVENTS})
    learner(4, 4, callbacks=[log]).fit(1)
    validation = ["on_validate_begin", "on_batch_begin", "on_loss_begin", "on_batch_end", "on_validate_end"]
    ending = ["on_epoch_end", "on_flush", "on_train_end", "on_flush"]
    assert seen == [*EVENTS[:8], *validation, "on_report", "on_flush", *ending]


def test_callbacks_run_by_order_and_read_through_to_the_learner():
    seen = []

    class Named(LearnerCallback):
        def __init__(self, learn, name, order):
            super().__init__(learn)
            self.name, self._order = name, order

        def on_report(self, epoch):
            seen.append((self.name, epoch, len(self.recorder.val_losses)))

    learn = learner(callback_fns=[partial(Named, name="made", order=0)])
    learn.callbacks += [Named(learn, "late", 1), Named(learn, "given", 0), Named(learn, "early", -15)]
    learn.fit(1)
    assert seen == [("early", 0, 0), ("given", 0, 1), ("made", 0, 1), ("late", 0, 1)]
    assert learn.named.name == "made"


def test_returned_values_replace_the_loops():
    changes = On(
        batch_begin=lambda _, s: {"last_input": -s.last_input, "last_target": 2 - s.last_target},
        loss_begin=lambda _, s: {"last_output": 2 * s.last_output},
        backward_begin=lambda _, s: {"last_loss": 3 * s.last_loss, "stop_training": False},
    )
    learn = learner(callbacks=[changes])
    learn.fit(1, 0.01)
    batches = [(-x, 2 - y) for x, y in DataLoader(items(23), 4)]
    close(learn.model, plain_loop(batches, lr=0.01, loss_func=lambda o, t: 3 * F.cross_entropy(2 * o, t))[0])


def test_spread_arguments_and_transforms():
    x, y = items(8).tensors
    data = DataBunch([((x, x), (y, 2.0))], [((x, x), (y, 1.0))], dl_tfms={"train": lambda b: ((b[0][0], 0 * x), b[1])})
    model = nn.Bilinear(4, 4, 3, bias=False).double()
    learn = Learner(data, model, loss_func=lambda o, t, k: k * F.cross_entropy(o, t), silent=True, device="cpu")
    learn.fit(1, 0.0)
    close(learn.recorder.losses, [2 * torch.tensor(3.0).double().log().item()])
    close(learn.recorder.val_losses, [F.cross_entropy(model(x, x), y).item()])


def test_predictions_without_targets_leave_modes_and_random_state_alone():
    x = items(7).tensors[0]
    learn, state = learner(model=net(nn.Dropout())), torch.get_rng_state()
    outputs, targets = learn.get_preds(DataLoader(TensorDataset(x), 3, shuffle=True), activ=torch.sigmoid)
    assert targets is None and learn.model.training and torch.equal(state, torch.get_rng_state())
    close(outputs, learn.model.eval()(x).sigmoid().detach())


def test_a_step_budget_cuts_no_validation_short():
    budget = On(batch_end=lambda _, s: dict.fromkeys(["stop_training", "stop_epoch"], s.iteration >= 2 or not s.train))
    learn = learner(valid=20, callbacks=[budget])
    learn.fit(2, 0.1)
    x, y = items(20, 1).tensors
    close([learn.recorder.val_losses, learn.validate()], [[F.cross_entropy(learn.model(x), y).item()]] * 2)
    assert len(learn.recorder.losses) == 3 and len(learn.get_preds()[0]) == 20


def test_each_prediction_pass_draws_anew_and_orders_the_leaves_that_are_rows():
    def compute_loss(model, batch):
        return model(batch[0]).sum(), (batch[0], torch.rand(1, 2)), batch[1]

    learn, loader = learner(compute_loss=compute_loss), DataLoader(items(8), 2, shuffle=True)
    (rows, first), (_, second) = (learn.get_preds(loader)[0] for _ in range(2))
    assert torch.equal(rows, items(8).tensors[0]) and not torch.equal(first, second)


def test_validate_inside_a_fit_keeps_the_carried_state():
    look = On(batch_end=lambda learn, s: learn.validate() if s.train else None)
    learn = learner(Rows(), Rows(), 4, Continuing(), callbacks=[look])
    learn.fit(1, 0.01)
    assert learn.model.checked == 7 + 9 * 7
    assert learn.lr_find(num_it=3) > 0


def test_the_optimizers_own_settings_survive_wd_and_split():
    learn, outside = learner(opt_func=torch.optim.AdamW), nn.Parameter(torch.ones(1))
    learn.opt.add_param_group({"params": [outside], "weight_decay": 0.3})
    learn.fit(1, 0.05, wd=0.1)
    learn.split(learn.model[2]).fit(1)
    assert [(g["lr"], g["weight_decay"]) for g in learn.opt.param_groups] == [(0.05, 0.01)] * 2 + [(0.05, 0.3)]
    with pytest.raises(RuntimeError, match="between two fits"):
        learn.fit(1, callbacks=[On(epoch_begin=lambda learn, _: setattr(learn, "opt", None))])
    learn.opt = torch.optim.SGD(learn.model.parameters())
    with pytest.raises(ValueError, match="assigned"):
        learn.split(learn.model[2])


def test_ctrl_c_waits_for_the_update():
    press = On(backward_end=lambda _, s: os.kill(os.getpid(), signal.SIGINT) if s.iteration == 1 else None)
    learn = learner(callbacks=[press]).to_distributed()
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, 0.1)
    close(learn.model, plain_loop(list(DataLoader(items(23), 4))[:2])[0])
    assert type(learn.model) is nn.Sequential and signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("opt_func", "dtype", "fused"),
    [
        (torch.optim.SGD, torch.float32, True),
        (torch.optim.Adagrad, torch.float64, True),
        (torch.optim.SGD, torch.bfloat16, False),
        (partial(torch.optim.Adam, fused=False), torch.float32, False),
        (partial(torch.optim.Adam, foreach=True), torch.float32, False),
        (torch.optim.RMSprop, torch.float32, False),
    ],
)
def test_fused_kernels_only_where_safe_and_not_overruled(opt_func, dtype, fused):
    data = TensorDataset(items(8).tensors[0].to(dtype), items(8).tensors[1])
    learn = learner(data, None, model=net().to(dtype), opt_func=opt_func)
    learn.fit(1, 0.1)
    assert bool(learn.opt.param_groups[0].get("fused")) == fused
    close(learn.model.double(), plain_loop(DataLoader(data, 4), net().to(dtype), opt_func=opt_func)[0].double(), 1e-6)


def test_a_gradient_with_other_strides_is_not_fused():
    def restride(learn, _):
        learn.model[0].weight.grad = learn.model[0].weight.grad.t().contiguous().t()

    learn = learner(opt_func=torch.optim.Adam, callbacks=[On(backward_end=restride)])
    learn.fit(1, 0.1)
    close(learn.model, plain_loop(DataLoader(items(23), 4), opt_func=torch.optim.Adam)[0])


def test_layer_groups_freezing_and_rates(everywhere):
    start = net(nn.Linear(5, 5))

    def job(spread):
        learn = spread(learner(model=copy.deepcopy(start)))
        learn.split([learn.model[1], learn.model[3]]).freeze().fit(1, slice(0.1))
        frozen, rates = weights(learn.model[:2]), [[group["lr"] for group in learn.opt.param_groups]]
        learn.unfreeze().fit(1, slice(1e-3, 1e-1), wd=0.5)
        return (
            frozen,
            weights(learn.model[:2]),
            rates + [[g[key] for g in learn.opt.param_groups] for key in ("lr", "weight_decay")],
        )

    frozen, unfrozen, settings = everywhere(job)[0]
    assert torch.equal(frozen, weights(start[:2])) and (frozen != unfrozen).all()
    close(settings, [[0.01, 0.01, 0.1], [1e-3, 1e-2, 1e-1], [0.5] * 3])


def test_compile_keeps_the_answer_and_the_keys(launched):
    def job(spread):
        graphs = []
        learn = spread(learner(16, 8)).compile(backend=lambda graph, _: graphs.append(graph) or graph)
        learn.fit(1, 0.1)
        return weights(learn.model), list(torch.load(learn.save("compiled"))["model"]), len(graphs)

    trained, keys, graphs = launched(job)[0]
    close(trained, plain_loop(DataLoader(items(16), 8))[0])
    assert keys == list(net().state_dict()) and graphs


class Misspelt(Callback):
    def on_epoch_ends(self):
        return None


class Greedy(Callback):
    def on_epoch_end(self, last_metric, **_):
        return None


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda make: make(loss_func=None).fit(1), "no loss.*loss_func"),
        (lambda make: make(loss_func=nn.CrossEntropyLoss).fit(1), "pass an instance"),
        (lambda make: make(loss_func=partial(F.cross_entropy, reduction="none")).fit(1), r"one value.*\(4,\)"),
        (lambda make: DataBunch(items(4)), "train_dl must be a DataLoader.*DataBunch.create"),
        (lambda make: DataBunch.create(DataLoader(items(4))), "takes datasets"),
        (lambda make: make().validate(items(4)), "must be a DataLoader"),
        (lambda make: make(valid=None).validate(), "no validation loader"),
        (lambda make: make(metrics=[lambda o, t: o.argmax(1) == t]).fit(1), r"one number.*\(4,\)"),
        (lambda make: make(metrics=[accuracy], compute_loss=lambda m, b: m(b[0]).sum()).fit(1), "loss, output, target"),
        (lambda make: make(callbacks=[Misspelt()]).fit(1), "on_epoch_ends.*Did you mean 'on_epoch_end'"),
        (lambda make: make(callbacks=[Greedy()]).fit(1), "Did you mean 'last_metrics'"),
        (lambda make: make(callbacks=[Misspelt]).fit(1), "callback_fns"),
        (lambda make: make(callbacks=[On(batch_begin=lambda *_: {"stop_trainig": 1})]).fit(1), "'stop_training'"),
        (lambda make: make([{"x": torch.zeros(2)}]).fit(1), "pair.*compute_loss"),
        (lambda make: make().to_distributed([0, -1]), "no GPU -1"),
        (lambda make: make().to_distributed("0,1"), r"such as \[0, 1\]"),
        (lambda make: make().to_distributed(nproc=2), "Did you mean 'nprocs'"),
        (lambda make: make(path="/proc/learnlite").to_distributed().fit(1), "Cannot write history to /proc/learnlite"),
        (lambda make: make().freeze(), "split"),
        (lambda make: make().fit(1, [0.1, 0.2]), "1 group"),
    ],
)
def test_mistakes_get_a_clear_message_before_any_update(mistake, message):
    model = net()
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        mistake(partial(learner, model=model))
    close(model, net(), 0)

"""A sharded fit gives the result of one process."""

import traceback
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from learnlite import EMA, Accumulate, Alternating, ClipGrad, Turn, gather_batch, launch
from tests.scores.catalogue import COMPARING, MERGING, ce
from tests.sharded.cases import ADAMW, Tower, by_row, gradient_penalty, penalty, recomputed, tower
from tests.support import DEVICE, SGD, On, close, items, net, plain_loop, weights

pytestmark = pytest.mark.any_device


def tied():
    model = Tower(finish=lambda m, x, h: m.head(h) + m.again(h)[:, :3], again=lambda: nn.Linear(5, 3))
    model.again.weight, model.blocks[2].up.weight = model.head.weight, model.blocks[0].up.weight
    model.blocks.append(model.blocks[1])
    return model


def with_heads():
    def finish(model, x, hidden):
        return by_row(model.heads[0], model.head(hidden), x[:, 0] > 1)

    return Tower(finish=finish, heads=lambda: nn.ModuleList(nn.Linear(3, 3) for _ in range(2)))


def adapted():
    def run(model, block, x):
        return block(x) + block.adapter(x)

    model = Tower(run).requires_grad_(False)
    for block in model.blocks:
        block.adapter = nn.Sequential(nn.Linear(5, 1), nn.Linear(1, 5)).double()
    return model


def in_groups(bs):
    learn = tower(bs, wd_bn_bias=False, callbacks=[On(epoch_end=lambda learn, _: learn.unfreeze())])
    return learn.split([learn.model.blocks[1], learn.model.head]).freeze_to(1)


def on_a_hidden_layer(bs):
    model, seen = Tower(), []
    model.blocks[3].up.register_forward_hook(lambda _, __, output: seen.append(output))
    return tower(bs, model, compute_loss=lambda m, batch: (m(batch[0]), ce(seen.pop(), batch[1]))[1])


def in_turns(bs):
    def loss(model, batch):
        return ce(model["b"](model["a"](batch[0])), batch[1])

    model = nn.ModuleDict({"a": Tower(finish=lambda m, x, h: h[:, :4]), "b": net()})
    return tower(bs, model, step=Alternating(Turn(model["a"], loss), Turn(model["b"], loss)))


def constrain(learn, _):
    for p in learn.model.parameters():
        p.data.clamp_(-0.4, 0.4)
    learn.model.head.weight.data[2].zero_()
    learn.model.stem.weight.data /= learn.model.stem.weight.data.norm()


def hooked(bs):
    model = Tower()
    model.blocks[0].up.weight.register_hook(lambda gradient: gradient * torch.arange(5, device=gradient.device))
    return tower(bs, model, opt_func=SGD)


def scaled(model, x, hidden):
    return model.head(hidden) * model.scale.exp() + model.blocks[0].up.bias[:3]


def clip_by_hand(learn, _):
    nn.utils.clip_grad_norm_(learn.model.parameters(), 0.2)


def in_pairs(model, batch):
    return COMPARING["in-batch negatives"](gather_batch(model(batch[0])), None)


@torch.inference_mode()
def infer(learn, _):
    learn.model(torch.ones(1, 4, dtype=torch.float64, device=learn.device))


class Subclassed(torch.optim.AdamW):
    pass


CASES = {
    "uneven batches": partial(tower, n=17),
    "accumulation": partial(tower, callbacks=[Accumulate(2)], opt_func=SGD),
    "clipping": partial(tower, callbacks=[ClipGrad(0.2)], opt_func=SGD),
    "clipping by the largest element": partial(tower, callbacks=[ClipGrad(0.05, torch.inf)], opt_func=SGD),
    "clipping by hand": partial(tower, callbacks=[On(backward_end=clip_by_hand)], opt_func=SGD),
    "kept gradients": partial(tower, callbacks=[On(step_end=lambda _, s: {"skip_zero": s.num_batch == 0})]),
    "layer groups that thaw": in_groups,
    "adapters": lambda bs: tower(bs, adapted()),
    "a head for some rows, and one for none": lambda bs: tower(bs, with_heads(), callbacks=[Accumulate(2)]),
    "blocks that a rank skips": lambda bs: tower(bs, Tower(lambda m, block, x: by_row(block, x, x[:, 1] > 0))),
    "tied weights and a block used twice": lambda bs: tower(bs, tied()),
    "a single number, and a weight read from outside": lambda bs: tower(
        bs, Tower(finish=scaled, scale=lambda: nn.Parameter(torch.tensor(0.1)))
    ),
    "a recurrent layer": lambda bs: tower(
        bs, Tower(finish=lambda m, x, h: m.rnn(h[None])[0][0], rnn=lambda: nn.GRU(5, 3))
    ),
    "checkpointing": lambda bs: tower(bs, Tower(recomputed(False))),
    "reentrant checkpointing": lambda bs: tower(bs, Tower(recomputed(True))),
    "checkpointing inside a unit": lambda bs: tower(
        bs, Tower(finish=lambda m, x, h: checkpoint(m.blocks[0].up, h, use_reentrant=False))
    ),
    "a moving average": lambda bs: tower(bs, callbacks=[EMA(0.6)]),
    "a callback that changes weights": partial(tower, callbacks=[On(step_end=constrain)]),
    "a hook on a gradient": hooked,
    "two optimizers": in_turns,
    "an optimizer that reads rows and columns": partial(tower, opt_func=torch.optim.Adafactor),
    "a subclass of a fused optimizer": partial(tower, opt_func=partial(Subclassed, fused=True)),
    "a call in inference mode": partial(tower, callbacks=[On(0, train_begin=infer)]),
    "an optimizer with a closure": partial(tower, opt_func=partial(torch.optim.LBFGS, max_iter=2), n=5),
    "a loss with two counts": partial(tower, loss_func=MERGING["ignored targets plus a term"]),
    "a loss that compares items": partial(tower, loss_func=COMPARING["dice per class"]),
    "a term that some ranks skip": partial(
        tower, compute_loss=lambda m, b: MERGING["a term only if there are positives"](m(b[0]), b[1])
    ),
    "gather_batch": partial(tower, compute_loss=in_pairs),
    "a penalty on the weights": partial(tower, compute_loss=lambda m, b: ce(m(b[0]), b[1]) + penalty(m.blocks[1])),
    "a penalty on the gradient": partial(tower, compute_loss=gradient_penalty),
    "a loss on a hidden layer": on_a_hidden_layer,
}


ON_GPUS = ("accumulation", "clipping", "a moving average", "blocks that a rank skips", "reentrant checkpointing")
if DEVICE != "cpu":  # simulated ones are slow
    CASES = {name: CASES[name] for name in (*ON_GPUS, "a single number, and a weight read from outside")}


def outcome(learn):
    if learn.compute_loss or learn.step:  # its check is most of the time, and validation would repeat it
        learn.data.valid_dl = None
    rates = slice(0.01, 0.03) if len(learn.layer_groups) > 1 else 0.02
    learn.fit(2, rates)
    return weights(learn.model), learn.recorder.losses, learn.recorder.val_losses


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    def job():
        found = {}
        for name, make in CASES.items():
            learn = make(2)
            learn.path = folder
            try:
                found[name] = outcome(learn.to_distributed(shard=True, timeout=30))
            except Exception as error:
                found[name] = "".join(traceback.format_exception(error))
        return found

    folder = tmp_path_factory.mktemp("sharded")
    return launch(job, 3)


@pytest.mark.xdist_group("sharded")  # so that the fixture runs once
@pytest.mark.parametrize("name", CASES)
def test_three_ranks_equal_one_process_with(name, outcomes):
    expected = outcome(CASES[name](6))
    for rank in outcomes:
        assert not isinstance(rank[name], str), rank[name]
        for actual, wanted in zip(rank[name], expected):
            close(actual, wanted)


def test_two_fits_equal_a_plain_loop_and_predict_alike(everywhere):
    def job(spread):
        learn = spread(tower(4, n=17), shard=[nn.LayerNorm])
        learn.fit(1, 0.02)
        learn.fit(1, 0.02)
        return weights(learn.model), learn.get_preds()[0]

    model, _ = plain_loop(DataLoader(items(17), 8), Tower(), 2, 0.02, ADAMW)
    for trained, predictions in everywhere(job):
        close(trained, model)
        close(predictions, model(items(7, 1).tensors[0]).detach())

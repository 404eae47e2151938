from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset

from learnlite import Accumulate, Alternating, ClosureStep, Schedule, Sum, Turn
from tests.support import On, close, items, learner, net, plain_loop, weights


@pytest.mark.parametrize(
    ("opt_func", "step"),
    [(partial(torch.optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe"), None), (torch.optim.Adam, ClosureStep())],
)
def test_a_closure_sees_the_global_loss(everywhere, opt_func, step):
    x, y = items(7).tensors
    x[4:] *= 5

    def job(spread):
        learn = spread(learner(TensorDataset(x, y), None, opt_func=opt_func, step=step))
        learn.fit(1, 0.5)
        learn.fit(1, 0.5)
        return weights(learn.model), learn.recorder.losses

    model = net()
    opt = opt_func(model.parameters(), lr=0.5)

    def closure():
        opt.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        return loss

    expected = [opt.step(closure).item() for _ in range(2)]
    for trained, recorded in everywhere(job):
        close(trained, model)
        close(recorded, expected[1:])


class Waves(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weight = nn.Parameter(torch.randn(4, 3, dtype=torch.complex128))
        self.gain = nn.Parameter(torch.ones(()).double())
        self.register_buffer("phase", torch.randn(3, dtype=torch.complex128))

    def forward(self, x):
        return (x.to(torch.complex128) @ self.weight * self.phase).abs()

    def loss(self, output, target):
        return F.cross_entropy(output * self.gain, target)


def test_complex_weights_and_a_loss_that_is_a_method(everywhere):
    def job(spread):
        model = Waves()
        method = lambda given, batch: given.loss(given(batch[0]), batch[1]) if given is model else None
        spread(learner(model=model, opt_func=torch.optim.AdamW, compute_loss=method)).fit(2, 0.1)
        return weights(model)

    model = Waves()
    plain_loop(DataLoader(items(23), 8), model, 2, opt_func=torch.optim.AdamW, loss_func=model.loss)
    for trained in everywhere(job):
        close(trained, model)


def test_a_sum_over_ranks_inside_the_loss_leaves_out_stand_ins(everywhere):
    def job(spread):
        share = lambda o, t: Sum((o[:, 0] ** 2).sum() / learn.world.sum((o**2).sum()))
        learn = spread(learner(13, None, 2, loss_func=share))
        learn.fit(1, 0.1)
        return weights(learn.model), learn.recorder.losses

    model, expected = plain_loop(DataLoader(items(13), 6), loss_func=lambda o, t: (o[:, 0] ** 2).sum() / (o**2).sum())
    trained, recorded = everywhere(job, 3)[0]
    close(recorded, expected)
    close(trained, model)


def gan():
    torch.manual_seed(0)
    return nn.ModuleDict({"maker": nn.Linear(4, 4), "critic": net()}).double()


def maker_loss(model, batch):
    return F.softplus(-model["critic"](model["maker"](batch[0]))).mean()


def critic_loss(model, batch):
    return F.softplus(model["critic"](model["maker"](batch[0]))).mean() + F.softplus(-model["critic"](batch[0])).mean()


def test_generator_and_discriminator(everywhere):
    def build(model):
        turns = Turn(model["maker"], maker_loss), Turn(model["critic"], critic_loss, lr_scale=2)
        return learner(model=model, opt_func=torch.optim.Adam, step=Alternating(*turns))

    def job(spread):
        learn = spread(build(gan()))
        learn.fit(2, 0.05)
        learn.save("gan")
        return weights(learn.model), [len(opt.state) for opt in build(gan()).load("gan").opts]

    model = gan()
    opts = torch.optim.Adam(model["maker"].parameters(), 0.05), torch.optim.Adam(model["critic"].parameters(), 0.1)
    for batch in [*DataLoader(items(23), 8)] * 2:
        for opt, loss in zip(opts, (maker_loss, critic_loss)):
            model.zero_grad()
            loss(model, batch).backward()
            opt.step()
    for trained, saved in everywhere(job):
        close(trained, model)
        assert saved == [2, 4]


def test_alternating_turns_in_a_world_of_one():
    def trained(spread):
        model = gan()
        step = Alternating(Turn(model["maker"], maker_loss), Turn(model["critic"], critic_loss))
        spread(learner(model=model, step=step)).fit(1, 0.05)
        return model

    close(trained(lambda learn: learn.to_distributed()), trained(lambda learn: learn))


def test_fp16_overflow_on_one_rank_skips_the_update_and_the_schedule(everywhere):
    x, y = items(24).tensors

    def job(spread):
        overflow = On(
            rank=1, backward_begin=lambda _, s: {"last_loss": s.last_loss * (1e30 if s.iteration == 1 else 1)}
        )
        watch = On(batch_end=lambda learn, _: learn.trail.append(learn.world.gather(weights(learn.model).tolist())))
        halving = Schedule(partial(StepLR, step_size=1, gamma=0.5), per="step")
        learn = spread(
            learner(TensorDataset(x.float(), y), None, model=net().float(), callbacks=[overflow, watch, halving])
        )
        learn.trail = []
        learn.to_fp16().fit(1, 0.1)
        return learn.trail, learn.recorder.lrs

    trail, rates = everywhere(job)[0]
    assert all(first == second for first, second in trail)
    assert trail[0] == trail[1] != trail[2] and rates == [0.1, 0.05, 0.05]


@pytest.mark.parametrize(("method", "dtype"), [("to_bf16", torch.bfloat16), ("to_fp16", torch.float16)])
def test_mixed_precision_stays_near_full_precision(method, dtype):
    x, y = items(32).tensors
    data, types = TensorDataset(x.float(), y), set()
    look = On(loss_begin=lambda _, s: types.add(s.last_output.dtype))
    learn = getattr(learner(data, data, model=net().float(), callbacks=[look, Accumulate(2)]), method)()
    learn.fit(1, 0.05)
    close(learn.model, plain_loop(DataLoader(data, 8), net().float(), lr=0.05)[0], 5e-3)
    assert types == {dtype} and weights(learn.model).dtype == torch.float32


def test_a_closure_step_refuses_accumulation():
    with pytest.raises(ValueError, match="closure step cannot"):
        learner(opt_func=torch.optim.LBFGS, callbacks=[Accumulate(2)]).fit(1)

"""However a sharded fit ends, the user has their own model back; and what cannot work says so."""

import copy
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from learnlite import EMA, RankFailure, SaveBest, launch
from learnlite.base.world import current_world
from learnlite.distributed.sharded.choice import choose_units, owned_parameters
from tests.sharded.cases import ADAMW, Block, Tower, tower
from tests.support import On, close, items, plain_loop, raising, weights


def after_two_steps(action, rank=1, event="backward_end"):
    return On(rank, **{event: lambda learn, state: action(learn) if state.iteration == 2 else None})


def after(steps, epochs=1):
    return plain_loop(list(DataLoader(items(14), 4))[:steps], Tower(), epochs, 0.02, ADAMW)[0]


def traces(model):
    """All that sharding could leave behind."""
    modules = [(type(m), sorted(vars(m)), len(m._forward_hooks), len(m._state_dict_hooks)) for m in model.modules()]
    return modules, [(id(p), type(p), p.shape, p.stride(), p.device, dict(vars(p))) for p in model.parameters()]


ENDINGS = {
    "its end": ([], type(None), 4),
    "a stop": ([after_two_steps(lambda _: {"stop_training": True})], type(None), 2),
    "an error": ([after_two_steps(lambda _: raising(KeyError("mine")))], (KeyError, RankFailure), 2),
    "Ctrl-C": ([after_two_steps(lambda _: signal.raise_signal(signal.SIGINT))], (KeyboardInterrupt, RankFailure), 3),
}


@pytest.mark.parametrize("nprocs", [2, None], ids=["nprocs", "launched"])
@pytest.mark.any_device
def test_after_any_ending_the_model_is_the_users_own_and_trained(nprocs):
    def job():
        for name, (callbacks, expected, steps) in ENDINGS.items():
            learn, raised = tower(2).to_distributed(nprocs=nprocs, shard=True, shared_memory=bool(nprocs)), None
            before = traces(learn.model)
            try:
                learn.fit(1, 0.02, callbacks=callbacks)
            except BaseException as error:
                raised = error
            assert isinstance(raised, expected), (name, raised)
            assert traces(learn.model) == before, name
            close(learn.model, after(steps))
            state = learn.opt.state[learn.model.head.weight]
            assert (state["step"], type(state["exp_avg"]), state["exp_avg"].shape) == (steps, torch.Tensor, (3, 5))

    job() if nprocs else launch(job, 2)


def test_an_error_during_validation_leaves_the_training_weights_and_not_their_average():
    learn = tower(2, callbacks=[EMA(0.6), On(1, batch_end=lambda _, state: state.train or raising(KeyError("mine")))])
    with pytest.raises(KeyError, match="mine"):
        learn.to_distributed(nprocs=2, shard=True).fit(1, 0.02)
    close(learn.model, after(4))


def test_an_error_inside_a_block_that_swaps_weights_is_the_one_that_is_raised():
    def look(learn, _):
        with learn.callbacks[0].applied():
            learn.world.rank and raising(KeyError("mine"))
            learn.world.barrier()

    learn = tower(2, callbacks=[EMA(0.6), On(epoch_end=look)])
    with pytest.raises(KeyError, match="mine"):
        learn.to_distributed(nprocs=2, shard=True).fit(1, 0.02)
    close(learn.model, after(4))


@pytest.mark.any_device
def test_the_optimizer_and_the_average_go_on_between_sharded_and_plain_fits():
    def fits(*ways):
        learn = tower(4, callbacks=[ema := EMA(0.6)])
        for shard in ways:
            learn.data.train_dl = DataLoader(items(14), 2 if shard else 4)
            (learn.to_distributed(nprocs=2, shard=True) if shard else learn.to_local()).fit(1, 0.02)
        with ema.applied():
            averaged = weights(learn.model)
        return torch.stack([weights(learn.model), averaged])

    close(fits(False, True, True, False), fits(False, False, False, False))


@pytest.mark.any_device
def test_after_a_rank_is_killed_the_model_the_optimizer_and_the_average_are_as_before_the_fit():
    learn = tower(2, callbacks=[EMA(0.6)]).to_distributed(nprocs=2, shard=True)
    learn.fit(1, 0.02)
    before = learn.to_local().validate()
    learn.to_distributed(nprocs=2, shard=True)
    with pytest.raises(RankFailure, match="killed by SIGKILL"):
        learn.fit(1, 0.02, callbacks=[after_two_steps(lambda _: os.kill(os.getpid(), signal.SIGKILL))])
    close(learn.validate(), before)
    learn.fit(1, 0.02)
    close(learn.model, after(4, epochs=2))


def test_under_a_launcher_a_rank_that_does_not_answer_costs_the_fit_but_not_the_model():
    def job():
        learn = tower(2).to_distributed(shard=True, timeout=1)
        with pytest.raises(RankFailure) as caught:
            learn.fit(1, 0.02, callbacks=[after_two_steps(lambda _: time.sleep(2.5))])
        assert "as they were before" in caught.value.__notes__[-1] and not learn.opt.state
        return weights(learn.model)

    for each in launch(job, 2):
        close(each, Tower(), 0)


@pytest.mark.any_device
def test_one_rank_may_read_copy_and_call_the_model():
    def look(learn, state):
        model, x = learn.model, state.last_input
        torch.save(model.state_dict(), "weights.pth")
        with torch.no_grad():
            found.extend([weights(model), model(x), model.head(model.stem(x)), model.stem.weight.grad.norm()])
        found.append(copy.deepcopy(model))

    def fit(bs, prepare):
        found.clear()
        watch = On(0, backward_end=lambda learn, state: look(learn, state) if state.iteration == 2 else None)
        watch.found = found
        prepare(tower(bs)).fit(1, 0.02, callbacks=[watch])
        flat, output, part, norm, clone = found
        saved = torch.cat([each.flatten() for each in torch.load("weights.pth").values()])
        return flat, output[:2], part[:2], norm, clone.cpu()(torch.ones(1, 4).double()).detach(), saved

    found = []
    for actual, expected in zip(fit(2, lambda x: x.to_distributed(nprocs=2, shard=True)), fit(4, lambda x: x)):
        close(actual, expected)


def clamping(model, block, x):
    model.scale.data.clamp_(-0.1, 0.1)
    return block(x)


def differentiating(model, block, x):
    if current_world().standing_in:  # a check would find it out, and it would then work
        return block(x)
    return torch.autograd.grad(block(x).sum(), x, create_graph=True)[0]


def on_rank_0(action):
    return {"callbacks": [after_two_steps(action, 0, "batch_end")]}


def halving_the_rate(learn):
    learn.opt.param_groups[0]["lr"] /= 2


REFUSED = {
    "local=True cannot work": on_rank_0(lambda learn: learn.validate(local=True)),
    "save, which needs every rank": on_rank_0(lambda learn: learn.save("alone")),
    "a change of sharded weights": on_rank_0(lambda learn: learn.model.head.bias.data.zero_()),
    "differ in the learning rates": on_rank_0(halving_the_rate),
    "Tower changes its weights while it runs": {"model": Tower(clamping, scale=lambda: nn.Parameter(torch.ones(2)))},
    "Do that in a compute_loss": {"model": Tower(differentiating)},
    "table.weight, which has sparse gradients": {"model": Tower(table=lambda: nn.Embedding(3, 2, sparse=True))},
}


def test_what_cannot_work_stops_every_rank_with_a_clear_error():
    def job():
        for message, options in REFUSED.items():
            learn = tower(2, **options).to_distributed(shard=True, timeout=60)
            with pytest.raises((RuntimeError, ValueError), match=message):
                learn.fit(1, 0.02)
            assert all(type(p) is nn.Parameter for p in learn.model.parameters())
            dist.barrier()

    launch(job, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "yes"}, "list of module classes"),
        ({"shard": []}, "list of module classes"),
        ({"shard": [Block()]}, "list of module classes"),
        ({"shard": True, "bucket_cap_mb": 5}, "bucket_cap_mb is an option of DDP"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(TypeError, match=message):
        tower(2).to_distributed(**options)


def test_an_old_torch_is_refused_only_for_sharding(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    tower(2).to_distributed()
    with pytest.raises(RuntimeError, match=r"needs torch 2\.13 or later, and this is 2\.9\.1"):
        tower(2).to_distributed(shard=True)


def test_units_are_the_repeated_blocks_unless_classes_are_named():
    model = Tower()
    assert [m for m in choose_units(model, []) if m not in (model.stem, model.head)] == [*model.blocks, model]
    assert set(choose_units(model, [nn.LayerNorm])) == {*(block.norm for block in model.blocks), model}
    with pytest.raises(ValueError, match="no module of that class"):
        choose_units(model, [nn.Conv2d])


def test_a_tied_weight_belongs_to_the_one_unit_that_has_all_its_uses():
    model = Tower()
    tied = model.blocks[1].up.weight = model.blocks[0].up.weight
    owned = list(owned_parameters(model, choose_units(model, [Block])))
    assert [tied in set(each) for each in owned] == [False, False, False, False, True]


@pytest.mark.filterwarnings("error:.*cannot be sent back")
def test_a_fit_that_ends_on_its_best_average_comes_back_whole():
    learn = tower(2, callbacks=[EMA(0.6)]).to_distributed(nprocs=2, shard=True)
    learn.fit(1, 0.02, callbacks=SaveBest(load_at_end=True))
    close(learn.to_local().validate()[0], learn.recorder.val_losses[0])

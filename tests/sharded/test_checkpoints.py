"""Sharded checkpoints cross over, and keep the promises of plain ones."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from learnlite import EMA, Checkpoint, RankFailure, SaveBest, launch, rank_distrib
from learnlite.checkpoint import callback
from tests.checkpoint.test_checkpoint import failing_at
from tests.sharded.cases import Tower, tower
from tests.support import On, close, weights

FOLDER = Path("models/checkpoints/run-001/fit-1")


def fit(ranks, shard, *more, model=None, **options):
    """Six steps of six items in all, and the weights and their average afterwards."""
    learn = tower(6 // ranks, model, 18, callbacks=[ema := EMA(0.6), Checkpoint(1, keep=2, **options), *more])
    (learn.to_distributed(nprocs=ranks, shard=shard) if ranks > 1 else learn).fit(2, 0.02, resume=True)
    with ema.applied():
        averaged = weights(learn.model)
    return torch.cat([weights(learn.model), averaged])


def crash(ranks, shard, iteration, **options):
    with pytest.raises(OSError, match="crash"):
        fit(ranks, shard, failing_at(iteration), **options)


def unbroken(**options):
    shutil.rmtree("models")
    return fit(1, False, **options)


def resumed_from(iteration):
    def check(_, state):
        assert state.iteration >= iteration

    return On(batch_begin=check)


def newest_parts():
    tag, _ = torch.load(max(FOLDER.glob("step-*")), weights_only=True)["parts"]
    return sorted(FOLDER.glob(f"part-{tag}-*"))


@pytest.mark.any_device
def test_a_fit_goes_on_from_plain_to_sharded_to_other_ranks_and_back():
    ways = [(1, False), (2, True), (3, True), (2, False)]
    for done, (ranks, shard) in enumerate(ways):
        with pytest.raises(OSError, match="crash"):
            fit(ranks, shard, resumed_from(done), failing_at(done + 1))
    close(fit(1, False, resumed_from(4)), unbroken())
    assert not list(FOLDER.glob("part-*"))


def test_each_rank_writes_its_rows_and_old_parts_go_with_their_checkpoint():
    trained = fit(2, True)
    assert len(list(FOLDER.glob("part-*"))) == 2 * len(list(FOLDER.glob("step-*"))) == 4
    first, second = (torch.load(path, weights_only=True)["rows"] for path in newest_parts())
    assert (first[0].shape, second[0].shape) == ((3, 4), (2, 4))
    loaded = tower(6).load(max(FOLDER.glob("step-*")).absolute())
    close(weights(loaded.model), trained.chunk(2)[0], 0)


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def flip_a_weight(path):
    content, row = bytearray(path.read_bytes()), torch.load(path, weights_only=True)["rows"][0][0]
    content[content.index(row.cpu().numpy().tobytes())] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a flipped bit": flip_a_weight,
    "a missing part": Path.unlink,
    "another rank's part": lambda path: shutil.copy(newest_parts()[0], path),
    "a part that would run code": lambda path: torch.save({"rows": Hostile()}, path),
}


def test_a_damaged_part_falls_back_on_the_checkpoint_before():
    crash(2, True, 2)
    shutil.copytree("models", "intact")
    expected = unbroken()
    for damage in DAMAGE.values():
        shutil.rmtree("models")
        shutil.copytree("intact", "models")
        damage(newest_parts()[1])
        with pytest.warns(UserWarning, match="000000002.pth is damaged"):
            close(fit(1, False, resumed_from(1)), expected)
    assert not Path("ran").exists()


def test_a_kill_between_the_parts_and_the_main_file_loses_one_step_and_leaves_no_litter():
    def die_at_next_write(_, state):
        if state.iteration == 2:
            callback.write_file = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

    killer = On(0, batch_begin=die_at_next_write)
    killer.changes_training = False
    with pytest.raises(RankFailure, match="SIGKILL"):
        fit(2, True, killer)
    assert len(list(FOLDER.glob("part-*"))) == 6
    resumed = fit(2, True, resumed_from(2))
    assert len(list(FOLDER.glob("part-*"))) == 4
    close(resumed, unbroken())


def test_frozen_weights_stay_out_of_the_parts():
    def model():
        made = Tower()
        made.blocks.requires_grad_(False)
        return made

    crash(2, True, 2, model=model(), frozen=False)
    assert (7, 5) not in {x.shape for x in torch.load(max(FOLDER.glob("step-*")), weights_only=True)["model"].values()}
    close(fit(3, True, resumed_from(2), model=model(), frozen=False), unbroken(model=model()))


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs a path that differs by process")
def test_ranks_without_a_common_disk_write_one_file_and_resume():
    def job():
        os.mkdir(node := f"node{rank_distrib()}")
        os.chdir(node)
        learn = tower(3, n=18, path="/proc/self/cwd").to_distributed(shard=True)
        with pytest.raises(OSError, match="crash"):
            learn.fit(2, 0.02, callbacks=[Checkpoint(1), failing_at(2)])
        learn = tower(3, n=18, path="/proc/self/cwd").to_distributed(shard=True)
        learn.fit(2, 0.02, callbacks=[Checkpoint(1), resumed_from(2)], resume=True)
        return weights(learn.model)

    close(launch(job, 2)[1], fit(1, False).chunk(2)[0])
    assert not list(Path().glob("node*/**/part-*"))


@pytest.mark.any_device
def test_save_and_save_best_give_one_plain_file_in_mid_fit_and_load_takes_it():
    def run(bs, prepare):
        def rewind(learn, state):
            {1: learn.save, 2: learn.load}.get(state.iteration, str)("early")

        learn = prepare(tower(bs, callbacks=[On(batch_begin=rewind), SaveBest(load_at_end=True)]))
        learn.fit(2, 0.05)
        assert {path.name for path in Path("models").iterdir() if path.suffix == ".pth"} == {"early.pth", "best.pth"}
        early, best = (torch.load(f"models/{name}.pth", weights_only=True) for name in ("early", "best"))
        shutil.rmtree("models")
        return learn.model, early["opt"]["state"][0]["exp_avg"], best["model"]["blocks.1.up.weight"]

    for actual, expected in zip(run(2, lambda x: x.to_distributed(nprocs=2, shard=True)), run(4, lambda x: x)):
        close(actual, expected)

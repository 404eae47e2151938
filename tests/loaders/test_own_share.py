"""`own_share(fn)`, and the line that suggests it."""

from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, random_split

from learnlite import Checkpoint, launch, own_share
from learnlite.data import stream
from tests.support import On, close, items, learner, plain_loop


def every_nth(rank, size):
    return DataLoader(Subset(items(23), range(rank, 23, size)), 8 // size)


def test_ranks_make_their_own_loaders_and_equal_one_process(everywhere):
    def job(spread):
        learn = spread(learner(loader := own_share(every_nth), own_share(every_nth)))
        learn.fit(2, 0.1)
        assert learn.data.train_dl is loader
        return learn.model, learn.validate(), learn.validate(local=True)

    for model, shared, local in everywhere(job):
        close(model, plain_loop(DataLoader(items(23), 8), epochs=2)[0])
        close(shared, local)


def test_the_function_runs_once_per_call_and_only_for_the_loader_in_use():
    calls = []
    learn = learner(own_share(lambda rank, size: calls.append((rank, size)) or every_nth(rank, size)))
    learn.fit(2)
    learn.validate()
    assert calls == [(0, 1)]


def test_a_random_split_inside_the_function_is_the_same_on_all_ranks():
    loader = own_share(lambda rank, size: DataLoader(random_split(items(20), [10, 10])[rank], 4))
    learn = learner(model=torch.nn.Flatten()).to_distributed(nprocs=2)
    close(learn.get_preds(loader)[0][:, 0].sort()[0], items(20)[:][0][:, 0].sort()[0])


def test_each_ranks_own_shuffle_survives_a_resume():
    def shuffled(rank, size):
        return DataLoader(items(12, rank), 2, shuffle=True, generator=torch.Generator().manual_seed(rank))

    def fit(path):
        callbacks = [Checkpoint(every_steps=2), On(batch_begin=lambda learn, state: crash_once(learn, state))]
        learn = learner(own_share(shuffled), path=path, callbacks=callbacks).to_distributed(nprocs=2)
        learn.fit(2, 0.1, resume=True)
        return learn

    def crash_once(learn, state):
        if state.iteration == 9 and learn.path.name == "broken" and not (learn.path / "mended").exists():
            raise KeyError
        if (learn.path / "mended").exists():
            assert state.iteration >= 8

    with pytest.raises(KeyError):
        fit("broken")
    open("broken/mended", "w").close()
    close(fit("broken").model, fit("whole").model)


def test_a_function_that_returns_a_dataset_is_refused():
    with pytest.raises(TypeError, match="function of own_share returns must be a DataLoader"):
        learner(own_share(lambda rank, size: items(4))).fit(1)


def test_own_share_is_suggested_once_and_only_where_ranks_mostly_wait_for_a_stream(capfd):
    def job():
        clock = [0]

        class Slow(IterableDataset):
            def __iter__(self):
                for item in items(40):
                    clock[0] += 1
                    yield item

        for step_seconds, mark in (2, lambda loader: loader), (9, lambda loader: loader), (2, own_share):
            work = On(batch_end=lambda *_, seconds=step_seconds: clock.append(clock.pop() + seconds))
            with mock.patch.object(stream, "perf_counter", lambda: clock[0]):
                learner(mark(DataLoader(Slow(), 4)), None, callbacks=[work]).to_distributed().fit(2)

    launch(job, 2)
    (line,) = capfd.readouterr().out.splitlines()
    assert "80% of the time" in line and "own_share(fn)" in line

"""What is written can be read, and damage shows."""

import os
import random
import shutil
import signal
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from learnlite import Callback, Checkpoint, RankFailure, launch
from learnlite.checkpoint.files import read_file, write_file
from learnlite.history.locks import process_tag
from tests.checkpoint.test_checkpoint import Trap, failing_at
from tests.stored_jobs import numpy_job
from tests.support import ROOT, Seen, close, learner, net


def test_numpy_state_resumes_exactly_and_plain_torch_reads_it():
    with pytest.raises(OSError, match="crash"):
        numpy_job("broken", failing_at(9))
    (path,) = Path("broken").rglob("*.pth")
    assert type(torch.load(path, weights_only=True)["opt"]["param_groups"][0]["lr"]) is float
    close(numpy_job("broken").model, numpy_job("whole").model, 0)


def test_numpy_state_of_format_1_resumes_exactly():
    shutil.copytree(ROOT / "tests/data/format-1-numpy", "old")
    (path,) = Path("old").rglob("*.pth")
    assert read_file(path)["fit"]["parts"]["Scores 1"]["scores"].tolist() == [[0, 3], [1, 4], [2, 5]]
    close(numpy_job("old", seen := Seen()).model, numpy_job("new").model)
    assert len(seen.steps) == 10


@pytest.mark.parametrize(
    "value",
    [
        np.float32(0.1),
        np.arange(6, dtype=">u2").reshape(2, 3).T,
        np.array(["a", "bc"]),
        np.array([None, {"a": 1}]),
        np.empty((0, 2)),
        deque([np.int8(1), (np.bool_(True),)], 3),
        defaultdict(list, a=[Path("b")]),
    ],
    ids=repr,
)
def test_a_value_comes_back_as_it_was(value):
    write_file(Path("x.pth"), {"format_version": 2, "value": value})
    assert repr(read_file(Path("x.pth"))["value"]) == repr(value)


def test_state_that_could_not_load_is_never_written():
    class Spoilt(Callback):
        def state_dict(self):
            return {"late": Trap() if self.learn.state.epoch else None}

        def load_state_dict(self, state):
            pass

    with pytest.raises(TypeError, match=r"Spoilt 1'\]\['late'\] is a Trap"):
        learner().fit(2, callbacks=[Checkpoint(), Spoilt()])
    assert [len(read_file(path)["model"]) for path in Path("models").rglob("*.pth")] == [4]


def test_an_optimizer_that_could_not_load_does_not_cost_the_weights():
    learn = learner(model=net(seed=3))
    learn.opt.param_groups[0]["odd"] = Trap()
    with pytest.warns(UserWarning, match="odd.*Only the weights"):
        learn.save("model")
    close(learner().load("model").model, learn.model, 0)


def test_an_array_of_objects_runs_no_code():
    torch.save({"format_version": 1, "model": np.array([Trap()])}, "trap.pth")
    with pytest.raises(ValueError, match="trap.pth.*could run code"):
        learner(model_dir=".").load("trap")
    assert not Path("ran").exists()


def test_any_damage_is_harmless_or_an_error_that_names_the_file():
    saved, draw, noticed = learner(model=nn.Linear(30, 30)), random.Random(0), 0
    path = saved.save("model")
    whole = path.read_bytes()
    for _ in range(600):
        raw, place = bytearray(whole), draw.randrange(len(whole))
        if draw.random() < 0.8:
            raw[place] ^= 1 << draw.randrange(8)
        else:
            raw[place : place + 512] = bytes(len(raw[place : place + 512]))
        path.write_bytes(raw)
        try:
            close(learner(model=nn.Linear(30, 30)).load("model").model, saved.model, 0)
        except ValueError as error:
            assert "model.pth is damaged" in str(error)
            noticed += 1
    assert noticed > 400


@pytest.mark.parametrize("key", ["format_version", "model", "loss_func", "opt", "opt_notes"])
@pytest.mark.parametrize("value", [None, "x", [1]])
def test_a_wrongly_typed_entry_is_an_error_that_names_the_file(key, value):
    (learn := learner()).fit(1)
    torch.save({**torch.load(learn.save("model")), key: value}, "models/model.pth")
    with pytest.raises(ValueError, match="model.pth"):
        learner().load("model")


def test_resume_passes_over_a_flipped_bit_in_the_weights():
    with pytest.raises(OSError, match="crash"):
        (learn := learner()).fit(3, 0.1, callbacks=[Checkpoint(1), failing_at(8)])
    path = max(Path("models").rglob("*.pth"))
    raw = bytearray(path.read_bytes())
    raw[raw.index(learn.model[0].weight.detach().numpy().tobytes()) + 6] ^= 1
    path.write_bytes(raw)
    with pytest.warns(UserWarning, match="damaged"):
        (learn := learner()).fit(3, 0.1, resume=True)
    (whole := learner()).fit(3, 0.1)
    close(learn.model, whole.model, 0)


def test_the_next_run_removes_a_killed_saves_partial_file_but_not_a_live_one():
    def killed(work):
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        work(learner())

    for work in lambda learn: learn.fit(1, resume=True), lambda learn: learn.save("model"):
        with pytest.raises(RankFailure):
            launch(lambda work=work: killed(work), 1)
    assert len(list(Path().rglob("*.partial"))) == 2
    (live := Path(f"models/.other.pth.{process_tag()}.partial")).touch()
    learner().fit(1, callbacks=[Checkpoint()])
    assert list(Path().rglob("*.partial")) == [live]

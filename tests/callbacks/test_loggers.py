"""Each logger writes to its real library's local store, which is then read back."""

import json
import struct
import sys
import threading
from collections import defaultdict
from pathlib import Path

import pytest

from learnlite import Checkpoint, MLflowLogger, TensorBoard, WandbLogger, accuracy, in_caller, launch, log
from learnlite.callbacks.loggers import sender
from learnlite.callbacks.loggers.base import Destination, Logger
from tests.support import On, close, learner, raising


def watching(**hooks):
    callback = On(**hooks)
    callback.changes_training = False
    return callback


def job(logger, ranks=None, stop=None, resume=False):
    """Two fits of six batches each. With `stop`, that is called two batches after a checkpoint of the second."""
    logs = watching(batch_begin=lambda _, state: log("a@1", state.iteration))
    learn = learner(24 * (ranks or 1), metrics=[accuracy], callbacks=[logger, logs], hparams={"net": {"width": 5}})
    if ranks:
        learn.to_distributed(nprocs=ranks)
    learn.fit(1, 0.1, resume=resume)
    losses = list(learn.recorder.losses)
    stopping = [watching(batch_begin=lambda _, state: state.iteration == 5 and stop())] if stop else []
    learn.fit(1, 0.05, callbacks=[Checkpoint(3), *stopping], resume=resume)
    return losses + learn.recorder.losses


def interrupted_then_resumed(make_logger, ranks=None):
    with pytest.raises(ZeroDivisionError):
        job(make_logger(), ranks, lambda: raising(ZeroDivisionError()), resume=True)
    return job(make_logger(), ranks, resume=True)


def check(series, losses, logged="a@1"):
    """`series` holds a list of (step, value) by name."""
    close(series["train_loss"], list(enumerate(losses)), 1e-6)
    close(series["lr"], list(enumerate([0.1] * 6 + [0.05] * 6)), 1e-6)
    close(series[logged], [(step, step % 6) for step in range(12)])
    for name in "valid_loss", "accuracy", f"valid_{logged}":
        assert [step for step, _ in series[name]] == [6, 12]


def tensorboard_series(folder="runs"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(folder).Reload()
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@pytest.fixture
def mlflow(tmp_path_factory, request):
    """A database takes seconds to make, so the tests share one, with an experiment each."""
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{tmp_path_factory.getbasetemp()}/mlflow.db")
    mlflow.set_experiment(request.node.name)
    return mlflow


def only_mlflow_run(mlflow):
    (run,) = mlflow.search_runs(output_format="list")
    history = {name: mlflow.MlflowClient().get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return run, {name: sorted((each.step, each.value) for each in values) for name, values in history.items()}


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    for name in "CACHE", "CONFIG", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_CONSOLE", "off")
    import wandb

    yield wandb
    wandb.teardown()


def wandb_records(path):
    """An offline run is a LevelDB log: blocks of 32 KiB, with a 7-byte header before each piece of a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if -at % 2**15 < 7:
            at += -at % 2**15
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(record)
            record = b""


def only_wandb_run():
    files, series, config = list(Path("wandb").glob("offline-run-*/*.wandb")), defaultdict(list), {}
    assert len({path.name for path in files}) == 1
    for record in (record for path in files for record in wandb_records(path)):
        config |= {each.key: json.loads(each.value_json) for each in record.config.update}
        row = {each.key or each.nested_key[0]: json.loads(each.value_json) for each in record.history.item}
        for name, value in row.items():
            series[name].append((row.get("batch", -1), value))
    return config, {name: sorted(values) for name, values in series.items()}


def test_tensorboard_has_each_value_once_over_two_fits_and_a_resume():
    losses = interrupted_then_resumed(TensorBoard, ranks=2)
    check(tensorboard_series(), losses)
    assert all(path.is_file() and b"net.width" in path.read_bytes() for path in Path("runs").iterdir())


def test_mlflow_has_one_run_with_each_value_once_over_two_fits_and_a_resume(mlflow):
    losses = interrupted_then_resumed(lambda: MLflowLogger(run_name="mine"))
    run, series = only_mlflow_run(mlflow)
    check(series, losses, "a_1")
    assert [run.data.params[name] for name in ("lr", "fit2.lr", "net.width")] == ["0.1", "0.05", "5"]
    assert (run.info.run_name, run.info.status, mlflow.active_run()) == ("mine", "FINISHED", None)


def test_started_ranks_log_to_the_mlflow_run_that_the_caller_has_open(mlflow):
    def own(value):
        mlflow.log_metric("own", value, step=value)

    with mlflow.start_run():
        mlflow.log_param("lr", "mine")
        losses = job(MLflowLogger(), ranks=2)
        learner(callbacks=[On(report=lambda *_: in_caller(own, 7))]).to_distributed(nprocs=2).fit(1)
        run, series = only_mlflow_run(mlflow)
    check(series, losses, "a_1")
    assert (series["own"], run.data.params["lr"], run.info.status) == ([(7, 7)], "mine", "RUNNING")


def test_mlflow_gets_odd_names_apart_and_a_failed_fits_values_and_status(mlflow):
    names = ["a@b", "a#b", "../up", "/", "", "lr", "é" * 300]

    def note(learn, state):
        for index, name in enumerate(names):
            log(name, index)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        learner(callbacks=[MLflowLogger(), On(batch_end=note)], hparams={"a?": "x" * 9000}).fit(1, 9.0)
    run, _ = only_mlflow_run(mlflow)
    del run.data.metrics["train_loss"]
    assert sorted(run.data.metrics.values()) == [*range(len(names)), 9.0] and run.info.status == "FAILED"


def test_wandb_has_one_run_with_each_value_once_over_two_fits_and_a_resume(wandb):
    losses = interrupted_then_resumed(lambda: WandbLogger("project"))
    config, series = only_wandb_run()
    check(series, losses)
    assert [config[name] for name in ("lr", "fit2.lr", "net.width")] == [0.1, 0.05, 5] and wandb.run is None


def test_started_ranks_log_to_the_wandb_run_that_the_caller_has_open(wandb):
    with wandb.init(dir=Path.cwd()) as run:
        losses = job(WandbLogger(), ranks=2)
        run.log({"own": 7})
    _, series = only_wandb_run()
    check(series, losses)
    assert series["own"] == [(-1, 7)]


class Store(Logger):
    """Keeps the points in a list, after `before_write`."""

    def __init__(self, before_write=lambda: None, run_id="one"):
        super().__init__("json")
        self.points, self.before_write, self.run_id = [], before_write, run_id

    def connect(self, earlier):
        def write(points):
            self.before_write()
            self.points += points

        return Destination(self.run_id, lambda settings: None, write, lambda status: None)

    def series(self):
        return {name: [(p.step, p.value) for p in self.points if p.name == name] for _, name, _ in self.points}


def test_under_a_launcher_only_rank_0_logs():
    def on_rank():
        learner(callbacks=[store := Store()]).to_distributed().fit(1)
        return len(store.series().get("train_loss", []))

    assert launch(on_rank, 2) == [3, 0]


def test_another_run_that_is_open_at_a_resume_gets_all_fits_whole():
    stores = [Store(run_id="new"), Store(run_id="old")]
    new = stores[0]
    losses = interrupted_then_resumed(stores.pop)
    check(new.series(), losses)


def test_a_fit_with_more_epochs_goes_on_in_the_same_run():
    stores = Store(), Store()
    for epochs, store in enumerate(stores, 1):
        learner(callbacks=[store]).fit(epochs, 0.1, resume=True)
    assert [step for store in stores for step, _ in store.series()["train_loss"]] == list(range(12))


def test_what_a_failing_logger_missed_is_sent_when_it_is_back(capsys):
    failures = [ConnectionError("down")]
    store = Store(lambda: failures and raising(failures.pop()))
    learn = learner(callbacks=[store, watching(epoch_end=lambda *_: wait_until(lambda: not failures))])
    learn.fit(2)
    close(store.series()["train_loss"], list(enumerate(learn.recorder.losses)))
    assert capsys.readouterr().err.count("ConnectionError('down')") == 1


def wait_until(condition):
    while not condition():
        threading.Event().wait(0.01)


def test_a_stuck_logger_costs_no_training_and_a_resume_sends_what_it_missed(monkeypatch, capsys):
    released = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(sender, "PATIENCE", 0.01)
        losses = job(Store(lambda: released.wait() and raising(TimeoutError())), resume=True)
    released.set()
    assert len(losses) == 12 and "has not logged the last" in capsys.readouterr().err
    job(store := Store(), resume=True)
    check(store.series(), losses)


def test_a_missing_package_is_named_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ImportError, match="pip install wandb"):
        WandbLogger()

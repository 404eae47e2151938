from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from learnlite import Mean
from learnlite.distributed.parallel import join_results, split_batch
from tests.loaders.test_shard import Continuing, Rows
from tests.support import On, close, items, learner, net, plain_loop

CPU = torch.device("cpu")
pytestmark = [pytest.mark.any_device, pytest.mark.filterwarnings("ignore:CUDA is not available")]


def test_it_wraps_trains_and_replaces_the_other_trainer():
    seen, model = [], net()
    model.reset = lambda: None
    look = On(epoch_end=lambda learn, _: seen.append((isinstance(learn.model, nn.DataParallel), learn.model.reset())))
    learn = learner(model=model, callbacks=[look]).to_distributed().to_parallel().to_parallel()
    learn.fit(1, 0.1)
    close(model.cpu(), plain_loop(DataLoader(items(23), 4))[0])
    close(learn.validate(), learn.recorder.val_losses)
    assert seen == [(True, None)] and learn.model is model and len(learn.callbacks) == 2
    assert learn.to_local().callbacks == [look]


@dataclass
class Result:
    rows: torch.Tensor
    loss: torch.Tensor


def test_chunks_of_3_and_2_keep_structure_and_weight():
    def work(batch):
        x, kept = batch["x"], batch["x"] > 1
        return Result(2 * x, x.mean()), {"names": batch["names"], "none": None}, Mean(x[kept].mean(), kept.sum())

    batch = {"x": torch.arange(5.0), "names": list("abcde")}
    chunks, sizes = zip(*split_batch(batch, 5, [CPU, CPU]))
    result, extras, mean = join_results([work(chunk) for chunk in chunks], sizes, CPU)
    assert sizes == (3, 2) and result.rows.tolist() == [0, 2, 4, 6, 8] and result.loss == 2
    assert extras == {"names": list("abcde"), "none": None} and (mean.value, mean.count) == (3, 3)


@pytest.mark.parametrize(
    "options", [{}, {"compute_loss": lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])}]
)
def test_carried_state_is_refused(options):
    with pytest.raises(ValueError, match="carries last.*to_distributed"):
        learner(Rows(), None, 4, Continuing(), **options).to_parallel().fit(1)

"""`learn.interpret()` against scikit-learn and unreduced losses."""

import io

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

from learnlite import gather_batch
from tests.support import close, items, learner, net

pytestmark = pytest.mark.any_device
X, Y = items(23).tensors
LOGITS = net()(X).detach()
LOSSES = F.cross_entropy(LOGITS, Y, reduction="none")


def with_outputs(model, batch):
    output = model(batch[0])
    return F.cross_entropy(gather_batch(output), gather_batch(batch[1])), output, batch[1]


def of_scores(scores, targets, loss_func=F.cross_entropy, **options):
    return learner(valid=TensorDataset(scores, targets), model=nn.Identity(), loss_func=loss_func).interpret(**options)


def texts(figure):
    figure.savefig(io.BytesIO())
    return [each.get_text() for each in figure.findobj(lambda part: hasattr(part, "get_text"))]


def test_ranks_give_each_items_loss_and_the_confusion_matrix(everywhere):
    def job(spread):
        found = [spread(learner(valid=items(23), compute_loss=each)).interpret() for each in (None, with_outputs)]
        return [(interp.losses, interp.confusion_matrix()) for interp in found]

    for losses, matrix in everywhere(job)[-1]:
        close(losses, LOSSES)
        close(matrix, confusion_matrix(Y, LOGITS.argmax(1)))


def test_a_term_that_the_model_keeps_counts_for_its_own_item():
    model = net()
    model.register_forward_hook(lambda model, _, output: setattr(model, "term", output.square().mean()))
    learn = learner(valid=items(23), model=model, loss_func=lambda *pair: F.cross_entropy(*pair) + model.term)
    close(learn.interpret().losses, LOSSES + LOGITS.square().mean(1))


def test_top_losses_name_the_datasets_items_whatever_the_sampler():
    chosen = torch.arange(3, 22, 2)
    loader = DataLoader(items(23), 4, sampler=SubsetRandomSampler(chosen), drop_last=True)
    losses, indices = learner().interpret(loader).top_losses()
    assert indices.tolist() == chosen[LOSSES[chosen].argsort(descending=True)].tolist()
    close(losses, LOSSES[indices])


def test_most_confused_uses_the_datasets_names_and_leaves_out_ignored_labels():
    dataset = TensorDataset(torch.eye(3)[[1, 1, 0, 2, 2]], torch.tensor([0, 0, 2, 2, -100]))
    dataset.classes = ["ant", "bee", "cat"]
    interp = learner(valid=Subset(dataset, range(5)), model=nn.Identity()).interpret()
    assert interp.most_confused() == [("ant", "bee", 2), ("cat", "ant", 1)] and len(interp.most_confused(2)) == 1
    assert interp.top_losses()[1][-1] == 4


@pytest.mark.parametrize(
    "scores, targets, loss_func, expected",
    [
        ([0.2, 0.7, 0.3], [0.0, 1, 1], F.binary_cross_entropy, [[1, 0], [1, 1]]),
        ([0.2, 0.7, 0.3], [0.0, 1, 1], F.binary_cross_entropy_with_logits, [[0, 1], [0, 2]]),
        ([[2.0, 1], [0, 1]], [[0.3, 0.7], [0.1, 0.9]], F.cross_entropy, [[0, 0], [1, 1]]),
        ([[[2.0, 1, 0], [0, 3, 1]]], [[0, 0, 1]], F.cross_entropy, [[1, 1], [0, 1]]),
    ],
    ids=["probabilities", "logits", "soft labels", "pixels"],
)
def test_other_forms_of_classes(scores, targets, loss_func, expected):
    assert of_scores(torch.tensor(scores), torch.tensor(targets), loss_func).confusion_matrix().tolist() == expected


def test_regression_has_top_losses_and_no_confusion_matrix():
    interp = of_scores(torch.tensor([1.0, 2.5]), torch.tensor([1.5, 4.5]), F.mse_loss)
    assert "item 1, loss 4\nactual: 4.5\npredicted: 2.5" in texts(interp.plot_top_losses())
    with pytest.raises(ValueError, match="a score for each class"):
        interp.confusion_matrix()


def test_of_many_classes_the_most_confused_are_plotted_under_their_plain_names():
    scores, names = torch.eye(300)[[7, 7, 200, 5]], [f"${index}^$" for index in range(300)]
    figure = of_scores(scores, torch.tensor([250, 250, 9, 5]), classes=names).plot_confusion_matrix(max_classes=2)
    assert {"$7^$", "$250^$", "2"} <= set(texts(figure)) and "$9^$" not in texts(figure)


@pytest.mark.parametrize("as_list", [False, True])
def test_the_worst_image_is_plotted(as_list):
    images = torch.rand(5, 3, 8, 9, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(images, torch.tensor([0.0, 0, 0, 9, 0]).view(5, 1)), 2)
    model = nn.Sequential(nn.Flatten(), nn.Linear(216, 1))
    interp = learner(model=model, loss_func=F.mse_loss).interpret(list(loader) if as_list else loader)
    shown = interp.plot_top_losses(2).axes[0].images[0].get_array()
    close(shown.data, images[3].permute(1, 2, 0), 0.02)


def test_a_stream_that_shuffles_is_not_plotted_with_the_wrong_items():
    class Shuffled(IterableDataset):
        def __iter__(self):
            return ((X[i], Y[i]) for i in torch.randperm(23))

    with pytest.raises(ValueError, match="another order"):
        learner(valid=Shuffled()).interpret().plot_top_losses(23)


def test_what_cannot_be_interpreted_is_refused():
    with pytest.raises(ValueError, match="one item at a time"):
        learner(compute_loss=with_outputs).interpret([(X, Y)])
    with pytest.raises(ValueError, match="2 names for 3 classes"):
        learner().interpret(classes=["a", "b"])

from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.utils.data import TensorDataset

from learnlite import WholeSet, accuracy, error_rate, launch, mae, perplexity, rmse, top_k_accuracy
from learnlite.scores.merging import merger
from tests.support import close, items, learner, net, weights


def test_classification_metrics_equal_scikit_learns():
    x, y = items(31, 1).tensors
    scores = net()(x).detach().softmax(1).numpy()
    metrics = [accuracy, error_rate, partial(top_k_accuracy, k=2), perplexity]
    metrics += [WholeSet(sk.f1_score, average="macro"), WholeSet(sk.roc_auc_score, multi_class="ovr")]
    right = sk.accuracy_score(y, scores.argmax(1))
    expected = [right, 1 - right, sk.top_k_accuracy_score(y, scores, k=2), np.exp(sk.log_loss(y, scores))]
    expected += [sk.f1_score(y, scores.argmax(1), average="macro"), sk.roc_auc_score(y, scores, multi_class="ovr")]
    close(learner(valid=31, metrics=metrics).validate()[1:], expected)


def test_regression_metrics_are_of_the_whole_set():
    x, model = items(11).tensors[0], nn.Sequential(nn.Linear(4, 1), nn.Flatten(0)).double()
    y, predicted = x[:, 0] ** 3, model(x).detach()
    learn = learner(
        valid=TensorDataset(x, y), model=model, loss_func=nn.MSELoss(), metrics=[mae, rmse, WholeSet(sk.r2_score)]
    )
    close(
        learn.validate()[1:],
        [f(y, predicted) for f in (sk.mean_absolute_error, sk.root_mean_squared_error, sk.r2_score)],
    )


@pytest.mark.parametrize("axis", [1, -1])
def test_the_class_axis_is_found(axis):
    target = torch.tensor([[0, 1, 2, 2]] * 2)
    assert accuracy(nn.functional.one_hot(target).float().movedim(-1, axis), target) == 1


def precision(output, target):
    predicted = output.argmax(1) == 1
    return ((target == 1) & predicted).sum() / predicted.sum().double().clamp(min=1)


def masked_accuracy(output, target):
    return (output.argmax(1) == target)[target > 0].double().mean().item()


def mistakes(output, target):
    return (output.argmax(1) != target).sum()


def macro_f1(output, target):
    return sk.f1_score(target.cpu(), output.argmax(1).cpu(), average="macro")


@pytest.mark.parametrize("gathered", [2**18, 1], ids=["small", "large"])
def test_metric_functions_merge_as_losses_do(gathered):
    metrics = [precision, masked_accuracy, mistakes, macro_f1]

    def job():
        merger.GATHERED_BYTES = gathered
        return learner(valid=26, bs=4, metrics=metrics).to_distributed().validate()

    x, y = items(26, 1).tensors
    scores = launch(job, 3)[0]
    close(scores, learner(valid=26, bs=12, metrics=metrics).validate())
    close(scores[1:4], [float(metric(net()(x).detach(), y)) for metric in metrics[:3]])


def test_built_in_metrics_leave_out_ignored_targets_and_count_tokens(everywhere):
    x, y = items(36).tensors
    y = y.view(4, 9).masked_fill(torch.arange(9) >= torch.tensor([[1], [9], [0], [4]]), -100)
    metrics = [accuracy, error_rate, partial(top_k_accuracy, k=2), WholeSet(sk.accuracy_score)]
    loss_func = lambda o, t: nn.functional.cross_entropy(o.flatten(0, 1), t.flatten())

    def job(spread):
        data = TensorDataset(x.view(4, 9, 4), y)
        return spread(learner(valid=data, bs=1, metrics=metrics, loss_func=loss_func)).validate()[1:]

    kept = y.flatten() != -100
    scores, truth = net()(x[kept]).detach(), y.flatten()[kept]
    right = sk.accuracy_score(truth, scores.argmax(1))
    close(everywhere(job)[0], [right, 1 - right, sk.top_k_accuracy_score(truth, scores, k=2), right])


def causal_learner(returned, **options):
    def compute_loss(model, batch):
        logits = model(batch[0])
        loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch[0][:, 1:].flatten())
        return loss + 0.1 * logits.square().mean(), *returned(logits, batch[0])

    torch.manual_seed(0)
    text = TensorDataset(torch.randint(7, (8, 6)))
    return learner(text, text, model=nn.Embedding(7, 7).double(), compute_loss=compute_loss, **options)


@pytest.mark.parametrize("metric", [accuracy, perplexity])
@pytest.mark.parametrize("work", [lambda learn: learn.fit(1), lambda learn: learn.validate()], ids=["fit", "validate"])
def test_a_causal_models_unshifted_labels_are_refused(metric, work):
    learn = causal_learner(lambda logits, labels: (logits, labels), metrics=[metric])
    before = learn.model.weight.clone()
    with pytest.raises(ValueError, match=r"shift.*labels\[:, 1:\]"):
        work(learn)
    assert torch.equal(learn.model.weight.cpu(), before)


def test_a_causal_models_shifted_labels_give_its_perplexity():
    learn = causal_learner(lambda logits, labels: (logits[:, :-1], labels[:, 1:]), metrics=[perplexity])
    (text,), table = learn.data.valid_ds.tensors, learn.model.weight.detach().clone()
    expected = nn.functional.cross_entropy(table[text[:, :-1]].flatten(0, 1), text[:, 1:].flatten()).exp()
    close(learn.validate()[1], expected.item())


def test_metrics_in_another_order_on_one_rank_are_refused_at_the_start():
    def job(rank):
        learn = learner(metrics=[accuracy, error_rate][:: 1 - 2 * rank]).to_distributed()
        with pytest.raises(ValueError, match="Ranks differ in the metrics"):
            learn.fit(1)
        return weights(learn.model)

    close(launch(job, 2)[0], net(), 0)


def test_a_torchmetric_that_would_not_sync_is_merged(launched):
    from torchmetrics.classification import MulticlassAccuracy

    def job(spread):
        return spread(learner(metrics=[MulticlassAccuracy(3, average="micro", sync_on_compute=False)])).validate()[1]

    close(launched(job), [learner(metrics=[accuracy]).validate()[1]] * 2, 1e-7)

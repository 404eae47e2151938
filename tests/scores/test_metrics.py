from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.utils.data import TensorDataset

from learnlite import WholeSet, accuracy, error_rate, mae, perplexity, rmse, top_k_accuracy
from tests.support import close, items, learner, net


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

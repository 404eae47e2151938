"""Merged losses on GPUs."""

import pytest

from learnlite import gather_batch
from tests.devices.test_syncs import WAYS, step_syncs
from tests.gpus import require_gpus
from tests.scores.catalogue import COMPARING, MERGING, fit_with, is_refusal, require_one_process

pytestmark = pytest.mark.gpu
LOSSES = {**MERGING, **COMPARING}


def of_batch(loss):
    return lambda model, batch: loss(model(batch[0]), batch[1])


@pytest.mark.parametrize("way", WAYS)
def test_a_traced_loss_makes_no_host_sync(way):
    loss = lambda o, t: MERGING["masked mean"](o, t) + MERGING["ignored targets plus a term"](o, t) / len(t)
    assert not any(step_syncs(WAYS[way], compute_loss=of_batch(loss), metrics=[]))


def test_a_gathered_loss_makes_no_host_sync():
    negatives = COMPARING["in-batch negatives"]
    assert not any(step_syncs(WAYS["two ranks"], loss_func=negatives))
    gathering = of_batch(lambda *both: negatives(*gather_batch(both)))
    assert not any(step_syncs(WAYS["two ranks"], compute_loss=gathering, metrics=[]))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("two sums", "compute_loss"),
        ("count read and held at one", "compute_loss"),
        ("a term only if there are positives", "compute_loss"),
        ("dice per class", "loss_func"),
    ],
)
def test_two_gpus_equal_one_process(name, form):
    require_gpus(2)
    require_one_process(fit_with(WAYS["two ranks"], LOSSES[name], form, 17), LOSSES[name], 17)


@pytest.mark.parametrize("name", ["two sums", "masked mean", "a term only if there are positives"])
def test_the_chunks_of_to_parallel_merge_in_the_same_way(name):
    require_gpus(2)
    require_one_process(fit_with(WAYS["to_parallel"], LOSSES[name], "compute_loss", 17, 8), LOSSES[name], 17)


def test_to_parallel_refuses_a_compute_loss_that_compares_items():
    require_gpus(2)
    assert is_refusal(fit_with(WAYS["to_parallel"], COMPARING["centred"], "compute_loss", 17, 8))


def test_to_parallel_refuses_gather_batch():
    require_gpus(2)
    error, _ = fit_with(WAYS["to_parallel"], lambda o, t: gather_batch(o).mean(), "compute_loss", 17, 8)
    assert "Use to_distributed" in error

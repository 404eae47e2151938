"""The passes of a run that train nothing: validation and prediction."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ..base.swapping import swapped
from ..data.batches import spread
from ..data.shard import Shard
from ..scores.losses import Mean, Sum
from ..scores.merging.evaluation import Evaluation
from ..scores.merging.results import split_outputs
from ..scores.predictions import Predictions
from ..scores.scoring import Score, Scorer, require_same_metrics
from .carried import reset_carried_state
from .steps import Forward, first_loss

if TYPE_CHECKING:
    from .run import Run

USE_FORWARD = "pass get_preds forward=lambda model, batch: …."


@torch.no_grad()
def validate(run: "Run", shards: Mapping[str, Shard]) -> list[float]:
    """Each set's loss and metrics, over all ranks."""
    require_same_metrics(run.columns, run.world)
    run.world.require_same({"the validation sets": list(shards)}, "Give every rank the same, in the same order.")
    run.begin_pass(train=False)
    with run.events.span("validate"):
        scores = []
        for place, (name, shard) in enumerate(shards.items()):
            if place:
                reset_carried_state(run.learn.model)
            run.state.valid_set = name
            with run.logbook.validating(name if place else "valid"):
                scores += _score(run, shard)
            run.state.stop_epoch = False  # it has cut this pass short, and holds for no other
        run.scores = dict(zip(run.columns.of_sets(shards), scores, strict=True))
        values = [float(score.value) for score in scores]
        run.state.last_metrics = list(values)
    return values


@torch.no_grad()
def predict(run: "Run", shard: Shard, forward: Forward | None, on_all_ranks: bool) -> tuple[Any, Any]:
    """All ranks' outputs and targets. Without `on_all_ranks`, only rank 0 gets them."""
    state, predictions = run.state, Predictions()

    def keep_batch() -> None:
        run.losses.allowing_gradients(partial(_compute_outputs, run, forward))
        if not state.stand_in:
            predictions.add(state.last_output, state.last_target, state.n_items, shard.keys)

    run.begin_pass(train=False)
    with run.events.span("validate"):
        run.run_pass(shard, keep_batch)
        return predictions.merge(run.world, once_each=True, on_all_ranks=on_all_ranks)


def _score(run: "Run", shard: Shard) -> list[Score]:
    state = run.state
    scorer = Scorer(run.columns, run.world, run.losses.metric_mergers, run.losses.output_axes)

    def merged_loss() -> tuple[Mean | Sum, Evaluation]:
        merger, evaluation = run.forward()
        return merger.merged(evaluation), evaluation

    def score_batch() -> None:
        loss, evaluation = run.losses.allowing_gradients(merged_loss)
        run.logbook.add_all(evaluation.entries)
        with swapped(run.world, "standing_in", state.stand_in):
            scorer.add(loss, evaluation, state.last_output, state.last_target, state.n_items, shard.keys)

    run.run_pass(shard, score_batch)
    return scorer.merge()


def _compute_outputs(run: "Run", forward: Forward | None) -> None:
    """As `Run.forward`, for a prediction, which has no use for the loss."""
    if forward:
        with run.computing():
            run.state.last_output = run.strategy.call(forward, run.losses.whole_batch().content)
        run.events.fire("on_loss_begin")
    elif compute_loss := first_loss(run.learn):
        batch = run.losses.whole_batch().content
        try:
            with run.computing():
                _, outputs = split_outputs(run.strategy.call(compute_loss, batch), batch)
        except Exception as error:
            error.add_note(f"get_preds calls compute_loss. For batches without labels, {USE_FORWARD}")
            raise
        run.take_outputs(outputs)
    elif run.batch_form or len(spread(run.state.last_input)) <= 2:
        run.run_model()
    else:
        raise ValueError(f"This batch is no pair (x, y), so {USE_FORWARD}")

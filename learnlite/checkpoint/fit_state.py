"""What a checkpoint holds beyond the weights, and how a fit is put back to that point."""

import copy
import io
import pickle
from collections import Counter
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from ..base.randomness import derive_seed, get_random_state, seed_all, set_random_state
from ..callbacks.recorder import MERGED
from ..data.batches import cpu_copy, map_leaves, to_device
from ..data.bunch import is_own_share
from ..data.plan import generators
from ..data.shard import PlannedShard
from ..loop.callback import SHARED_FLAGS
from ..loop.optimizers import parameters_of
from ..loop.strategy import carried_state, set_carried_state
from .files import restore, snapshot

Stage = Literal["train", "valid", "epoch", "fit"]
"""What had just ended when the checkpoint was made: a training or validation batch, an epoch, or the fit."""


def settings(learn: Any) -> dict[str, Any]:
    """What must be the same for a checkpoint to belong to this fit."""
    dataset = learn.data.train_ds
    sized = hasattr(dataset, "__len__") and not is_own_share(learn.data.train_dl)
    return {
        **learn.fit_settings,
        "optimizer": [type(opt).__name__ for opt in learn.opts],
        "layer groups": [len(opt.param_groups) for opt in learn.opts],
        "metrics": learn.recorder.score_names,
        "training items": len(dataset) if sized else None,
        "accumulation": learn.accumulate,
        "precision": str(learn.amp_dtype),
        "seed": learn.seed if learn.seed_given else None,
        "batch size": getattr(learn.data.train_dl, "batch_size", None),
        "ranks": learn.world.size,
    }


def check_settings(content: dict[str, Any], now: dict[str, Any], source: Path) -> None:
    """Refuse a checkpoint of another fit. The number of ranks may change, and the batch size with it."""
    then = content["fit"]["settings"]
    free = ("ranks", "batch size") if then["ranks"] != now["ranks"] else ()
    if changed := [
        f"{key} was {then.get(key)}, is {now[key]}" for key in now if key not in free and then.get(key) != now[key]
    ]:
        raise ValueError(
            f"{source} was made with other settings: {'; '.join(changed)}. "
            "Use the same ones, or leave resume out to start a new run."
        )


def callback_states(learn: Any) -> dict[str, Any]:
    """The state of each callback that has one, in types that load without running code."""
    states = {}
    for name, callback in _stateful(learn).items():
        states[name] = map_leaves(lambda x: x.item() if isinstance(x, np.generic) else x, callback.state_dict())
        if learn.state.iteration == 0:
            try:
                torch.save(states[name], file := io.BytesIO())
                torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            except (pickle.PickleError, TypeError, AttributeError) as error:
                raise TypeError(
                    f"{type(callback).__name__}.state_dict() must hold only tensors, numbers, strings, lists and dicts."
                ) from error
    return states


def capture(learn: Any, after: Stage, made_with: dict[str, Any], updates: int) -> dict[str, Any]:
    """The checkpoint's content. All ranks call this together."""
    state, model, world = learn.state, learn.bare_model, learn.world
    shard, midway = learn.shard(train=True), after in ("train", "valid")
    tables = {name: torch.from_numpy(np.array(values)) for name, values in learn.recorder.tables().items()}
    shared = {name: tables.pop(name) for name in (*MERGED, "lrs")}
    carried = carried_state(model) if after == "train" and hasattr(model, "reset") else {}
    own = {
        "streams": get_random_state(),
        "tables": tables,
        "carried": cpu_copy(carried),
        "flags": [flag for flag in SHARED_FLAGS[2:] if getattr(state, flag)],
    }
    ranks = world.gather(own, "Checkpoint, which every rank needs")
    content = snapshot(learn)
    content["fit"] = {
        "after": after,
        "settings": made_with,
        "seed": learn.seed,
        "first_epoch": learn.first_epoch,
        "epoch": state.epoch + (after == "epoch"),
        "iteration": state.iteration + (after == "train"),
        "updates": updates,
        "position": shard.position if midway else 0,
        "generators": shard.generators_at_start if midway else [each.get_state() for each in generators(shard.source)],
        "run": (learn.recorder.run_id, learn.recorder.started),
        "tables": shared,
        "ranks": ranks,
        "trainable": [p.requires_grad for p in model.parameters()],
        "kept_gradients": {i: p.grad for i, p in enumerate(parameters_of(*learn.opts)) if p.grad is not None},
        "callbacks": callback_states(learn),
    }
    return content


def restore_position(learn: Any, content: dict[str, Any], source: Path) -> None:
    """Put the counters and the record back, before any callback sees the fit begin."""
    fit, state, world, recorder = content["fit"], learn.state, learn.world, learn.recorder
    learn.seed, learn.first_epoch, learn.resume_at = fit["seed"], fit["first_epoch"], fit["position"]
    learn.already_finished = fit["after"] == "fit"
    state.epoch, state.iteration = fit["epoch"], fit["iteration"]
    state.stop_training = learn.already_finished
    recorder.run_id, recorder.started = fit["run"]
    if len(fit["ranks"]) == world.size:
        own = fit["ranks"][world.rank]["tables"]
    else:
        own = _redealt(fit, world.rank)
        if world.rank == 0:
            print(
                f"Resuming on {world.size} rank(s) from a checkpoint of {len(fit['ranks'])}: "
                "the global batch and random streams may differ."
            )
    for name, values in {**fit["tables"], **own}.items():
        recorder.tables()[name].frombytes(values.numpy().tobytes())
    if not learn.silent and world.rank == 0:
        print(
            f"Resuming from {source}: "
            + (
                "this fit had finished."
                if learn.already_finished
                else f"epoch {state.epoch}, after {state.iteration} batches."
            )
        )


def restore_all(learn: Any, content: dict[str, Any], source: Path) -> None:
    """Put back the weights, the optimizers, the callbacks and, in mid-epoch, this rank's streams and carried state."""
    fit, world, shard = content["fit"], learn.world, learn.shard(train=True)
    same_ranks = len(fit["ranks"]) == world.size
    same_batches = fit["settings"]["batch size"] == getattr(shard, "batch_size", None)
    if fit["position"] and not isinstance(shard, PlannedShard) and not (same_ranks or (same_batches and not shard.own)):
        raise ValueError(
            f"{source} was made in mid-epoch of a stream or an own_share loader. "
            "Resume with the same ranks and batch size."
        )
    restore(learn, content, source)
    for p, trainable in zip(learn.bare_model.parameters(), fit["trainable"]):
        p.requires_grad = trainable
    for i, grad in fit["kept_gradients"].items():
        parameters_of(*learn.opts)[i].grad = grad.to(learn.device)
    for gradients in learn.gradients:
        gradients.keeping = bool(fit["kept_gradients"])
    for name, callback in _stateful(learn).items():
        if name in fit["callbacks"]:
            callback.load_state_dict(copy.deepcopy(fit["callbacks"][name]))
    reached = learn.first_epoch + fit["epoch"]
    flags = {flag for rank in fit["ranks"] for flag in rank["flags"]}
    if not learn.state.train:  # the epoch has not begun yet
        shard.replay(range(learn.epochs_seen, reached))
        for generator, state in zip(generators(shard.source), fit["generators"]):
            generator.set_state(state)
        learn.epochs_seen = reached
        learn.state.stop_training |= "stop_training" in flags and not fit["position"]
        return
    if fit["after"] == "valid":
        flags.add("stop_epoch")  # its training pass is over
    vars(learn.state).update(dict.fromkeys(flags, True))
    if not same_ranks:
        seed_all(derive_seed(learn.seed, reached, fit["position"], world.rank))
        return
    set_random_state(fit["ranks"][world.rank]["streams"])
    set_carried_state(learn.bare_model, to_device(fit["ranks"][world.rank]["carried"], learn.device))


def _stateful(learn: Any) -> dict[str, Any]:
    seen: Counter[str] = Counter()
    found = {}
    for callback in learn.events.callbacks:
        if hasattr(type(callback), "state_dict") and hasattr(type(callback), "load_state_dict"):
            seen[name := type(callback).__name__] += 1
            found[f"{name} {seen[name]}"] = callback
    return found


def _redealt(fit: dict[str, Any], rank: int) -> dict[str, torch.Tensor]:
    """A rank's past after the number of ranks has changed: rank 0 takes the merged values, at full weight."""
    own = {"timings": fit["ranks"][0]["tables"]["timings"]}
    for values, weights in ("losses", "weights"), ("metrics", "metric_weights"):
        merged = fit["tables"][f"merged_{values}"]
        own[values] = merged if rank == 0 else torch.full_like(merged, torch.nan)
        own[weights] = torch.full_like(merged, float(rank == 0))
    return own

"""Bring the content of an older saved file to the current format."""

from typing import Any

import torch
from torch import Tensor

from ..history.files import TIMINGS


def from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept learnlite's notes inside the optimizers' groups, and a fit's state in one flat dict."""
    content = {**content, "format_version": 2}
    if "opt_names" in content:
        content["opt_notes"] = [_take_notes(opt["param_groups"]) for opt in (content["opt"], *content["other_opts"])]
    if "fit" in content:
        fit = content["fit"]
        content["fit"] = {
            "settings": fit["settings"],
            "parts": _shared_parts(fit, content),
            "ranks": [_own_parts(fit, rank) for rank in fit["ranks"]],
        }
    return content


def _take_notes(groups: list[dict[str, Any]]) -> dict[str, Any]:
    def take(key: str) -> dict[int, Any]:
        return {index: group.pop(key) for index, group in enumerate(groups) if key in group}

    return {"own_decay": take("own_weight_decay"), "unscheduled": take("unscheduled")}


def _shared_parts(fit: dict[str, Any], content: dict[str, Any]) -> dict[str, Any]:
    tables, first = fit["tables"], fit["ranks"][0]["tables"]
    merged = _scores(fit, tables["merged_losses"], tables["merged_metrics"], None, None)
    merged["lr"] = _series(torch.arange(len(tables["lrs"])), tables["lrs"])
    run_id, started = fit["run"]
    parts = {
        "position": {
            **{key: fit[key] for key in ("after", "seed", "first_epoch", "epoch", "iteration")},
            "flags": sorted({flag for rank in fit["ranks"] for flag in rank["flags"]}),
        },
        "record": {"run_id": run_id, "started": started, "merged": merged, "timings": _timings(first)},
        "loaders": {
            "epochs": fit["first_epoch"] + fit["epoch"],
            "position": fit["position"],
            "generators": fit["generators"],
            "ranks": len(fit["ranks"]),
            "batch_size": fit["settings"]["batch size"],
        },
        "trainable": {"requires_grad": fit["trainable"]},
        "Checkpoint 1": {"updates": fit["updates"]},
        **fit["callbacks"],
    }
    start = 0  # kept gradients were numbered through all optimizers
    for turn, opt in enumerate([content["opt"], *content["other_opts"]]):
        end = start + sum(len(group["params"]) for group in opt["param_groups"])
        kept = {i - start: grad for i, grad in fit["kept_gradients"].items() if start <= i < end}
        parts[f"gradients {turn}"] = {"kept": kept}
        start = end
    return parts


def _own_parts(fit: dict[str, Any], rank: dict[str, Any]) -> dict[str, Any]:
    tables = rank["tables"]
    scores = _scores(fit, tables["losses"], tables["metrics"], tables["weights"], tables["metric_weights"])
    return {
        "own record": {**scores, **_timings(tables)},
        "random state": rank["streams"],
        "carried state": {"tensors": rank["carried"]},
    }


def _scores(
    fit: dict[str, Any], losses: Tensor, metrics: Tensor, weights: Tensor | None, metric_weights: Tensor | None
) -> dict[str, Any]:
    names = fit["settings"]["metrics"]
    ends = fit["ranks"][0]["tables"]["timings"][:: len(TIMINGS)]
    series = {"train/loss": _series(torch.arange(len(losses)), losses, weights)}
    for column, name in enumerate(names):
        shares = None if metric_weights is None else metric_weights[column :: len(names)]
        series[f"valid/{name}"] = _series(ends, metrics[column :: len(names)], shares)
    return series


def _timings(tables: dict[str, Tensor]) -> dict[str, Any]:
    ends, *columns = tables["timings"].view(-1, len(TIMINGS)).T
    return {f"time/{name}": _series(ends, column) for name, column in zip(TIMINGS[1:], columns)}


def _series(steps: Tensor, values: Tensor, weights: Tensor | None = None) -> dict[str, Tensor]:
    return {"steps": steps.long(), "values": values, "weights": torch.ones_like(values) if weights is None else weights}

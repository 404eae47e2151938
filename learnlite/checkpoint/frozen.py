"""`frozen=False`: a file holds fingerprints in place of frozen weights, and loading takes those from the model."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..base.fingerprint import fingerprint
from ..base.sharded import Sharded
from ..loop.strategy import Mismatch, Strategy, first_few, plain_key

PARTIAL_FORMAT = 3
"""Of files with weights left out, so that a release that cannot complete them asks for an upgrade."""


def note_initial_weights(strategy: Strategy) -> None:
    """Call this before a learner first changes its weights. Only these can be expected at hand in a later process."""
    books = strategy.learn.bookkeeping
    if books.initial_weights is None:
        books.initial_weights = {f"{part}.{key}": _fingerprint(p) for part, key, p in _parameters(strategy)}


def without_frozen(strategy: Strategy, content: dict[str, Any]) -> dict[str, Any]:
    """`content` less the frozen parameters that are still as they began. Buffers stay, as any of them may change."""
    initial = strategy.learn.bookkeeping.initial_weights
    kept = {part: copy.copy(content[part]) for part in strategy.modules()}
    left_out = {}
    for part, key, p in _parameters(strategy):
        # It is taken anew each time, since a change through `.data` leaves no other sign.
        now = None if p.requires_grad else _fingerprint(kept[part].get(key))
        if now and (initial is None or initial.get(f"{part}.{key}") == now):
            left_out[f"{part}.{key}"] = now
            del kept[part][key]
    version = PARTIAL_FORMAT if left_out else content["format_version"]
    return {**content, **kept, "left_out": left_out, "format_version": version}


def with_frozen(strategy: Strategy, content: dict[str, Any]) -> dict[str, Any]:
    """`content` made whole with the learner's own weights, which must be the ones that were left out."""
    if "left_out" not in content:
        return content
    if not isinstance(content["left_out"], Mapping):
        raise Mismatch("is damaged: it does not say which weights were left out")
    own, different = strategy.state_dict(), []
    whole = {part: dict(content.get(part, {})) for part in own if part in content}
    for name, saved in content["left_out"].items():
        part, _, key = str(name).partition(".")
        if part in whole:
            whole[part][key] = own[part].get(key)
            if _fingerprint(whole[part][key]) != saved:
                different.append(key)
    if different:
        raise Mismatch(
            f"was saved with frozen=False, and these frozen weights are missing or different here: "
            f"{first_few(different)}. Build the model from the same pretrained weights, with the same dtype and seed"
        )
    note_initial_weights(strategy)  # what this file brings must not be left out of the next
    return {**content, **whole}


def frozen_names(strategy: Strategy) -> set[str]:
    """As `left_out` has them."""
    return {f"{part}.{key}" for part, key, p in _parameters(strategy) if not p.requires_grad}


def fill_in(content: dict[str, Any], whole: dict[str, Any]) -> None:
    """Move into `content` the weights that it lacks, where those of a `whole` snapshot are still the same."""
    for name, saved in list(content["left_out"].items()):
        part, _, key = name.partition(".")
        if _fingerprint(whole[part][key]) == saved:
            content[part][key] = whole[part][key]
            del content["left_out"][name]


def _parameters(strategy: Strategy) -> Iterator[tuple[str, str, nn.Parameter]]:
    """A tied weight comes under each of its keys."""
    for part, module in strategy.modules().items():
        for key, p in module.named_parameters(remove_duplicate=False):
            yield part, plain_key(key), p


def _fingerprint(value: object) -> str | None:
    """None for what has no plain bits to read, and so is never left out."""
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return None
    if isinstance(value, Sharded):
        value = value.whole()
    plain = type(value.detach()) is Tensor and value.layout == torch.strided
    return fingerprint(value) if plain and not (value.is_meta or value.is_quantized) else None

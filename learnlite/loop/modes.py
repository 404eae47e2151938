"""Optimizers with `train()` and `eval()`, such as schedule-free ones, which train other weights than they evaluate."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .groups import parameters_of


class Modes:
    """Keeps an optimizer in eval mode, except during a training pass. It does nothing for one without modes."""

    def __init__(self, opt: Any) -> None:
        self.opt = opt
        self.switchable = all(callable(getattr(opt, method, None)) for method in ("train", "eval"))
        self.training = False
        # The weights of a training pass that is to go on. Switching there and back would round them.
        self.paused: list[Tensor | None] = []

    @contextmanager
    def training_pass(self) -> Iterator[None]:
        """Train in this block."""
        self._switch(train=True)
        try:
            yield
        finally:
            self._switch(train=False)

    @contextmanager
    def evaluating(self, changes_weights: bool) -> Iterator[None]:
        """Give the model its weights for evaluation in this block, also in the middle of a training pass."""
        was_training = self.training
        if was_training and not changes_weights:
            self.paused = [self._copy(p) for p in parameters_of(self.opt)]
        self._switch(train=False)
        try:
            yield
        finally:
            if was_training:
                self._switch(train=True)

    def state_dict(self) -> dict[str, Any]:
        return {"paused": self.paused}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.paused = list(state["paused"])

    def _copy(self, p: Tensor) -> Tensor | None:
        """A weight that has always been frozen is the same in both modes, and must not swell a checkpoint."""
        return p.detach().to("cpu", copy=True) if p.requires_grad or self.opt.state.get(p) else None

    def _switch(self, train: bool) -> None:
        if not self.switchable:
            return
        self.training = train
        if not train:
            self.opt.eval()
            return
        self.opt.train()
        with torch.no_grad():
            for p, weights in zip(parameters_of(self.opt), self.paused):
                if weights is not None:
                    p.copy_(weights)
        self.paused = []

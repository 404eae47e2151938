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
        self.paused: list[Tensor] = []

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
            self.paused = [p.detach().to("cpu", copy=True) for p in parameters_of(self.opt)]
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
                p.copy_(weights)
        self.paused = []

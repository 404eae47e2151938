"""What the two model wrappers share."""

from typing import Any

from torch import nn


class Forwarding(nn.Module):
    """Reads missing attributes from the wrapped model, so that `learn.model.reset()` works wrapped or not."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

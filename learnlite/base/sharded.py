"""What the lower layers know of `to_distributed(shard=True)`."""

import torch
from torch import Tensor


class Sharded(Tensor):
    """A tensor of which this rank holds only the rows in `local`. Its shape is that of the whole."""

    local: Tensor

    def whole(self) -> Tensor:
        """A plain copy, gathered from all ranks."""
        raise NotImplementedError


def placed_like(values: Tensor, model: Tensor) -> Tensor:
    """`values` on the device of `model`, and sharded if that is."""
    if isinstance(model, Sharded) and not isinstance(values, Sharded):
        return torch.empty_like(model, dtype=values.dtype).copy_(values)
    return values if values.device == model.device else values.to(model.device)

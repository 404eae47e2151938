"""BatchNorm whose statistics are those of all ranks' batches, on any device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..base.swapping import swapped
from ..base.torch_private import BatchNorm, never_compiled
from ..base.world import World

if TYPE_CHECKING:
    from ..learner import Learner


def norms_to_sync(roots: Iterable[tuple[str, nn.Module]], sync_bn: bool) -> dict[nn.Module, str]:
    """The layers, with their names. A `SyncBatchNorm` asks for it by itself; one with its own group is torch's."""
    norms: dict[nn.Module, str] = {}
    for prefix, root in roots:
        for name, module in root.named_modules(prefix=prefix):
            if isinstance(module, nn.SyncBatchNorm):
                wanted = module.process_group in (None, torch.distributed.group.WORLD)
            else:
                wanted = sync_bn and isinstance(module, BatchNorm)
            if wanted:
                norms[module] = name
            elif sync_bn and isinstance(module, torch.jit.ScriptModule) and "BatchNorm" in module.original_name:
                raise ValueError(f"sync_bn cannot reach {name}, which is TorchScript. Pass the unscripted model.")
    return norms


@contextmanager
def synchronised(norms: dict[nn.Module, str], learn: "Learner") -> Iterator[None]:
    """Share the statistics of `norms` for the length of a block. The layers stay in place, and run their own code."""
    with ExitStack() as stack:
        for norm, name in norms.items():
            if "forward" in vars(norm):
                stack.callback(setattr, norm, "forward", norm.forward)
            else:
                stack.callback(delattr, norm, "forward")
            norm.forward = _SyncedForward(norm, name, learn)
        yield


class _SyncedForward:
    def __init__(self, norm: nn.Module, name: str, learn: "Learner") -> None:
        self.norm, self.name, self.learn, self.plain = norm, name, learn, norm.forward

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model that is made in mid-fit is an ordinary model."""
        return partial, (self.plain,)

    @never_compiled
    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        world, forward = self.learn.world, self.plain  # a pass with `local=True` has another world
        with ExitStack() as stack:
            if isinstance(self.norm, nn.SyncBatchNorm):  # its own exchange takes neither a CPU nor an idle rank
                stack.enter_context(swapped(nn.SyncBatchNorm, "forward", BatchNorm.forward))
                forward = partial(type(self.norm).forward, self.norm)
            if world.size > 1 and not world.alone:
                stack.enter_context(_OverRanks(world, self.name))
            return forward(*inputs, **kwargs)


class _OverRanks(TorchFunctionMode):
    """Takes over the calls of `F.batch_norm`."""

    def __init__(self, world: World, name: str) -> None:
        self.world, self.name = world, name
        # The waits have a name, so a layer that only some ranks run is an error and not a hang.
        self.what = f"sync_bn in {name[-64:]}"

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.batch_norm if func is F.batch_norm else func)(*args, **kwargs or {})

    def batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        count, total = x.numel() // x.shape[1], 0.0
        if training:
            own = 0.0 if self.world.standing_in else float(count)
            total = float(self.world.sum_numbers([own], self.what)[0])
        if total == 1:
            raise ValueError(f"{self.name} got one value per channel from all ranks together. Use drop_last=True.")
        if not total:
            return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)

        precise = x.to(torch.promote_types(x.dtype, torch.float32))
        mean, variance = self._statistics(precise, count)
        if running_mean is not None and running_var is not None:
            # As in torch's kernel, a later call must not outdate what an earlier one saved for backward.
            running_mean.data.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.data.lerp_((variance.detach() * total / (total - 1)).to(running_var.dtype), momentum)
        scale = torch.rsqrt(variance + eps)
        if weight is not None:
            scale = scale * weight
        shift = -mean * scale if bias is None else bias - mean * scale
        shape = [-1] + [1] * (x.ndim - 2)
        return torch.addcmul(shift.view(shape), precise, scale.view(shape)).to(x.dtype)

    def _statistics(self, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each channel's mean and variance over all ranks. Sums of squares would lose a small variance."""
        axes = [0, *range(2, x.ndim)]
        if count:
            variance, mean = torch.var_mean(x, axes, correction=0)
        else:
            variance = mean = x.sum(axes)
        own = torch.stack([torch.full_like(mean, count), mean, variance])
        rank, size = self.world.rank, self.world.size
        ranks = self.world.sum(F.pad(own[None], (0, 0, 0, 0, rank, size - rank - 1)))  # a row from each
        if ranks.requires_grad:
            ranks.register_hook(lambda _: self.world.barrier(f"the gradient of {self.what}"))
        counts, means, variances = ranks.unbind(1)
        shares = counts.detach() / counts.detach().sum(0)
        mean = (shares * means).sum(0)
        return mean, (shares * (variances + (means - mean) ** 2)).sum(0)

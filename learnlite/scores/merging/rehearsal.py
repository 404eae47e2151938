"""Call a loss on one rank, off the record: without noise, without the other ranks, and leaving no trace."""

import io
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, redirect_stdout
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...base import torch_private as private
from ...base.randomness import host_random_state, private_random_state
from ...base.snapshot import Snapshot
from ...base.swapping import swapped
from ...base.world import NeedsOtherRanks, World, current_world
from .torch_losses import with_l1_weight
from .tracer import tensors_in

T = TypeVar("T")
_kernel = cache(private.Kernel)

STEADY_DRAWS = {
    **dict.fromkeys(["rand", "rand_like", "uniform_"], 0.4),
    **dict.fromkeys(["randn", "randn_like", "normal_"], 0.5),
    **dict.fromkeys(["randint", "randint_like", "random_"], 0.5),
    "exponential_": 1.0,
}
"""What every element of a random tensor becomes: between a draw's bounds, this share of the way."""
MAX_STEADY_DRAWS = 1000
"""Code that draws until it likes the result would never end on steady numbers."""
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""How far rounding may put a batch's number from that of its parts, by the coarsest type in the computation."""


class Rehearsal:
    """Runs on a whole batch and then on its parts, which get the whole's BatchNorm statistics and `world.sum`s."""

    def __init__(self, world: World, roots: Sequence[object]) -> None:
        self.world, self.snapshot = world, Snapshot(roots)
        self.shared: list[Any] = []  # what the run on the whole batch computed over all of it
        self.recalled: Iterator[Any] | None = None
        self.asked_by: str | None = None  # the world's, after the latest run
        self.tolerance = TOLERANCES[torch.float64]
        # Full precision shows small differences, and without activations the run needs little memory.
        # Each is given up, the last first, if the loss fails with it.
        self.preferences: list[Callable[[], AbstractContextManager[object]]] = [
            partial(torch.autocast, world.device.type, enabled=False),
            partial(torch.autograd.graph.saved_tensors_hooks, lambda _: None, _refuse_backward),
        ]
        self.draws = 0  # a fingerprint of the random numbers that the latest run used and that were not steady

    def __enter__(self) -> "Rehearsal":
        return self

    def __exit__(self, *_: object) -> None:
        self.snapshot.restore_generators()

    def run(self, fn: Callable[[], T], whole: bool, seed: int = 0) -> T:
        """`fn()`, after which all that `roots` lead to is as it was."""
        while True:
            try:
                return self._run(fn, whole, seed)
            except RuntimeError:
                if not self.preferences:
                    raise
                self.preferences.pop()

    def _run(self, fn: Callable[[], T], whole: bool, seed: int) -> T:
        world = self.world
        if whole:
            self.shared, self.recalled = [], None
        else:
            self.recalled = iter(self.shared)
        kernels = _Kernels()
        with ExitStack() as stack:
            hold = stack.enter_context
            stack.callback(self.snapshot.restore)
            stack.callback(kernels.undo_writes)
            hold(private_random_state(seed))
            hold(redirect_stdout(io.StringIO()))
            hold(warnings.catch_warnings(action="ignore"))
            for preference in self.preferences:
                hold(preference())
            hold(private.running_eagerly())
            hold(swapped(world, "alone", True))
            # This tells hooks and `log` that the batch counts for nothing. A gathered loss has a world of its own.
            hold(swapped(current_world() or world, "standing_in", True))
            hold(swapped(world, "over_all_ranks", self._from_world))
            hold(swapped(world, "asked_by", None))
            if world.size == 1:  # a loss written for DDP then takes its path for one process
                hold(swapped(torch.distributed, "is_initialized", lambda: False))
            elif whole:  # one that is scaled by the number of ranks must show what it is without them
                hold(swapped(world, "size", 1))
                hold(swapped(torch.distributed, "get_world_size", lambda *_, **__: 1))
            norms = [each for each in self.snapshot.objects if isinstance(each, private.BatchNorm)]
            for norm in norms:
                norm.training = False
            hold(_SharedNorms(self._share))
            hold(kernels)
            result = fn()
            self.asked_by = world.asked_by
            self.draws = zlib.crc32(repr((host_random_state(), kernels.unsteady)).encode())
        self.tolerance = max([self.tolerance, *(TOLERANCES.get(dtype, 0.0) for dtype in kernels.dtypes)])
        return result

    def _from_world(self, own: Any) -> Any:
        """A new object, as from the real world, so that no trace shows how it came about."""
        with private.unwatched():
            return self._share(own.clone() if isinstance(own, Tensor) else own * 1)

    def _share(self, own: T) -> T:
        if self.recalled is not None:
            return next(self.recalled, own)
        self.shared.append(own)
        return own


def _refuse_backward(_: None) -> Tensor:
    raise RuntimeError("This rehearsal has kept nothing for a backward pass.")


class _SharedNorms(TorchFunctionMode):
    """Batch statistics are allowed to differ by rank, so they must not pass for a loss that compares items."""

    def __init__(self, share: Callable[[Any], Any]) -> None:
        self.share = share

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.l1_loss:
            kwargs = with_l1_weight(kwargs)
        if func is not F.batch_norm:
            return func(*args, **(kwargs or {}))
        x = args[0].detach()
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        variance, mean = self.share((variance + (variance == 0), mean))
        return F.batch_norm(args[0], mean, variance, kwargs["weight"], kwargs["bias"], eps=kwargs["eps"])


class _Kernels(private.DispatchMode):
    """Below all of torch's Python: steadies random draws, stops collectives, and notes what is overwritten."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()
        self.steady = 0
        self.unsteady = 0  # random numbers
        self.made: set[int] = set()  # storages, by address
        self.overwritten: dict[int, tuple[Tensor, Callable[[], None]]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel, kwargs = _kernel(func), kwargs or {}
        if kernel.is_collective:
            raise NeedsOtherRanks(kernel.name)
        named = {**dict(zip(kernel.parameters, args)), **kwargs}
        for tensor in tensors_in([named.get(name) for name in kernel.written]):
            if _address(tensor) not in self.made and id(tensor) not in self.overwritten:
                self.overwritten[id(tensor)] = tensor, private.restorer(tensor)
        result = self._draw(func, kernel.name, named) if kernel.is_random else func(*args, **kwargs)
        if isinstance(result, Tensor) and kernel.makes_a_new_tensor:
            self.made.add(_address(result))
            if result.ndim and kernel.name not in ("_to_copy", "zeros", "ones", "empty", "full"):
                self.dtypes.add(result.dtype)
        return result

    def undo_writes(self) -> None:
        for _, restore in reversed(self.overwritten.values()):
            restore()

    def _draw(self, func: Callable[..., Any], name: str, options: dict[str, Any]) -> Any:
        """Noise that is the same for every item, and for a part as for the whole batch."""
        if "generator" in options:  # the user's own must not move on
            options["generator"] = None
        rates = [option for option in ("dropout_p", "dropout", "p") if option in options]
        if "dropout" in name or "attention" in name or "rnn" in name:
            options.update(dict.fromkeys(rates, 0.0))
            return func(**options)
        result = func(**options)
        if name == "bernoulli_" and isinstance(options.get("p", 0.5), float):  # dropout drops nothing
            return result.fill_(1)
        if name == "randperm":
            return result.sort().values
        self.steady += 1
        if name not in STEADY_DRAWS or self.steady > MAX_STEADY_DRAWS:
            self.unsteady += result.numel() if isinstance(result, Tensor) else 1
            return result
        low = options.get("low", options.get("from", options.get("mean", 0)))
        high = options.get("high", options.get("to")) or low + options.get("std", 1)
        value = low + STEADY_DRAWS[name] * (high - low)
        return result.fill_(int(value) if "int" in name or name == "random_" else value)


def _address(tensor: Tensor) -> int:
    return (
        tensor.untyped_storage().data_ptr()
        if type(tensor) is Tensor and tensor.layout == torch.strided
        else -id(tensor)
    )

"""Watch a loss being computed, and note the torch calls that give single numbers.

A loss ends in reductions, each of which turns many values into one, and in arithmetic on those numbers.
"""

import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...base.world import Number
from .torch_losses import TORCH_LOSSES, all_options, read_call, with_l1_weight

ESCAPES = ("item", "tolist", "__int__", "__float__", "__bool__", "__len__", "numel")
"""These turn a tensor into a Python value, of which torch reports nothing further."""
IN_PLACE = frozenset(
    [name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")]
    + ["__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__"]
)
OWN_CODE = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")

Site = tuple[int, ...]
"""The user's calls that led to a torch call, from the outermost: for each, its function's first line and its place."""


@dataclass(slots=True)
class Call:
    """One torch call."""

    name: str
    site: Site
    result: Any
    func: Callable[..., Any] | None = None  # a compiled graph cannot hand it out
    is_small: bool = False  # its operands may be a few numbers, and are kept
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] | None = None
    reduction: str | None = None  # "mean" or "sum", if the call says so
    count: Number = 1.0  # how many values it reduces
    scale: float = 0.0  # the result if no values had cancelled out
    before: Tensor | None = None  # the first argument as it was, if the call works in place
    tracked: bool = False  # by autograd
    is_torch_loss: bool = False
    line: str = ""  # of the user's code, for messages


class Tracer(TorchFunctionMode):
    """Notes calls as they are made. `torch.compile` runs through this code too, so it only appends to a list."""

    def __init__(self, with_sites: bool = True, in_detail: bool = False) -> None:
        self.with_sites, self.in_detail = with_sites, in_detail
        self.calls: list[Call] = []
        self.compiled = False
        self.tensors_made = 0
        self.functions: set[str] = set()  # all that were called, outside compiled graphs
        self.entry: FrameType | None = None

    def run(self, fn: Callable[..., Any], *args: Any) -> Any:
        """`fn(*args)`, watched."""
        self.entry = inspect.currentframe()
        try:
            with self:
                return fn(*args)
        finally:
            self.entry = None

    def torch_loss(self, result: object, only_call: bool) -> Call | None:
        """The call of one of torch's losses that gave `result`. As the `only_call`, it cannot have compared items."""
        last = self.calls[-1] if self.calls else None
        if last is None or last.result is not result or not last.is_torch_loss or (only_call and self.tensors_made > 1):
            return None
        return last

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = f"{getattr(func, '__name__', '')}"  # formatting makes it a constant for `torch.compile`
        if name == "l1_loss" and not torch.compiler.is_compiling():
            kwargs = with_l1_weight(kwargs)
        if not torch.compiler.is_compiling():
            self.functions.add(name)
        before = None
        if name in IN_PLACE and args and isinstance(args[0], Tensor) and args[0].numel() == 1:
            before = args[0].clone()
        result = func(*args, **kwargs) if kwargs else func(*args)
        if isinstance(result, Tensor):
            self.tensors_made += 1
            if result.numel() == 1 or (name == "stack" and result.ndim == 1) or self._follows_stack(args):
                self._note(func, name, args, kwargs or {}, result, before)
        elif name in ESCAPES and type(result) in (bool, int, float) and not torch.compiler.is_compiling():
            self.calls.append(Call(name, self._site(), result, args=args[:1] if args[0].numel() == 1 else ()))
        return result

    def _follows_stack(self, args: Sequence[Any]) -> bool:
        """Whether this call goes on with single numbers that were just stacked."""
        if not (self.calls and args) or torch.compiler.is_compiling():
            return False
        return args[0] is self.calls[-1].result and self.calls[-1].is_small

    def _note(
        self, func: Any, name: str, args: Any, kwargs: dict[str, Any], result: Tensor, before: Tensor | None
    ) -> None:
        if torch.compiler.is_compiling():
            self.compiled = True
            call = Call(name, (), result)
            if name in TORCH_LOSSES:  # here their options come as the user wrote them
                kwargs = all_options(name, args, kwargs)
        else:
            call = Call(name, self._site(), result, func)
        call.before, call.tracked = before, result.requires_grad
        tensors = tensors_in([*args, *kwargs.values()])
        call.is_torch_loss = name in TORCH_LOSSES and "reduction" in kwargs
        if call.is_torch_loss:
            call.reduction, call.count = read_call(name, args, kwargs)
        elif tensors:
            call.reduction, call.count = _read_reduction(name, tensors[0])
        # Large operands are let go, or they would stay in memory, and would have to leave a compiled graph.
        if not call.is_torch_loss and all([each.ndim < 2 and each.numel() <= 4096 for each in tensors]):  # noqa: C419
            call.is_small, call.args, call.kwargs = True, args, kwargs
        if self.in_detail and name in ("sum", "mean", "nansum", "nanmean") and tensors[0].is_floating_point():
            with suppress(RuntimeError):  # inside `vmap`
                call.scale = float(getattr(tensors[0].detach().abs(), name)())
        if self.in_detail:
            call.line = _users_line()
        self.calls.append(call)

    def _site(self) -> Site:
        if not self.with_sites:
            return ()
        site: list[int] = []
        frame = inspect.currentframe()
        while frame is not None and frame is not self.entry:
            code = frame.f_code
            _, positions = _positions.get(id(code)) or _read_positions(code)
            if positions:
                site += positions[frame.f_lasti // 2], code.co_firstlineno
            frame = frame.f_back
        return tuple(reversed(site))


def _users_line() -> str:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(OWN_CODE):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""


_positions: dict[int, tuple[CodeType, list[int]]] = {}


def _read_positions(code: CodeType) -> tuple[CodeType, list[int]]:
    """For each instruction of the user's code, a number that stands for its lines and columns."""
    users = not code.co_filename.startswith(OWN_CODE)
    positions = [hash(tuple(n or 0 for n in each)) for each in code.co_positions()] if users else []
    _positions[id(code)] = code, positions  # kept alive, so that no other code takes its id
    return code, positions


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """The tensors among a call's arguments."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def _read_reduction(name: str, values: Tensor) -> tuple[str | None, Number]:
    if name == "nanmean":
        return "mean", (~values.isnan()).sum()
    if name in ("sum", "nansum", "count_nonzero"):
        return "sum", values.numel()
    return "mean" if name == "mean" else None, values.numel()

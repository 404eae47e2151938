"""Tensors of which each rank holds some rows, and which compute as if they were whole.

The user's own parameter objects become such tensors, so optimizers, callbacks and closures that hold them stay
right. Elementwise work is done on the rank's rows. Anything else is done on a gathered copy.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ...base.sharded import Sharded
from ...base.torch_private import gradient_hooks, unwatched, version_of, viewed_by
from ...data.batches import leaves, map_leaves
from .exchange import Exchange, Request

CHANGE = "a change of sharded weights or gradients, which every rank must make"
COPYING = {"clone", "contiguous", "to", "float", "double", "half", "bfloat16"}
MAKING = {"empty_like", "zeros_like", "ones_like", "full_like"}
WITHOUT_VALUES = {
    *("__get__", "__set__", "__dir__", "requires_grad_", "register_hook", "detach_", "element_size", "get_device"),
    *("is_floating_point", "is_complex", "is_contiguous", "new_empty", "new_zeros", "new_ones", "new_full"),
}
VIEWS = {"T", "mT", "H", "mH", "real", "imag"}


class ShardedTensor(Sharded):
    """The tensor's own storage is that of `local`. `request` is how one rank alone can ask for the whole."""

    exchange: Exchange
    request: Request | None
    whole_shape: torch.Size

    shape = property(lambda self: self.whole_shape)
    ndim = property(lambda self: len(self.whole_shape))

    def size(self, dim: int | None = None) -> Any:
        return self.whole_shape if dim is None else self.whole_shape[dim]

    def dim(self) -> int:
        return len(self.whole_shape)

    def numel(self) -> int:
        return self.whole_shape.numel()

    def __len__(self) -> int:
        return self.whole_shape[0]

    def detach(self) -> "ShardedTensor":
        return sharded(self.local, self.whole_shape, self.exchange, self.request)

    data = property(detach, lambda self, values: self.detach().copy_(values.detach()))

    def whole(self) -> Tensor:
        with torch.inference_mode(False):  # which counts no writes
            return self.exchange.whole(self.local, self.whole_shape, self.request)

    def cpu(self, *_: Any, **__: Any) -> Tensor:
        return _Copy(self).base.cpu()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.whole_shape)}, dtype={self.local.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy(self.whole().cpu()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._copy(self.whole()) if self.request else self.clone()

    def _copy(self, values: Tensor) -> Tensor:
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with unwatched():
            if name in WITHOUT_VALUES and not (name == "__get__" and func.__self__.__name__ in VIEWS):
                return func(*args, **kwargs)
        if name in ("data_ptr", "untyped_storage", "storage", "register_post_accumulate_grad_hook"):
            raise RuntimeError(f"{name} needs a whole tensor, and this one is sharded. Leave shard out.")
        return _call(func, name, args, kwargs)


class ShardedParameter(ShardedTensor, nn.Parameter):
    """Its gradient is sharded alike."""

    number: int  # among the exchange's parameters

    @property
    def grad(self) -> ShardedTensor | None:
        with unwatched():
            return Tensor.grad.__get__(self)  # type: ignore[union-attr]

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            rows = gradient.local if isinstance(gradient, Sharded) else self.exchange.own_rows(gradient).clone()
            gradient = self._as_gradient(rows)
        self._set_gradient(gradient)

    def add_gradient(self, rows: Tensor) -> None:
        """Add to this rank's rows of the gradient."""
        if (gradient := self.grad) is None:
            self._set_gradient(self._as_gradient(rows))
        else:
            gradient.local.add_(rows.view_as(self.local))

    def hooked(self, gradient: Tensor) -> Tensor:
        """This rank's whole gradient, after the user's hooks."""
        with unwatched():
            hooks = gradient_hooks(self)
        for _, hook in hooks:
            if (changed := hook(gradient)) is not None:
                gradient = changed
        return gradient

    def _as_gradient(self, rows: Tensor) -> ShardedTensor:
        request = Request("gradients", 1 << self.number)
        return sharded(rows.view_as(self.local), self.whole_shape, self.exchange, request)

    def _set_gradient(self, gradient: Tensor | None) -> None:
        with unwatched():
            Tensor.grad.__set__(self, gradient)  # type: ignore[union-attr]


def sharded(local: Tensor, shape: torch.Size, exchange: Exchange, request: Request | None = None) -> ShardedTensor:
    """A new sharded tensor on the memory of `local`."""
    return shard_in_place(local.detach(), shape, exchange, request)


def shard_in_place(local: Any, shape: torch.Size, exchange: Exchange, request: Request | None = None) -> Any:
    """Make the object that holds this rank's rows stand for the whole."""
    vars(local).update(local=local.detach(), whole_shape=shape, exchange=exchange, request=request)
    local.__class__ = ShardedParameter if isinstance(local, nn.Parameter) else ShardedTensor
    return local


def unshard_in_place(tensor: Any, whole: Tensor) -> None:
    """Make the object a plain tensor again."""
    tensor.__class__ = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor
    for name in "local", "whole_shape", "exchange", "request", "number":
        vars(tensor).pop(name, None)
    tensor.grad, tensor.data = None, whole


@contextmanager
def as_local(tensors: Sequence[Any]) -> Iterator[None]:
    """For a block, these are plain tensors of this rank's rows, on which torch runs at its full speed."""
    kinds = [(each, type(each)) for each in tensors if isinstance(each, ShardedTensor)]
    try:
        for each, kind in kinds:
            each.__class__ = nn.Parameter if kind is ShardedParameter else Tensor  # type: ignore[assignment]
        yield
    finally:
        for each, kind in kinds:
            each.__class__ = kind


def _call(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    parts = [each for each in leaves([*args, *kwargs.values()]) if isinstance(each, ShardedTensor)]
    if not parts:
        return func(*args, **kwargs)
    exchange = parts[0].exchange
    for each in parts:
        each.exchange.require_open()
    if name.startswith("_amp_foreach_non_finite"):  # of fp16's loss scaling, which all ranks must skip together
        func([each.local for each in args[0]], *args[1:])
        return exchange.world.add(args[1].view(-1))
    if name.startswith("_fused_") and name.endswith("_"):  # an optimizer's kernel, which writes to several lists
        own = map_leaves(lambda x: x.local if isinstance(x, ShardedTensor) else x, args)
        return _write(parts[0], lambda: func(*own, **kwargs))
    if name.startswith("_foreach_"):  # one at a time, so that few are whole at once
        in_place = name.endswith("_")
        writes_sharded = in_place and args[0][0] in set(parts)
        on_all_ranks = exchange.together(CHANGE) if writes_sharded else nullcontext()
        with on_all_ranks:
            results = [_call_once(func, name, _column(args, i), kwargs) for i in range(len(args[0]))]
        return args[0] if in_place else [result[0] for result in results]
    return _call_once(func, name, args, kwargs)


def _column(args: Sequence[Any], index: int) -> list[Any]:
    return [[arg[index]] if isinstance(arg, list | tuple) else arg for arg in args]


def _call_once(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = [each for each in leaves([*args, *kwargs.values()]) if isinstance(each, Tensor)]
    parts = [each for each in tensors if isinstance(each, ShardedTensor)]
    if not parts:
        return func(*args, **kwargs)
    written = kwargs.get("out", tensors[0] if name.endswith("_") and not name.endswith("__") else None)
    if not _stays_sharded(name, tensors, parts, written):
        return _on_whole(func, args, kwargs, parts)
    shape, exchange = parts[0].whole_shape, parts[0].exchange

    def own(value: Any) -> Any:
        if isinstance(value, ShardedTensor):
            return value.local
        spans_rows = isinstance(value, Tensor) and value.ndim == len(shape) > 0 and len(value) == shape[0]
        return exchange.own_rows(value) if spans_rows else value

    if written is None:
        result = func(*map_leaves(own, args), **map_leaves(own, kwargs))
        return map_leaves(lambda rows: sharded(rows, shape, exchange), result)
    _write(written, lambda: func(*map_leaves(own, args), **map_leaves(own, kwargs)))
    return written


def _stays_sharded(name: str, tensors: list[Tensor], parts: list[ShardedTensor], written: Tensor | None) -> bool:
    """Whether each rank can do this on its own rows."""
    shape, exchange = parts[0].whole_shape, parts[0].exchange
    if not _is_elementwise(name) or any(each.whole_shape != shape for each in parts):
        return False
    if written is not None:
        return isinstance(written, ShardedTensor)
    # What the model makes of its weights meets this rank's batch, and one rank alone may read a parameter.
    if exchange.in_model or exchange.world.alone or not isinstance(tensors[0], ShardedTensor):
        return False
    if name in MAKING:
        return True
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return False
    only_weights = all(each.request and each.request.kind == "weights" for each in parts)
    return name in COPYING or (not only_weights and all(each in set(parts) or not each.ndim for each in tensors))


@cache
def _is_elementwise(name: str) -> bool:
    name = name.removeprefix("_foreach_").strip("_")
    op = getattr(torch.ops.aten, name, None)
    tags = [tag for form in ("default", "Tensor", "Tensor_Tensor") for tag in getattr(getattr(op, form, 0), "tags", ())]
    return torch.Tag.pointwise in tags or name in {"copy", "zero", "fill", *COPYING, *MAKING}


def _write(tensor: Any, change: Callable[[], object]) -> None:
    if not tensor.exchange.world.alone:  # a rehearsal leaves no trace
        on_all_ranks = tensor.exchange.together(CHANGE) if tensor.request else nullcontext()
        with on_all_ranks, torch.no_grad():
            change()


def _on_whole(func: Any, args: Sequence[Any], kwargs: dict[str, Any], parts: list[ShardedTensor]) -> Any:
    copies = {id(each): _Copy(each) for each in dict.fromkeys(parts)}

    def whole(value: Any) -> Any:
        return copies[id(value)].values if isinstance(value, ShardedTensor) else value

    result = func(*map_leaves(whole, args), **map_leaves(whole, kwargs))
    for copy in copies.values():
        result = copy.follow(result)
    return result


class _Copy:
    """A gathered tensor. Gradients flow back from it, and so does a write to it or to a view of it."""

    def __init__(self, source: ShardedTensor) -> None:
        self.source, self.exchange, self.values = source, source.exchange, source.whole()
        if source.requires_grad and torch.is_grad_enabled():
            anchor = torch.empty(0, device=self.values.device, requires_grad=True)
            self.values = _Gathered.apply(anchor, [source, self.values])
        self.base, self.version = self.values, version_of(self.values)
        if not self.base.requires_grad:  # so that a call which returns its argument returns a view too
            self.values = self.base.view_as(self.base)

    def follow(self, result: Any) -> Any:
        """Call this after each use, with what that has returned."""
        source, base, exchange = self.source, self.base, self.exchange
        if version_of(base) != self.version and not exchange.closed:
            self.version = version_of(base)
            _write(source, lambda: source.local.copy_(exchange.own_rows(base)))
        if base.requires_grad or exchange.in_model or exchange.world.alone or exchange.closed:
            return result
        returned = result if isinstance(result, tuple) else (result,)
        for each in returned:
            if type(each) is Tensor and viewed_by(each) is base:
                each.__class__, vars(each)["copy"] = _View, self
        return result


class _View(Tensor):
    """Of a `_Copy`, as in `weight.data[0].zero_()`."""

    copy: _Copy

    def detach(self) -> Tensor:
        return self.view_as(self)

    data = property(detach)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, ShardedTensor) for kind in types) and not isinstance(args[0], _View):
            return NotImplemented
        views = [each for each in leaves([*args, *(kwargs or {}).values()]) if isinstance(each, _View)]
        try:
            for view in views:
                view.__class__ = Tensor  # type: ignore[assignment]
            result = func(*args, **(kwargs or {}))
        finally:
            for view in views:
                view.__class__ = _View
        for view in views:
            result = view.copy.follow(result)
        return result


class _Gathered(torch.autograd.Function):
    """The parameter itself stays out of the graph, which would remember the shape of its rows."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, held: list[Any]) -> Tensor:
        ctx.parameter, values = held
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        p = ctx.parameter
        if not p.exchange.world.alone:
            p.exchange.average(p.number, p.hooked(gradient))
        return None, None

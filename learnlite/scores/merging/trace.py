"""The numbers behind one result of a loss, as a graph whose nodes have the same keys on every rank."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...base.world import Number
from .tracer import Call, Site, tensors_in

Key = int
"""Names a number by the place in the user's code that made it."""
Form = int
"""Names the way in which a result was computed: it changes when the code takes another branch."""

RESULT: Key = 0
COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")


class Place(NamedTuple):
    """Where in the user's code a number was made."""

    code: int = 0  # the same for every turn of a loop
    loop_length: int = 0  # of a loop that makes a test at each turn
    is_last: bool = True  # this code made no number after it


NOWHERE = Place()


@dataclass(eq=False, slots=True)
class Node:
    """One number: `func(*args, **kwargs)` of other nodes, or a leaf that comes from a reduction or from outside."""

    key: Key
    value: Any
    name: str = ""  # of the call that made it, or that takes it as an operand
    place: Place = NOWHERE
    line: str = ""
    reduction: str | None = None
    count: Number = 1.0
    scale: float = 0.0
    dtype: torch.dtype | None = None  # None for a Python number
    shape: tuple[int, ...] = ()
    requires_grad: bool = False
    func: Callable[..., Any] | None = None
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    operands: list["Node"] = field(default_factory=list)


class Trace:
    """`root` is the result, `guards` are comparisons that the code branched on, and `escapes` numbers that it read."""

    def __init__(
        self,
        calls: Sequence[Call],
        result: Any,
        items: int,
        with_sites: bool = True,
        entries: Mapping[str, Any] | None = None,
    ) -> None:
        self.items = items
        self.nodes: dict[Key, Node] = {}  # operands first, so that a long chain is pickled without recursion
        self.guards: list[Node] = []
        self.escapes: list[Node] = []
        self.loop_lengths: set[int] = set()
        self._made: dict[int, Node] = {}  # by the id of the value; the calls keep the values alive
        for call, (key, place) in zip(calls, _locate(calls, with_sites)):
            self.loop_lengths.add(place.loop_length)
            if isinstance(call.result, Tensor):
                self._add_tensor(call, key, place)
            elif with_sites:  # a compiled graph does not report these
                self._add_escape(call, key, place)
        # The root has one key whatever made it, so that a result can merge as a whole.
        self.root = self._add(RESULT, result, "result")
        if last := self._made.get(id(result)):
            self.root.func, self.root.args, self.root.operands = _same, [last], [last]
        for node in self.nodes.values():
            if node.operands and getattr(node.value, "requires_grad", False) and not node.requires_grad:
                # It was computed inside an autograd function, whose own backward must not be lost.
                node.func, node.operands, node.requires_grad = None, [], True
        self._made[id(result)] = self.root
        self._entries = {name: self._made.get(id(value)) for name, value in (entries or {}).items()}
        self._made = {}

    def terms(self, known: Collection[Key]) -> dict[str, list[Node]]:
        """Those entries of a dict loss that follow from `known` nodes alone, each with the steps that lead to it."""
        steps = {name: in_order([node], known) for name, node in self._entries.items() if node}
        return {name: nodes for name, nodes in steps.items() if all(x.operands or x.key in known for x in nodes)}

    @cached_property
    def places(self) -> dict[int, list[Place]]:
        """The places of the nodes that each piece of code has made."""
        places = defaultdict(list)
        for node in self.nodes.values():
            places[node.place.code].append(node.place)
        return places

    def form(self, cuts: Collection[Key]) -> Form:
        """What lies below `cuts` makes no difference to it."""
        return hash(frozenset(node.key for node in in_order([self.root], cuts)))

    def on_host(self) -> "Trace":
        """A copy of plain floats, which can go to other ranks. This reads the device."""
        copy = Trace([], 0.0, self.items)
        copy.nodes, copy.loop_lengths = {}, self.loop_lengths
        for key, node in self.nodes.items():
            own = replace(node, value=_plain(node.value), count=_plain(node.count) or 0.0)
            if hasattr(node.func, "overloadpacket"):  # TorchScript calls kernels, which cannot be pickled
                own.func = partial(_call_kernel, str(node.func))
            own.args = map_nodes(lambda operand: copy.nodes[operand.key], node.args)
            own.kwargs = map_nodes(lambda operand: copy.nodes[operand.key], node.kwargs)
            own.operands = [copy.nodes[operand.key] for operand in node.operands]
            copy.nodes[key] = own
        copy.root = copy.nodes[self.root.key]
        copy.guards = [copy.nodes[node.key] for node in self.guards]
        copy.escapes = [copy.nodes[node.key] for node in self.escapes]
        return copy

    def _add(self, key: Key, value: Any, name: str, place: Place = NOWHERE) -> Node:
        return self._keep(Node(key, value, name, place))

    def _keep(self, node: Node) -> Node:
        self.nodes[node.key] = node
        if isinstance(value := node.value, Tensor):
            node.dtype, node.shape, node.requires_grad = value.dtype, tuple(value.shape), value.requires_grad
        return node

    def _add_tensor(self, call: Call, key: Key, place: Place) -> None:
        result, name = call.result, plain_name(call.name)
        tensors = tensors_in([*call.args, *call.kwargs.values()] if call.kwargs else call.args)
        if tensors and all(map(self._is_number, tensors)):
            node = Node(key, result, name, place, func=call.func or _function_named(call))
            node.args = self._with_nodes(list(call.args), node, call)
            node.kwargs = {option: self._with_nodes(value, node, call) for option, value in (call.kwargs or {}).items()}
            self._keep(node)
        elif result.ndim == 0 or (call.is_small and not tensors and result.numel() == 1):
            node = self._add(key, result, name, place)
            node.reduction, node.count, node.scale = call.reduction, call.count, call.scale
        else:
            self._made.pop(id(result), None)
            return
        node.requires_grad, node.line = call.tracked, call.line
        self._made[id(result)] = node

    def _with_nodes(self, argument: Any, user: Node, call: Call) -> Any:
        """An argument of `call`, with nodes in place of its numbers. They become operands of `user`."""
        if type(argument) in (list, tuple):
            return type(argument)([self._with_nodes(each, user, call) for each in argument])
        if not isinstance(argument, Tensor | int | float) or isinstance(argument, bool):
            return argument
        node = self._made.get(id(argument))
        if node is None:  # it comes from Python or from outside, and is named after its use
            is_tensor = isinstance(argument, Tensor)
            index = sum((each.dtype is not None) == is_tensor for each in user.operands)
            place = Place(hash((user.place.code, is_tensor, index)), *user.place[1:])
            node = self._add(hash((user.key, is_tensor, index)), argument, user.name, place)
            node.line = call.line
        if call.before is not None and argument is call.result:
            node.value = call.before
        user.operands.append(node)
        return node

    def _is_number(self, tensor: Tensor) -> bool:
        """A batch of one item has tensors of one value too, but not without an axis."""
        return (
            tensor.ndim == 0 or id(tensor) in self._made or (isinstance(tensor, nn.Parameter) and tensor.numel() == 1)
        )

    def _add_escape(self, call: Call, key: Key, place: Place) -> None:
        source = self._made.get(id(call.args[0])) if call.args else None
        if isinstance(call.result, bool):
            if source is not None and source.operands and source.name in COMPARISONS:
                self.guards.append(source)
                self.escapes += [each for each in source.operands if each.reduction == "sum" and not each.requires_grad]
            return
        node = self._add(key, call.result, call.name, place)
        self.escapes.append(node)
        if source is not None and isinstance(call.result, float):  # unlike a small int, each float is a new object
            node.func, node.args, node.operands = torch.Tensor.double, [source], [source]
            self._made[id(call.result)] = node


def in_order(roots: Iterable[Node], cuts: Collection[Key] = ()) -> list[Node]:
    """`roots` and all that they were computed from, operands first, going no further than `cuts`."""
    ordered: dict[Key, Node] = {}
    waiting = [(root, False) for root in roots]
    while waiting:
        node, expanded = waiting.pop()
        if expanded or not node.operands or node.key in cuts:
            ordered.setdefault(node.key, node)
        elif node.key not in ordered:
            waiting += [(node, True), *((operand, False) for operand in reversed(node.operands))]
    return list(ordered.values())


def map_nodes(fn: Callable[[Node], Any], arguments: Any) -> Any:
    """A call's arguments, with `fn` applied to the nodes among them."""
    if isinstance(arguments, Node):
        return fn(arguments)
    if type(arguments) in (list, tuple):
        return type(arguments)(map_nodes(fn, each) for each in arguments)
    if isinstance(arguments, dict):
        return {name: map_nodes(fn, each) for name, each in arguments.items()}
    return arguments


@cache
def plain_name(name: str) -> str:
    """One name for `a / b`, `a /= b`, `torch.div(a, b)` and the like, which `torch.compile` turns into each other."""
    if name in ("__radd__", "__rsub__", "__rmul__", "__rdiv__", "__rtruediv__", "__rpow__") or name.startswith("__i"):
        name = name[3:]
    return name.partition(".")[0].strip("_").replace("true", "").replace("_divide", "div")


@cache
def _code_of(name: str, reduction: str | None) -> int:
    """Python's own hash of a string differs from process to process."""
    return zlib.crc32(f"{plain_name(name)} {reduction}".encode())


def _locate(calls: Sequence[Call], with_sites: bool) -> list[tuple[Key, Place]]:
    """Each call's key and place. Repeats count from the end, so that a loop's last sum has one key at any length.

    In `for head in heads: if mask[head].any(): loss += f(head)`, ranks skip different turns. So the calls of `f` also
    go by how many of that `if`'s tests are still to come.
    """
    tests = Counter(call.site for call in calls if with_sites and not isinstance(call.result, Tensor))
    left: dict[Site, int] = {}
    turns = []
    for call in calls:
        if tests[call.site] > 1 and not isinstance(call.result, Tensor):
            left[call.site] = left.get(call.site, tests[call.site]) - 1
        around = [(n, tests[site]) for site, n in left.items() if call.site[: len(site) - 1] == site[:-1]]
        turns.append(max(around, default=(0, 0)))
    later: dict[tuple[int, int], int] = {}
    located = []
    for call, (turn, length) in zip(reversed(calls), reversed(turns)):
        code = hash((call.site if with_sites else (), _code_of(call.name, call.reduction)))
        repeat = later[code, turn] = later.get((code, turn), -1) + 1
        located.append((hash((code, turn, repeat)), Place(code, length if turn else 0, not (turn or repeat))))
    return located[::-1]


def _same(value: Any) -> Any:
    return value


def _function_named(call: Call) -> Callable[..., Any] | None:
    owners = (Tensor, torch, nn.functional) if isinstance(call.args[0], Tensor) else (torch,)
    return next((getattr(owner, call.name) for owner in owners if hasattr(owner, call.name)), None)


def _call_kernel(name: str, *args: Any, **kwargs: Any) -> Any:
    return attrgetter(name)(torch.ops)(*args, **kwargs)


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        with suppress(RuntimeError):  # it holds several values, or was made inside `vmap`
            return float(value.detach().item().real)
        return None
    return value if isinstance(value, int) else float(value)

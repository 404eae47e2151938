"""Have FSDP gather each unit's weights while it runs, and average their gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from ...base import torch_private as private
from ...base.swapping import swapped
from ...data.batches import leaves
from ..comm.messages import as_bytes
from .exchange import Exchange, Request
from .host import Buffers
from .tensors import ShardedParameter

_outputs: list[list[Any]] = []
"""For each running unit, those of its layers. A loss may use any of them, through a hook for example."""


class Unit(nn.Module):
    """What `fully_shard` is applied to, in place of the user's module, which so keeps its class and its parameters.

    It lends the module whole weights for the length of a call.
    """

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # `fully_shard` adds methods

    def __init__(self, module: nn.Module, parameters: list[Any], units: "Units", inner: Sequence["Unit"]) -> None:
        super().__init__()
        self.units, self.exchange, self.owned = units, units.exchange, parameters
        self.name, self.inner = type(module).__name__, nn.ModuleList(inner)
        self.weights = nn.ParameterList(nn.Parameter(p.detach().contiguous(), p.requires_grad) for p in parameters)
        index_of = {p: i for i, p in enumerate(parameters)}
        self.places = [
            (private.parameter_table(m), name, index_of[p])
            for m in module.modules()
            for name, p in m.named_parameters(recurse=False, remove_duplicate=False)
            if p in index_of
        ]
        self.lent: list[nn.Parameter] = []  # FSDP keeps these objects, and frees and refills their memory
        self.compared = False
        fully_shard(self, mesh=units.mesh, reshard_after_forward=True)
        self.shards: list[Any] = list(self.weights)
        self.set_custom_all_gather(_Collective(self._all_gather, units.buffers))
        self.set_custom_reduce_scatter(_Collective(self._reduce_scatter, units.buffers))
        self.set_reduce_scatter_unused_params(True)
        self.set_force_sum_reduction_for_comms(True)
        self.set_gradient_divide_factor(1.0)  # the exchange averages

    def forward(self, call: Callable[[Sequence[Tensor]], Any], *inputs: Tensor) -> list[Tensor]:
        """Returns the tensors whose gradients tell FSDP that backward has come to this unit."""
        if not self.lent:
            self._watch_gradients()
        before = [table[name] for table, name, _ in self.places]
        versions = list(map(private.version_of, self.lent))
        _outputs.append(outputs := list[Any]())
        try:
            for table, name, index in self.places:
                table[name] = self.lent[index]
            outputs += leaves(call(inputs))
        finally:
            _outputs.pop()
            for (table, name, _), p in zip(self.places, before):
                table[name] = p
        if versions != list(map(private.version_of, self.lent)) or self._differs():
            raise RuntimeError(
                f"{self.name} changes its weights while it runs, which would be lost, as it runs on a copy of the "
                "sharded ones. Make the change in a callback's on_step_end, or leave shard out."
            )
        # A view loses its hooks when it is changed in place, and no weights lie between an input and its views.
        given = set(map(private.viewed_by, inputs))
        bases = dict.fromkeys(map(private.viewed_by, _in_graph(outputs)))
        return _in_graph([base for base in bases if base not in given])

    def lend_gradients(self) -> None:
        """Before backward: FSDP adds to what earlier batches have left."""
        for p, shard in zip(self.owned, self.shards):
            if (gradient := p.grad) is not None:
                layout = {"shape": shard.shape, "stride": shard.stride()}
                shard.grad = DTensor.from_local(gradient.local, shard.device_mesh, shard.placements, **layout)
                p.grad = None

    def return_gradients(self) -> None:
        """After backward."""
        for p, shard in zip(self.owned, self.shards):
            if shard.grad is not None:
                p.add_gradient(private.local_part(shard.grad))
                shard.grad = None

    def _watch_gradients(self) -> None:
        def arrived(p: ShardedParameter, gradient: Tensor | None) -> Tensor | None:
            if gradient is not None and self.exchange.role != "absent":
                self.exchange.used.add(p.number)
                return p.hooked(gradient)
            return None

        self.lent = list(self.weights)
        for p, whole in zip(self.owned, self.lent):
            trainable = whole.requires_grad
            self.units.hooks.enter_context(whole.requires_grad_().register_hook(partial(arrived, p)))
            whole.requires_grad = trainable

    def _differs(self) -> bool:
        """A write through `.data` shows in the values only. Reading them waits for the device, so it is done once."""
        if self.compared or not torch.is_grad_enabled():
            return False
        self.compared = True
        with private.outside_modes():
            pairs = zip(self.owned, map(self.exchange.own_rows, self.lent))
            return not all(torch.equal(as_bytes(p.local), as_bytes(rows)) for p, rows in pairs)

    def _all_gather(self, parts: Tensor, own: Tensor) -> None:
        request = Request("weights", sum(1 << p.number for p in self.owned))
        self.exchange.ask(request, lambda: self.exchange.all_gather(parts, own))

    def _reduce_scatter(self, own: Tensor, parts: Tensor) -> None:
        if self.exchange.role != "full":
            parts.zero_()  # a stand-in batch may give NaN
        if own.is_cpu:  # it becomes the gradient, and must not keep a buffer
            own.data = torch.empty_like(own)
        trained = sum(1 << p.number for p, whole in zip(self.owned, self.lent) if whole.requires_grad)
        self.exchange.ask(Request("average", trained), lambda: self.exchange.reduce_scatter(own, parts))


def _in_graph(values: Sequence[Any]) -> list[Tensor]:
    return [each for each in values if type(each) is Tensor and each.grad_fn is not None]


class _Collective:
    """What FSDP takes in place of one of the process group's own."""

    def __init__(self, run: Callable[[Tensor, Tensor], None], buffers: Buffers) -> None:
        self.run, self.allocate = run, buffers.take

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: object) -> None:
        self.run(output_tensor, input_tensor)


class Units:
    """All units of a model. Where FSDP cannot serve a call, each parameter gathers itself when it is used."""

    def __init__(self, exchange: Exchange, model: nn.Module) -> None:
        self.buffers = Buffers(sum(p.nbytes for p in model.parameters()))
        self.exchange, self.all = exchange, list[Unit]()
        self.mesh = DeviceMesh.from_group(exchange.world.host_group, exchange.world.device.type)
        self.phase: str | None = None  # "forward" or "backward", while the loop is in its own
        self.hooks = ExitStack()
        self.differentiated = False  # the loss differentiates the model, so its graph needs weights that FSDP frees

    def add(self, module: nn.Module, parameters: list[nn.Parameter], root: bool) -> list[Tensor]:
        """Make a unit, and return this rank's rows of its parameters."""
        self.all.append(Unit(module, parameters, self, self.all if root else []))
        return [private.local_part(shard).detach() for shard in self.all[-1].shards]

    @contextmanager
    def attached(self, modules: Sequence[nn.Module], compile_options: dict[str, Any] | None) -> Iterator[None]:
        """Route the modules' calls through their units. The last module is the model."""
        with ExitStack() as stack:
            for module, unit in zip(modules, self.all):
                forward = module.forward
                if compile_options is not None and not set(modules) & (set(module.modules()) - {module}):
                    forward = torch.compile(forward, **compile_options)
                if "forward" in vars(module):
                    stack.callback(setattr, module, "forward", module.forward)
                else:
                    stack.callback(delattr, module, "forward")
                module.forward = _Forward(module, partial(self._call, unit, forward))
            for layer in modules[-1].modules():
                if any(True for _ in layer.parameters(recurse=False)):
                    stack.enter_context(layer.register_forward_hook(_note_output))
            # FSDP takes the first unit that runs for the root, and makes its tensors in the mode of each first call.
            with torch.no_grad():
                for unit in reversed(self.all):
                    self._call(unit, lambda: None)
            self.exchange.drop_copies = self.all[-1].reshard
            yield

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Leave the gradients on the user's parameters, and no unit whole."""
        for unit in self.all:
            unit.lend_gradients()
        with swapped(self, "phase", "backward"):
            yield
        for unit in self.all:
            unit.reshard()
            unit.return_gradients()

    def release(self) -> None:
        """Free the weights now. FSDP's objects refer to each other, and would wait for the garbage collector."""
        self.hooks.close()
        self.buffers.kept.clear()
        for unit in self.all:
            for tensor in *map(private.local_part, unit.shards), *unit.lent:
                tensor.untyped_storage().resize_(0)
                tensor.grad = None

    @private.never_compiled
    def _call(self, unit: Unit, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        exchange, tracked = self.exchange, torch.is_grad_enabled()
        with swapped(exchange, "in_model", True):
            if not (exchange.world.alone or (tracked and (self.differentiated or not self.phase))):
                return self._call_through_fsdp(unit, forward, args, kwargs)
            result = forward(*args, **kwargs)
        if exchange.world.alone:
            for output in _in_graph(leaves(result)):
                output.register_hook(lambda _: setattr(self, "differentiated", True))
        return result

    def _call_through_fsdp(self, unit: Unit, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """FSDP sees only the tensors that need gradients, so it rebuilds and moves none of the user's containers."""
        root, results = self.all[-1], []
        inputs = list(dict.fromkeys(_in_graph([*args, *kwargs.values()])))

        def call(watched: Sequence[Tensor]) -> Any:
            new = dict(zip(map(id, inputs), watched))
            options = {name: new.get(id(value), value) for name, value in kwargs.items()}
            results.append(forward(*(new.get(id(value), value) for value in args), **options))
            return results[0]

        for p, shard in zip(unit.owned, unit.shards):
            shard.requires_grad = p.requires_grad
        if unit is root:  # backward would gather it again at once
            root.set_reshard_after_forward(not torch.is_grad_enabled(), recurse=False)
        try:
            outputs = unit(call, *inputs)
        except Exception as error:  # which the caller may catch. Checkpointing ends a recomputation this way.
            if "RegisterPostBackward" in str(error) and not hasattr(error, "__notes__"):
                error.add_note(f"A sharded {unit.name} cannot change its input in place: write x = x + y for x += y.")
            if self.phase != "backward" and not _outputs:
                root.reset_iter_state()
            raise
        if outputs:
            outputs[-1].register_hook(self._require_own_backward)
        torch.clear_autocast_cache()  # which would keep a copy of every weight
        return results.pop()

    def _require_own_backward(self, _: Tensor) -> None:
        if self.phase != "backward":
            raise RuntimeError(
                "The model is differentiated inside the forward pass, which sharded weights must be ready for. "
                "Do that in a compute_loss, from its first call on, or leave shard out."
            )


def _note_output(_: nn.Module, __: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and _outputs and torch.is_grad_enabled():
        _outputs[-1] += output if isinstance(output, tuple) else [output]


class _Forward:
    """A module's `forward` during the fit. A copy of the module gets its own plain one."""

    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        update_wrapper(self, module.forward)
        self.module, self.call = module, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self.module).forward, self.module)

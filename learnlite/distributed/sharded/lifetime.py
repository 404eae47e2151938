"""Shard the user's parameters and optimizer state for one run, and give them back whole however it ends."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ...base.device import CPU
from ...base.memory import release_freed_memory
from ...base.sharded import placed_like
from ...base.signals import Interrupt, handling
from ...base.snapshot import Snapshot
from ...loop.groups import parameters_of
from ..comm.world import GroupWorld
from ..sameness import named_weights
from .choice import owned_parameters
from .exchange import Request
from .host import gathered, layout_of, move_to_host
from .tensors import ShardedTensor, shard_in_place, unshard_in_place
from .units import Units

if TYPE_CHECKING:
    from ...learner import Learner

PATIENCE = 60.0
"""Seconds that ranks wait for each other after an error, to put the weights together."""
LOST = (
    "A rank's part of the sharded weights is lost, so the model and the optimizer are as they were before this call. "
    "A Checkpoint keeps the progress, for fit(..., resume=True)."
)


class Lifetime:
    """Keeps what the run began with on the host, in case a rank dies with its rows."""

    def __init__(self, learn: "Learner", units: Units) -> None:
        self.learn, self.units, self.exchange, self.world = learn, units, units.exchange, units.exchange.world
        self.parameters: list[Any] = list(named_weights(learn).values())
        self.homes = {p: p.device for p in self.parameters}
        self.initial: dict[Tensor, Tensor] = {}
        self.opts = [opt for each in learn.optimizers.made for opt in (each.opt, *each.wrapped())]
        # Besides the optimizers, a callback may hold sharded tensors, such as a moving average of the weights.
        self.holders: dict[str, list[object]] = {"the optimizers": [vars(opt) for opt in self.opts]}
        for callback in learn.current_run.events.callbacks:
            self.holders.setdefault(type(callback).__name__, []).extend([callback, vars(callback)])
        self.snapshots = {name: Snapshot(roots) for name, roots in self.holders.items()}

    @contextmanager
    def sharded(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """`modules` are the units. All ranks enter and leave this together."""
        world, interrupt = self.world, Interrupt(held=True)
        with ExitStack() as stack:
            # An error breaks the world's connections, so the way back needs others.
            spare = GroupWorld(CPU, min(world.timeout, PATIENCE))
            stack.callback(dist.destroy_process_group, spare.host_group)
            spare.neighbours, spare.local_rank = world.neighbours, world.local_rank
            stack.callback(self._put_back_what_is_left)
            states = [value for opt in self.opts for state in opt.state.values() for value in state.values()]
            move_to_host(world, [*self.parameters, *(x for x in states if isinstance(x, Tensor) and x.ndim)])
            self.initial = {p: p.detach() for p in self.parameters}
            self._shard(modules)
            for opt in self.opts:
                with suppress(AttributeError):  # a wrapper that never ran Optimizer.__init__ leaves that to its own
                    stack.enter_context(opt.register_load_state_dict_pre_hook(_shard_loaded_state))
            world.before_exchange = self.exchange.serve_others
            try:
                yield
                with handling(signal.SIGINT, interrupt):
                    self._give_back(world)
            except BaseException as error:
                cause = world.fail(error)
                try:
                    self._give_back(spare)
                except Exception:
                    spare.transport.abort()
                    cause.add_note(LOST)
                if cause is error:
                    raise
                raise cause from None
        interrupt.release()

    def _shard(self, modules: Sequence[nn.Module]) -> None:
        """One unit at a time, so that no more than one is whole on the device."""
        exchange, rows = self.exchange, dict[Tensor, Tensor]()
        for module, owned in zip(modules, owned_parameters(modules[-1], modules)):
            rows.update(zip(owned, self.units.add(module, owned, root=module is modules[-1])))
        for index, p in enumerate(self.parameters):
            shape, own = p.shape, exchange.own_rows(p.detach())
            p.grad = None
            if p in rows:
                p.data = rows[p].view(own.shape)
            else:
                p.data = own.to(self.world.device, memory_format=torch.contiguous_format, copy=True)
            shard_in_place(p, shape, exchange, Request("weights", 1 << index)).number = index
        exchange.parameters = self.parameters
        for opt in self.opts:
            opt.state.update({p: _sharded_state(p, state) for p, state in opt.state.items()})

    def _give_back(self, world: GroupWorld) -> None:
        """Nothing changes until all tensors have arrived."""
        held = {name: _sharded_in(roots) for name, roots in self.holders.items()}
        shapes = {name: [(each.shape, each.dtype) for each in tensors] for name, tensors in held.items()}
        ranks = world.gather(shapes, "the end of work")
        alike = [name for name in sorted(shapes) if all(rank.get(name) == shapes[name] for rank in ranks)]
        tensors = list(dict.fromkeys([*self.parameters, *(each for name in alike for each in held[name])]))
        layouts = [layout_of(self.initial.get(each, each)) for each in tensors]
        for tensor, whole in zip(tensors, gathered(world, tensors, layouts)):
            unshard_in_place(tensor, whole)

    def _put_back_what_is_left(self) -> None:
        self.exchange.closed, self.world.before_exchange = True, None
        if lost := [p for p in self.parameters if isinstance(p, ShardedTensor)]:
            for p in lost:
                unshard_in_place(p, self.initial[p])
            for name, roots in self.holders.items():
                if _sharded_in(roots):
                    self.snapshots[name].restore()
        for p, home in self.homes.items():
            p.data = p.data.to(home)
        self.initial, self.snapshots = {}, {}
        self.units.release()
        release_freed_memory()


def _sharded_in(roots: list[object]) -> list[ShardedTensor]:
    return [each for each in Snapshot(roots).objects if type(each) is ShardedTensor]


def _sharded_state(p: Any, state: Any) -> Any:
    """A copy of an optimizer's state for `p`, with all that has the shape of `p` sharded as that is."""

    def placed(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return placed_like(value, p) if value.shape == p.shape and name != "step" else value.clone()

    return {name: placed(name, value) for name, value in state.items()} if isinstance(p, ShardedTensor) else state


def _shard_loaded_state(opt: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """torch would put all of it on the device."""
    by_key = dict(zip((key for group in saved["param_groups"] for key in group["params"]), parameters_of(opt)))
    return {**saved, "state": {key: _sharded_state(by_key.get(key), state) for key, state in saved["state"].items()}}

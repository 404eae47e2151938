"""The strategy that gives each rank a part of the weights, the gradients and the optimizer's state.

`lifetime.py` cuts them up, and puts them together again in the memory of `host.py`. `choice.py` finds the model's
blocks, and `units.py` has FSDP gather each while it runs. `tensors.py` lets all other code treat the parts as whole
tensors, and `exchange.py` carries them between ranks.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn, optim
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from ...base import torch_private as private
from ...base.swapping import swapped
from ...data.batches import leaves, map_leaves
from ...loop.groups import parameters_of
from ...loop.managed import ManagedOptimizer
from ...loop.strategy import Role
from ..comm.world import GroupWorld
from ..ddp import DistributedStrategy, describe_step, sparse_weights
from ..sameness import named_weights
from .choice import choose_units
from .exchange import Exchange
from .host import gathered, layout_of, move_to_host
from .lifetime import Lifetime
from .tensors import CHANGE, ShardedTensor, as_local, shard_in_place, sharded
from .units import Units

if TYPE_CHECKING:
    from ...learner import Learner

ELEMENTWISE = (optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad, optim.RMSprop, optim.Adamax, optim.Adadelta)
"""These never look past one element, so they can take a rank's rows for whole tensors."""
_leaving_sharded = ContextVar("leaving_sharded", default=False)


class ShardedStrategy(DistributedStrategy):
    """Buffers and idle ranks are treated as under DDP. `learn.model` stays the user's own model."""

    is_sharded = True

    def __init__(
        self, learn: "Learner", world: GroupWorld, options: dict[str, Any], sync_bn: bool, kinds: Sequence[type]
    ) -> None:
        super().__init__(learn, world, options, sync_bn)
        self._require_shardable()
        self.blocks = choose_units(self.model, kinds)
        self.exchange = Exchange(world)
        self.units = Units(self.exchange, self.model)
        self.home = next((p.device for p in self.model.parameters()), world.device)

    def place(self) -> None:
        """The model's weights and the optimizers' state stay where they are, until `working` shards them."""
        inside = set(self.model.modules())
        for module in self.modules_to_place():
            for layer in set(module.modules()) - inside:
                private.move_own_tensors(layer, self.world.device)

    def bind_optimizers(self) -> None:
        super().bind_optimizers()
        if self.world.device.type == "cpu":  # to make room before a checkpoint is read
            move_to_host(self.world, list(self.model.parameters()))

    @contextmanager
    def working(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._move_buffers, self.home)
            stack.enter_context(Lifetime(self.learn, self.units).sharded(self.blocks))
            self._move_buffers(self.world.device)
            stack.enter_context(self.units.attached(self.blocks, self.learn.compile_options))
            stack.enter_context(private.state_dict_hook(self.model, _gather_state_dict))
            for each in self.learn.optimizers.made:
                with self._on_own_rows(each):
                    each.place()
            yield

    def forward_pass(self) -> AbstractContextManager[None]:
        return swapped(self.units, "phase", "forward" if self.learn.state.train else None)

    def prepare_step(self) -> str:
        return describe_step([p.requires_grad for p in self.weights])

    def backward(self, loss: Tensor, role: Role, exchange: bool, anyone_idle: bool) -> None:
        """Every batch's gradients are averaged at once: to keep them for later, a rank would need them whole."""
        self.note_source(role, anyone_idle)
        parameters, shared = self.exchange.parameters, self.exchange
        shared.used = {p.number for p in parameters if p.grad is not None}
        shared.role = "full" if role == "weightless" and self.norms else role  # shared statistics reach other losses
        with self.units.backward_pass(), swapped(self.world, "standing_in", self.learn.state.stand_in):
            if loss.requires_grad:  # this rank's batch may reach only frozen layers
                loss.backward()
            used = self.world.any_of([p.number in shared.used for p in parameters], "the gradients")
        shared.role = "full"
        self.keep_used_gradients(parameters, used, role)

    def clip_gradients(self, parameters: Sequence[Tensor], max_norm: float, norm_type: float) -> Tensor:
        gradients: list[Any] = [p.grad for p in parameters if p.grad is not None]
        own = get_total_norm([each.local for each in gradients if each.local.numel()], norm_type)
        norms = torch.zeros(self.world.size, dtype=torch.float64, device=self.world.device)
        norms[self.world.rank] = own
        total = torch.linalg.vector_norm(self.world.add(norms), norm_type)
        with as_local([*parameters, *gradients]):
            clip_grads_with_norm_(parameters, max_norm, total)
        return total

    def update(self, optimizer: ManagedOptimizer, closure: Callable[[], object] | None) -> None:
        if closure is not None:  # it runs the model, so the ranks must go on serving each other
            optimizer.step(closure)
            return
        with self.exchange.together(CHANGE), self._on_own_rows(optimizer):
            if optimizer.may_fuse and not optimizer.opt.defaults["fused"]:  # as after state was loaded
                optimizer.place()
            optimizer.step(None)

    def check_replicas(self) -> None:
        """There are none. But a rank with another rate would train its rows otherwise."""
        rates = [float(group.get("lr") or 0) for opt in self.learn.opts for group in opt.param_groups]
        self.world.require_same({"the learning rates": rates}, "Whatever changes them must do so on every rank.")

    def for_one_rank(self) -> NoReturn:
        raise RuntimeError(
            "local=True cannot work during a fit with shard=True, as no rank has the whole model. "
            "Make the call on every rank, without local."
        )

    def state_dict(self) -> dict[str, Any]:
        with _left_sharded():
            return super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with _left_sharded(), self.exchange.together(CHANGE):
            super().load_state_dict(state)

    def made_whole(self, content: dict[str, Any]) -> dict[str, Any]:
        self.world.barrier("save, which needs every rank while the weights are sharded")
        parts = {each.request or each: each for each in leaves(content) if isinstance(each, ShardedTensor)}
        tensors = list(parts.values())
        whole = dict(zip(parts, gathered(self.world, tensors, list(map(layout_of, tensors)))))
        return map_leaves(lambda x: whole[x.request or x] if isinstance(x, ShardedTensor) else x, content)

    def joined(self, pieces: Sequence[Tensor], shape: torch.Size) -> Tensor:  # type: ignore[override]
        rows, own, start = self.exchange.rows(shape), [], 0
        for piece in pieces:
            own.append(piece[max(0, rows.start - start) : max(0, rows.stop - start)])
            start += len(piece)
        return sharded(torch.cat(own), shape, self.exchange)

    @contextmanager
    def _on_own_rows(self, optimizer: ManagedOptimizer) -> Iterator[None]:
        """Any other optimizer computes on the sharded tensors, which is slower, and right whatever it does."""
        opt = optimizer.opt
        if type(opt) not in ELEMENTWISE or private.has_step_hooks(opt):
            yield
            return
        parameters: list[Any] = parameters_of(opt)
        if not all(isinstance(p, ShardedTensor) for p in parameters):
            raise RuntimeError("Parameters cannot be added while the weights are sharded. Add them between two fits.")
        states = [value for state in opt.state.values() for value in state.values()]
        try:
            with as_local([*parameters, *(p.grad for p in parameters), *states]):
                yield
        finally:
            for p, state in opt.state.items():
                for value in state.values():
                    if type(value) is Tensor and value.ndim:
                        shard_in_place(value, p.shape, self.exchange)

    def _move_buffers(self, device: torch.device) -> None:
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(device)

    def _require_shardable(self) -> None:
        sparse = sparse_weights(self.model)
        for name, p in named_weights(self.learn).items():
            problems = {
                f"is a {type(p).__name__}, and no plain Parameter": type(p) is not nn.Parameter,
                "has no values; load them on the CPU first": p.is_meta,
                "has sparse gradients; pass sparse=False to its layer": p in sparse,
                "has a post-accumulate hook": any("post" in method for method, _ in private.gradient_hooks(p)),
            }
            for problem in filter(problems.get, problems):
                raise ValueError(f"shard=True cannot shard {name}, which {problem}.")


@contextmanager
def _left_sharded() -> Iterator[None]:
    token = _leaving_sharded.set(True)
    try:
        yield
    finally:
        _leaving_sharded.reset(token)


def _gather_state_dict(_: nn.Module, state: dict[str, Any], *__: object) -> None:
    """A callback's `model.state_dict()` is whole and on the CPU, for libraries that write a tensor's memory out."""
    whole: dict[object, Tensor] = {}
    for key, value in state.items():
        if isinstance(value, ShardedTensor) and not _leaving_sharded.get():
            if value.request not in whole:  # tied weights stay tied
                whole[value.request] = value.whole().cpu()
            state[key] = whole[value.request]

"""Every use of a private torch interface, so that a new torch release has one file to break."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import wraps
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.data import DataLoader

from .swapping import swapped

DispatchMode = TorchDispatchMode
"""Sees every kernel that runs, also those inside torch's own functions."""

BatchNorm = nn.modules.batchnorm._BatchNorm
RunningNorm = nn.modules.batchnorm._NormBase
"""BatchNorm and InstanceNorm: training updates their statistics, but does not read them."""

never_compiled = torch._disable_dynamo
"""As `torch.compiler.disable`, which imports the compiler when it decorates; this does so at the first call."""

PRELOADED = "torch._dynamo"
"""What the first optimizer or DDP wrapper imports, which takes as long as torch itself."""

_ONE = torch.ones((), dtype=torch.float32, device="cpu")
DDP_OPTIONS = inspect.signature(DistributedDataParallel).parameters
Wrapper = TypeVar("Wrapper", bound=DistributedDataParallel)


def wrap_alone(kind: type[Wrapper], model: nn.Module, **options: Any) -> Wrapper:
    """A DDP wrapper, built with no word to the other ranks and no write to the weights, so also in mid-step."""
    # This check would refuse a SyncBatchNorm on the CPU, where learnlite does that layer's exchange.
    with mock.patch.object(kind, "_passing_sync_batchnorm_handle", lambda *_: None):
        return _wrap_unchecked(kind, model, options)


def _wrap_unchecked(kind: type[Wrapper], model: nn.Module, options: dict[str, Any]) -> Wrapper:
    if "init_sync" in DDP_OPTIONS:
        return kind(model, init_sync=False, **options)
    skipped: dict[str, Any] = dict.fromkeys(
        ["_verify_param_shape_across_processes", "_sync_module_states"], mock.DEFAULT
    )
    with mock.patch.multiple("torch.nn.parallel.distributed", **skipped):  # torch 2.6 has no such option
        return kind(model, **options)


def arm_reducer(wrapper: DistributedDataParallel) -> None:
    """Make the next backward pass exchange gradients, as the wrapper's own forward would."""
    wrapper.reducer.prepare_for_forward()
    wrapper.reducer._rebuild_buckets()
    wrapper.reducer.prepare_for_backward([])


def release_reducer(wrapper: DistributedDataParallel) -> None:
    """Take the wrapper's hooks off the parameters."""
    wrapper._remove_autograd_hooks()


def comm_hooks(wrapper: DistributedDataParallel) -> list[tuple[Callable[..., Any], object]]:
    """The communication hooks registered on the wrapper, each with its state."""
    return wrapper._comm_hooks


def inside_ddp_forward(wrapper: DistributedDataParallel) -> AbstractContextManager[None]:
    """Lets `torch.compile` split its graph at bucket borders, so that exchange overlaps backward."""
    return wrapper._inside_ddp_forward()


def default_store() -> torch.distributed.Store:
    """The key-value store behind the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def abort_backend(group: Any, device: torch.device) -> None:
    """End the group's queued collectives on `device`, and refuse new ones. Any thread may call this."""
    with suppress(RuntimeError, AttributeError):  # the group may have no backend there, or one that cannot abort
        group._get_backend(device).abort()


def persistent_buffers(module: nn.Module) -> list[Tensor]:
    """The module's own buffers that belong to its state dict."""
    return [
        b for name, b in module._buffers.items() if b is not None and name not in module._non_persistent_buffers_set
    ]


def stop_loader_workers(iterator: object) -> None:
    """End a loader's workers now. A traceback can keep the iterator, and with it the workers, alive."""
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


@contextmanager
def compiled(model: nn.Module, options: dict[str, Any]) -> Iterator[None]:
    """Like `model.compile(**options)`, which cannot be undone, and passes over torch's own classes (`Sequential`)."""
    before = model._compiled_call_impl

    def call(*inputs: Any, **kwargs: Any) -> Any:
        return model._call_impl(*inputs, **kwargs)

    model._compiled_call_impl = torch.compile(call, **options)
    try:
        yield
    finally:
        model._compiled_call_impl = before


def is_compiled(model: nn.Module) -> bool:
    """Whether `model.compile()` is in force."""
    return model._compiled_call_impl is not None


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[nn.Module]:
    """The model without what `torch.compile` has added to it or to its layers, for the length of a block."""
    if "_orig_mod" in model._modules:
        model = model.get_submodule("_orig_mod")
    with ExitStack() as stack:
        for module in model.modules():
            if module._compiled_call_impl is not None:
                stack.enter_context(swapped(module, "_compiled_call_impl", None))
            for name, child in list(module._modules.items()):
                if child is not None and "_orig_mod" in child._modules:
                    stack.callback(module._modules.__setitem__, name, child)
                    module._modules[name] = child._modules["_orig_mod"]
        yield model


def has_step_hooks(opt: torch.optim.Optimizer) -> bool:
    """Whether anything is registered to run before or after `opt.step`."""
    own = opt._optimizer_step_pre_hooks or opt._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def is_plain_fused_adam(opt: Optimizer) -> bool:
    """Whether `opt.step()` would do no more than `fused_adam`: only a torch scheduler may have patched it."""
    if type(opt) not in (Adam, AdamW) or has_step_hooks(opt):
        return False
    if (patch := vars(opt).get("step")) and not (
        hasattr(patch, "_wrapped_by_lr_sched") and patch.__wrapped__ is type(opt).step
    ):
        return False
    return all(
        group["fused"] and not group["amsgrad"] and isinstance(group["lr"], float) and type(group["betas"][0]) is float
        for group in opt.param_groups
    )


def fused_adam_step(opt: Optimizer) -> bool:
    """Run the kernel of a fused `opt.step()` without the Python around it, a tenth of a small model's step.

    False, with nothing done, unless this is a plain Adam or AdamW whose parameters have their state.
    """
    if not is_plain_fused_adam(opt):
        return False
    work = []
    for group in opt.param_groups:
        params = [p for p in group["params"] if p.grad is not None]
        states = [opt.state.get(p) for p in params]
        if not (all(states) and len({(p.dtype, p.device) for p in params}) <= 1):
            return False
        work += [(group, params, states)] if params else []
    with torch.no_grad():
        for group, params, states in work:
            means, squares, steps = (
                [state[key] for state in states if state] for key in ("exp_avg", "exp_avg_sq", "step")
            )
            count_steps(opt, steps)
            fused_adam(opt, group, params, [p.grad for p in params], means, squares, steps)
    return True


def count_steps(opt: Optimizer, steps: list[Tensor]) -> None:
    """Add one to each count, and let a scheduler know that the optimizer has stepped."""
    if steps[0].is_cpu:  # a plain number would be made a tensor for each count
        torch._foreach_add_(steps, _ONE, alpha=1.0)
    else:
        torch._foreach_add_(steps, 1)
    if "step" in vars(opt):
        opt._opt_called = True  # type: ignore[attr-defined]


def fused_adam(opt: Optimizer, group: dict[str, Any], *columns: list[Tensor]) -> None:
    """Adam's or AdamW's kernel with a group's settings, on lists of weights, gradients, the two moments and steps."""
    weights, gradients, means, squares, steps = columns
    decoupled = group.get("decoupled_weight_decay", type(opt) is AdamW)
    (torch._fused_adamw_ if decoupled else torch._fused_adam_)(
        weights, gradients, means, squares, [], steps,
        lr=group["lr"], beta1=group["betas"][0], beta2=group["betas"][1], eps=group["eps"],
        weight_decay=group["weight_decay"], amsgrad=False, maximize=group["maximize"],
    )  # fmt: skip


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """`copy_` for each pair, in one call."""
    if targets:
        torch._foreach_copy_(targets, sources)


def gradient_hooks(tensor: Tensor) -> list[tuple[str, Callable[..., Any]]]:
    """The hooks on a leaf tensor, which no pickle keeps, each with the name of the method that registers it."""
    kinds = {
        "register_hook": tensor._backward_hooks,
        "register_post_accumulate_grad_hook": tensor._post_accumulate_grad_hooks,
    }
    return [(method, hook) for method, hooks in kinds.items() if tensor.is_leaf for hook in (hooks or {}).values()]


class ConvertsWrapped(nn.Module):
    """A wrapper whose `to`, `float` and the like reach its `module`, though it lists other children."""

    def _apply(self, *args: Any, **kwargs: Any) -> "ConvertsWrapped":
        self.get_submodule("module")._apply(*args, **kwargs)
        return self


@contextmanager
def watching_reentrant_functions(note: Callable[[], None]) -> Iterator[None]:
    """Call `note` whenever a function runs whose backward starts another, as reentrant checkpointing does."""

    def noting(forward: Callable[..., Any]) -> Any:
        @wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            note()
            return forward(*args, **kwargs)

        return staticmethod(call)

    # Nothing else is touched, so other models pay nothing, as they would for a search of each step's graph.
    kinds: list[Any] = torch.autograd.Function.__subclasses__()
    with ExitStack() as stack:
        for kind in kinds:
            kinds += kind.__subclasses__()
            code = getattr(inspect.unwrap(kind.backward), "__code__", None)
            if code and "backward" in code.co_names:
                stack.enter_context(mock.patch.object(kind, "forward", noting(kind.forward)))
        yield


def reads_as_torch_does(loader: object) -> bool:
    """Whether this is a `DataLoader` that has replaced no part of how it iterates."""
    parts = "__iter__", "_get_iterator", "_index_sampler"
    return all(inspect.getattr_static(loader, name, None) is getattr(DataLoader, name) for name in parts)


class Kernel:
    """What is known of a kernel that a `DispatchMode` sees."""

    def __init__(self, func: Any) -> None:
        schema = func._schema
        namespace, _, self.name = schema.name.partition("::")
        self.parameters = [each.name for each in schema.arguments]
        self.written = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        self.is_collective = "c10d" in namespace
        self.is_random = torch.Tag.nondeterministic_seeded in func.tags
        self.makes_a_new_tensor = not any(each.alias_info for each in schema.returns)


def restorer(tensor: Tensor) -> Callable[[], None]:
    """A function that puts back the tensor's present values, such that autograd never learns that they changed."""
    version = None if tensor.is_inference() else torch.autograd._unsafe_preserve_version_counter(tensor)
    values = tensor.detach().clone()

    def restore() -> None:
        tensor.data.resize_as_(values).copy_(values)
        if version is not None:
            version.__exit__(None, None, None)

    return restore


def running_eagerly() -> AbstractContextManager[object]:
    """Compiled code runs as plain Python for the length of a block. Nothing is imported for it."""
    return torch.compiler.set_stance("force_eager") if PRELOADED in sys.modules else nullcontext()


def load_weights(model: nn.Module, weights: dict[str, Any]) -> None:
    """`model.load_state_dict(weights)` in linear time: torch's own looks through all keys for each child."""
    customised = getattr(model.load_state_dict, "__func__", None) is not nn.Module.load_state_dict
    if customised or any(module._load_state_dict_post_hooks for module in model.modules()):
        model.load_state_dict(weights)
        return
    versions = getattr(weights, "_metadata", {})
    problems: list[str] = []  # the keys that are missing or unexpected, and other errors

    def load(module: nn.Module, prefix: str, own: dict[str, Any]) -> None:
        module._load_from_state_dict(own, prefix, versions.get(prefix[:-1], {}), True, problems, problems, problems)
        by_child: dict[str, dict[str, Any]] = {}
        for key, value in own.items():
            by_child.setdefault(key.removeprefix(prefix).partition(".")[0], {})[key] = value
        for name, child in module._modules.items():
            if child is not None:
                load(child, f"{prefix}{name}.", by_child.get(name, {}))

    load(model, "", dict(weights))
    if problems:
        raise RuntimeError(f"These weights cannot be loaded into the {type(model).__name__}: {'; '.join(problems)}")


def forked_after_gpu_start() -> bool:
    """Whether this process can use no GPU, because the driver was started before it was forked."""
    return bool(torch.cuda._is_in_bad_fork() or torch.xpu._is_in_bad_fork())


def unwatched() -> AbstractContextManager[object]:
    """No `TorchFunctionMode` sees the calls of a block."""
    return torch._C.DisableTorchFunction()


def hooks_on(layer: nn.Module) -> list[object]:
    """The forward and backward hooks on a layer and on its own parameters."""
    tables = [layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks]
    tables += [p._backward_hooks or {} for p in layer.parameters(recurse=False) if not nn.parameter.is_lazy(p)]
    return [hook for table in tables for hook in table.values()]


def outside_modes() -> AbstractContextManager[object]:
    """No `DispatchMode` sees the kernels of a block."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def version_of(tensor: Tensor) -> int:
    """A number that grows with each write to the tensor or to a view of it."""
    return 0 if tensor.is_inference() else tensor._version


def viewed_by(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_shared(tensor: Tensor) -> bool:
    """Whether another tensor is on the same memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2  # the tensor, and the storage object


def local_part(distributed: Any) -> Tensor:
    """This rank's part of a `DTensor`, with none of the cost of `to_local`."""
    return distributed._local_tensor


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Where the module looks its own parameters up."""
    return module._parameters


def move_own_tensors(module: nn.Module, device: torch.device) -> None:
    """As `module.to(device)`, but not for its children."""
    module._apply(lambda tensor: tensor.to(device), recurse=False)


def state_dict_hook(module: nn.Module, hook: Callable[..., None]) -> AbstractContextManager[object]:
    """Call `hook` on the module's state dicts for the length of a block."""
    return module._register_state_dict_hook(hook)

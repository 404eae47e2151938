"""Run an operator on GPU tensors by running its CPU kernel on the same memory, under CUDA's rules."""

from functools import cache, partial

import torch
from torch import Tensor

from . import runtime
from .stream import raise_fault, set_fault, sim, streams

CPU = torch.device("cpu")
TAKE_HOST_INDICES = ("aten::index", "aten::_index_put_impl_")
_libraries = []  # a registration lasts as long as its library


def host(tensor):
    """A CPU tensor on the memory of a GPU tensor."""
    return sim.on_host.default(tensor) if tensor.is_cuda else tensor


def register(namespace, name, kernel, key="CUDA"):
    _libraries.append(library := torch.library.Library(namespace, "IMPL"))
    library.impl(name, torch._disable_dynamo(kernel), key)


def launch(op, *args, **kwargs):
    """The kernel of every operator that has no other."""
    with torch._C.DisableTorchFunction():
        tensors = _tensors_in([*args, *kwargs.values()])
        stream = streams[_device_of(op, tensors, args, kwargs).index]
        if _reads_back(op, args):
            stream.synchronize()
        if _takes_generator(op) and kwargs.get("generator") is None:
            kwargs["generator"] = torch.cuda.default_generators[stream.gpu]
        if not stream.keeps_up():
            try:
                return _run_ahead(op, args, kwargs, tensors, stream)
            except (IndexError, RuntimeError):  # the values so far are stale, so the error may be no true one
                stream.drain()
        stand_ins = {id(tensor): host(tensor) for tensor in tensors}
        try:
            result = _call(op, args, kwargs, stand_ins)
        except (IndexError, RuntimeError) as error:
            if any(words in str(error) for words in ("out of bounds", "index out of range", "Assertion is failed")):
                set_fault(error)
                raise_fault()
            raise
        for tensor in _resize_outputs(tensors, stand_ins):
            host(tensor).copy_(stand_ins[id(tensor)])
        return _to_gpu(result, tensors, stand_ins, stream.gpu)


def _run_ahead(op, args, kwargs, tensors, stream):
    """Learn the shapes of the results from a trial on copies, and queue the real thing."""
    generator = kwargs.get("generator")
    later = {**kwargs, "generator": generator.clone_state()} if generator else kwargs
    copies = {id(tensor): host(tensor).clone() for tensor in tensors}
    trial = _call(op, args, kwargs, copies)
    _resize_outputs(tensors, copies)
    stand_ins = {id(tensor): host(tensor) if tensor.is_cuda else copies[id(tensor)] for tensor in tensors}
    call = partial(op, *_replace(args, stand_ins), **_replace(later, stand_ins))

    def work():
        for output, value in zip(_tensors_in([trial]), _tensors_in([call()])):
            output.copy_(value)

    result = _to_gpu(trial, tensors, copies, stream.gpu)
    stream.enqueue(work)
    return result


def copy(to, source, non_blocking=False):
    """`Tensor.copy_` where either side is on a GPU."""
    with torch._C.DisableTorchFunction():
        if not isinstance(source, Tensor):
            return to.fill_(source)
        runtime.check_dtype(to)
        if not to.numel():
            return to
        stream = streams[(to if to.is_cuda else source).device.index]
        write = partial(host(to).copy_, host(source))
        if to.is_cuda and source.is_cuda:
            if source.device != to.device:
                streams[source.device.index].drain()
            stream.submit(write)
        elif non_blocking and to.is_cuda and source.is_pinned():
            stream.uploads.append(write)
        elif non_blocking and to.is_cuda:  # the driver takes a copy of pageable memory before it returns
            stream.submit(partial(host(to).copy_, source.clone()))
        elif non_blocking and to.is_pinned():
            in_flight = torch.empty_like(to)
            stream.submit(partial(in_flight.copy_, host(source)))
            stream.downloads.append(partial(to.detach().copy_, in_flight))
        else:
            stream.synchronize()
            write()
        return to


def _device_of(op, tensors, args, kwargs):
    """The one GPU of an operator's tensors. A CPU scalar may join them, unless it is in a list."""
    name = op._schema.name
    if name in TAKE_HOST_INDICES and tensors[0].is_cuda:
        tensors = [tensors[0], *(each for each in tensors if each.is_cuda)]
    scalars = {id(each) for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and not each.ndim}
    devices = {each.device for each in tensors if each.is_cuda or id(each) not in scalars}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {found}")
    for tensor in tensors:
        runtime.check_dtype(tensor)
    if not devices:
        return torch.device("cuda", torch.cuda._utils._get_device_index(kwargs["device"], optional=True))
    return devices.pop()


def _reads_back(op, args):
    """Whether the host must see values before the operator can return: a number, or the size of a result."""
    if op._schema.name in TAKE_HOST_INDICES:  # a mask is turned into positions, and CPU indices are copied over
        return any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1])
    return _depends_on_values(op)


@cache
def _depends_on_values(op):
    tags = {tag for name in op.overloadpacket.overloads() for tag in getattr(op.overloadpacket, name).tags}
    return bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})


@cache
def _takes_generator(op):
    return any(each.name == "generator" and each.kwarg_only for each in op._schema.arguments)


def _tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


def _replace(value, stand_ins):
    if isinstance(value, Tensor):
        return stand_ins[id(value)]
    if isinstance(value, list | tuple):
        return [_replace(part, stand_ins) for part in value]
    if isinstance(value, dict):
        return {name: _replace(part, stand_ins) for name, part in value.items()}
    return CPU if isinstance(value, torch.device) else value


def _call(op, args, kwargs, stand_ins):
    return op(*_replace(args, stand_ins), **_replace(kwargs, stand_ins))


def _resize_outputs(tensors, stand_ins):
    """Give `out=` arguments the shapes that the CPU kernel gave their stand-ins, and return those that changed."""
    changed = [tensor for tensor in tensors if tensor.shape != stand_ins[id(tensor)].shape]
    return [tensor.resize_(stand_ins[id(tensor)].shape) for tensor in changed]


def _to_gpu(result, tensors, stand_ins, gpu):
    if isinstance(result, list | tuple):
        return type(result)(_to_gpu(part, tensors, stand_ins, gpu) for part in result)
    if not isinstance(result, Tensor):
        return result
    for tensor in tensors:
        if stand_ins[id(tensor)] is result:
            return tensor
    return sim.on_gpu.default(result, gpu)


def install():
    _libraries.append(everything := torch.library.Library("_", "IMPL"))
    everything.fallback(torch._disable_dynamo(launch), "CUDA")
    register("aten", "copy_", copy)
    register("aten", "record_stream", lambda tensor, stream: None)
    # Left to themselves, these would pick a kernel by the device.
    for op in torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default:
        register("aten", op, partial(launch, op))

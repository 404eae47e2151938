"""A stand-in for `ProcessGroupNCCL`, and gloo's support for GPU tensors.

As with NCCL, a collective is queued on the GPU's stream and the call returns. A rank that never joins it, dead or
alive, goes unnoticed until the group is aborted or times out. Calls that do not match, which would hang NCCL or
corrupt its result, are an error here.
"""

import os
import pickle
import sys
import tempfile
import time
import warnings
from datetime import timedelta
from functools import partial, reduce
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp, distributed_c10d

from .kernels import host, register
from .runtime import LIKE_MPS, visible_gpus
from .stream import sim, streams

COMBINE = {
    ReduceOp.SUM: torch.add,
    ReduceOp.AVG: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}


class Work(dist.Work):
    """The result reaches `outputs` only once the stream has been told to wait for it."""

    def __init__(self, stream, outputs, deliver):
        super().__init__()
        self.stream, self.outputs, self.deliver = stream, outputs, deliver

    def wait(self, timeout=None):
        deliver, self.deliver = self.deliver, None
        if deliver:
            self.stream.submit(deliver)
        return True

    def get_future(self):
        self.wait()
        return _finished(self.outputs)


class Nccl(dist.ProcessGroup):
    """Ranks swap their tensors through files, and each works out the result for itself."""

    __slots__ = ("store", "options", "folder", "stream", "calls", "aborted", "given_name")  # opaque, as `Stream` is
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self.store, self.options = store, options
        self.folder = self.stream = None
        self.calls, self.aborted = 0, False

    def allreduce(self, tensors, opts=None):
        op = opts.reduceOp.op if opts else ReduceOp.SUM
        return self._collective(f"all-reduce {op.name}", tensors[0], tensors, lambda parts: [_reduce(parts, op)])

    def broadcast(self, tensors, opts):
        root = opts.rootRank
        return self._collective(f"broadcast from {root}", tensors[0], tensors, lambda parts: [parts[root]])

    def allgather(self, outputs, tensors, opts=None):
        return self._collective("all-gather", tensors[0], outputs[0], lambda parts: parts)

    def all_gather_single(self, output, tensor, opts=None):
        return self._collective("all-gather", tensor, [output], lambda parts: [torch.cat(parts)])

    def reduce_scatter(self, outputs, tensors, opts):
        return self.reduce_scatter_single(outputs[0], torch.stack(tensors[0]), opts)

    def reduce_scatter_single(self, output, tensor, opts):
        op = opts.reduceOp.op
        own_part = lambda parts: [_reduce(parts, op).chunk(self.size())[self.rank()]]
        return self._collective(f"reduce-scatter {op.name}", tensor, [output], own_part)

    def barrier(self, opts=None):
        """An all-reduce that the host waits for."""
        gpu = self.stream.gpu if self.stream else torch.cuda.current_device()
        work = self.allreduce([torch.zeros(1, device=gpu)])
        self.stream.synchronize()
        return work

    def abort(self):
        """Queued collectives end at once, with no result. Any thread may call this."""
        self.aborted = True

    def shutdown(self):
        """What `destroy_process_group` calls: it waits for the queued collectives."""
        if self.stream and not self.aborted:
            self.stream.drain()

    def getBackendName(self):
        return "nccl"

    def getGroupName(self):
        return self.given_name

    def setGroupName(self, name):
        self.given_name = name

    @property
    def _device_types(self):
        return [torch.device("cuda")]

    def _get_backend(self, device):
        if device.type != "cuda":
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        return self

    def _set_default_timeout(self, timeout):
        self.options._timeout = timeout

    def _set_sequence_number_for_group(self):
        pass

    def _collective(self, kind, tensor, outputs, compute):
        """`compute` turns all ranks' flat tensors into the values of `outputs`."""
        self._get_backend(tensor.device)
        if not torch.ops.aten.is_non_overlapping_and_dense(tensor):
            raise ValueError("Tensors must be contiguous")
        if self.aborted:
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self.rank()}.")
        if self.stream is None:
            self._connect(tensor.device.index)
        if tensor.device.index != self.stream.gpu:
            raise dist.DistBackendError(f"This communicator is on GPU {self.stream.gpu}, not on {tensor.device}.")
        description = f"{kind} of {tensor.numel()} x {tensor.dtype}"
        source, targets, results = host(tensor), [host(output) for output in outputs], []

        def exchange():
            parts = self._swap(description, source.flatten().clone())
            results.extend(compute(parts) if parts else [])

        def deliver():
            for target, result in zip(targets, results):
                target.copy_(result.view(target.shape))

        self.stream.keeps_up()
        self.stream.enqueue(exchange)
        return Work(self.stream, outputs, deliver)

    def _connect(self, gpu):
        """The first collective makes the communicator, and blocks the host until all ranks have."""
        if self.rank() == 0:
            self.store.set("folder", tempfile.mkdtemp(dir=os.environ["SIMCUDA_SCRATCH"]))
        self.folder = Path(self.store.get("folder").decode())
        sim.open(gpu)
        node = os.stat("/proc/self/ns/net").st_ino
        places = self._swap("the first call", (node, visible_gpus()[gpu]))
        if places is None:
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self.rank()}.")
        if len(set(places)) < len(places):
            raise dist.DistBackendError(f"NCCL error: Duplicate GPU detected: {[gpu for _, gpu in places]}")
        self.stream = streams[gpu]

    def _swap(self, description, value):
        """Every rank's value, or None after an abort."""
        if self.aborted:
            return None
        self.calls += 1
        files = [self.folder / f"{self.calls}-{rank}" for rank in range(self.size())]
        unfinished = self.folder / f"unfinished-{self.rank()}"
        unfinished.write_bytes(pickle.dumps((description, value)))
        unfinished.replace(files[self.rank()])
        began = time.monotonic()
        while not all(file.exists() for file in files):
            waited = time.monotonic() - began
            if self.aborted:
                return None
            if waited > self.options._timeout.total_seconds():
                print(f"Watchdog caught collective operation timeout: {description}", file=sys.__stderr__, flush=True)
                os.abort()
            time.sleep(min(0.02, 0.0002 + waited / 10))
        descriptions, values = zip(*(pickle.loads(file.read_bytes()) for file in files))
        (self.folder / f"{self.calls - 1}-{self.rank()}").unlink(missing_ok=True)  # all ranks are past that call
        if len(set(descriptions)) > 1:
            raise dist.DistBackendError(f"NCCL would hang or corrupt data; the ranks called {descriptions}")
        return values


def _reduce(parts, op):
    total = reduce(COMBINE[op], parts)
    return total / len(parts) if op == ReduceOp.AVG else total


def _finished(value):
    future = torch.futures.Future()
    future.set_result(value)
    return future


def _through_the_host(op, *args):
    """gloo waits for the GPU, and exchanges copies of its tensors."""
    if LIKE_MPS:
        raise NotImplementedError(f"The operator {op} is not implemented for this device.")

    def to_host(value):
        if isinstance(value, torch.Tensor):
            streams[value.device.index].synchronize()
            return host(value)
        return [to_host(part) for part in value] if isinstance(value, list) else value

    dist.Work.unbox(op(*map(to_host, args))[1]).wait()
    return args[0], torch._C._distributed_c10d._create_work_from_future(_finished(args[0])).boxed()


def install():
    if not LIKE_MPS:
        distributed_c10d._NCCL_AVAILABLE = True
        distributed_c10d.default_pg_nccl_timeout = timedelta(minutes=10)
        torch.cuda.nccl.version = lambda: (0, 0, 0)
        distributed_c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = Nccl
    c10d = torch.ops.c10d
    with warnings.catch_warnings(action="ignore"):  # that kernels are replaced
        for op in c10d.allreduce_, c10d.broadcast_, c10d.allgather_, c10d._allgather_base_:
            register("c10d", op.default, partial(_through_the_host, op.default))

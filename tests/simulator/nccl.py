"""NCCL's rules, over gloo.

A group runs its collectives in the order of their launch, and pairs them across ranks by that order alone. Where the
real one would then hang or mix up data, this one raises. It never notices a dead peer. Outputs hold garbage until
`wait`, which blocks the host, as any later allocation or launch may on a GPU.
"""

import atexit
import pickle
import queue
import threading
import warnings
from datetime import timedelta
from functools import partial, reduce

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from tests.simulator.cuda import unseen

launches = []  # the name of each collective that this process has launched
_BACKENDS = []  # a group holds only the C++ part of its backend
_OPERATORS = torch.library.Library("c10d", "IMPL")
_COMBINE = {"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}


class Work(dist.Work):
    """`compute` is given every rank's inputs, and returns the values of this rank's outputs."""

    def __init__(self, description, inputs, outputs, compute):
        super().__init__()
        self.description, self.outputs, self.compute = description, outputs, compute
        self.ended, self.values, self.error = threading.Event(), [], None
        with unseen(), torch.inference_mode():
            self.inputs = [tensor.cpu() for tensor in inputs]
            for tensor in outputs:
                tensor.data.fill_(torch.nan if tensor.is_floating_point() else 113)

    def wait(self, timeout=None):
        self.ended.wait()
        if self.error:
            raise RuntimeError(self.error)
        with unseen(), torch.inference_mode():
            for tensor, values in zip(self.outputs, self.values, strict=False):
                tensor.data.copy_(values.view(tensor.shape))
        self.outputs = self.values = self.inputs = []
        return True

    def get_future(self):
        future, outputs = torch.futures.Future(), self.outputs
        self.wait()
        future.set_result(outputs)
        return future


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    class Options:
        pass

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)
        self.works, self.is_aborted = [], False
        self._queue = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run_kernels, daemon=True)
        self._thread.start()
        _BACKENDS.append(self)

    def allreduce(self, tensors, options):
        op = options.reduceOp.op.name
        return self._launch(f"all-reduce {op}", tensors, tensors, lambda ranks: [_combined(ranks, 0, op)])

    def broadcast(self, tensors, options):
        root = options.rootRank
        return self._launch(f"broadcast from {root}", tensors, tensors, lambda ranks: ranks[root])

    def allgather(self, outputs, inputs, options=None):
        return self._launch("all-gather to a list", inputs, outputs[0], lambda ranks: [one for (one,) in ranks])

    def _allgather_base(self, output, mine, options=None):
        return self._launch("all-gather", [mine], [output], lambda ranks: [torch.stack([one for (one,) in ranks])])

    def reduce_scatter(self, outputs, inputs, options):
        op, rank = options.reduceOp.op.name, self.rank()
        return self._launch("reduce-scatter of a list", inputs[0], outputs, lambda ranks: [_combined(ranks, rank, op)])

    def _reduce_scatter_base(self, output, whole, options):
        op = options.reduceOp.op.name

        def compute(ranks):
            return [_combined(ranks, 0, op).view(self.size(), -1)[self.rank()]]

        return self._launch("reduce-scatter", [whole], [output], compute)

    def alltoall_base(self, output, mine, output_sizes, input_sizes, options=None):
        def compute(ranks):
            return [torch.cat([parts[self.rank()] for parts in ranks])]

        parts = mine.split(input_sizes) if input_sizes else mine.chunk(self.size())
        return self._launch("all-to-all", parts, [output], compute, has_equal_sizes=False)

    def barrier(self):
        work = self._launch("barrier", [], [], lambda ranks: [])
        work.wait()
        torch.cuda.current_stream().synchronize()
        return work

    def wait_for_kernels(self):
        if self.works:
            self.works[-1].ended.wait()

    def abort(self):
        """Kernels end at once, and leave garbage."""
        self.is_aborted = True
        for work in self.works:
            work.ended.set()

    def shutdown(self):
        self.wait_for_kernels()
        self.stop_thread()
        _BACKENDS.remove(self)

    def stop_thread(self):
        self._queue.put(None)
        self._thread.join(0 if self.is_aborted else 1)

    def _group_start(self):
        pass

    _group_end = _group_start

    def _launch(self, name, inputs, outputs, compute, has_equal_sizes=True):
        if self.is_aborted:
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self.rank()}.")
        for tensor in (*inputs, *outputs):
            if tensor.device != torch.device("cuda", torch.cuda.current_device()):
                raise RuntimeError(f"NCCL on cuda:{torch.cuda.current_device()} got a tensor on {tensor.device}.")
            if not tensor.is_contiguous():
                raise ValueError("Tensors must be contiguous")
            if tensor.dtype == torch.int16 or tensor.is_complex():
                raise TypeError(f"NCCL has no {tensor.dtype}.")
        sizes = [f"{tensor.numel()} of {tensor.dtype}" for tensor in inputs if has_equal_sizes]
        work = Work(", ".join([name, *sizes]), inputs, outputs, compute)
        launches.append(name)
        self.works.append(work)
        self._queue.put(work)
        return work

    def _run_kernels(self):
        while (work := self._queue.get()) is not None:
            try:
                descriptions, inputs = zip(*self._share((work.description, work.inputs)), strict=True)
            except RuntimeError:
                return
            if len(set(descriptions)) > 1:
                work.error = f"NCCL has paired different collectives: {descriptions}"
            elif not self.is_aborted:
                work.values = work.compute(inputs)
            work.ended.set()

    def _share(self, value):
        def gather(mine):
            everyones = [torch.empty_like(mine) for _ in range(self.size())]
            options = distributed_c10d.AllgatherOptions()
            options.timeout = timedelta(days=1)
            dist.ProcessGroupGloo.allgather(self, [everyones], [mine], options).wait()
            return everyones

        data = pickle.dumps(value)
        longest = int(max(gather(torch.tensor([len(data)]))))
        padded = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
        return [pickle.loads(one.numpy().tobytes()) for one in gather(padded)]


def wait_for_all():
    for backend in list(_BACKENDS):
        backend.wait_for_kernels()


def install():
    distributed_c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    distributed_c10d._NCCL_AVAILABLE = True
    torch.cuda.nccl.version = lambda: (2, 0, 0)
    atexit.register(lambda: [backend.stop_thread() for backend in _BACKENDS])  # Python would end one inside torch
    # A group calls its backend in C++, which would pass over the methods above.
    _redirect("abort", ProcessGroupNCCL.abort)
    _redirect("shutdown", ProcessGroupNCCL.shutdown)
    _redirect("_get_sequence_number_for_group", lambda backend: len(backend.works))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are replaced
        for name, kernel in _KERNELS.items():
            _OPERATORS.impl(name, kernel, "CUDA")
        for name in _MISSING:
            _OPERATORS.impl(name, partial(_refuse, name), "CUDA")


def _refuse(name, *_):
    raise NotImplementedError(f"The simulator has no c10d::{name}.")


def _combined(ranks, position, op):
    total = reduce(_COMBINE[op], [inputs[position] for inputs in ranks])
    return total / len(ranks) if op == "AVG" else total


def _redirect(name, method):
    original = getattr(dist.ProcessGroup, name)

    def redirected(group):
        backends = [group._get_backend(device) for device in group._device_types]
        ours = [backend for backend in backends if isinstance(backend, ProcessGroupNCCL)]
        return method(ours[0]) if ours else original(group)

    setattr(dist.ProcessGroup, name, redirected)


def _backend(group):
    backend = dist.ProcessGroup.unbox(group)._get_backend(torch.device("cuda"))
    if not isinstance(backend, ProcessGroupNCCL):
        raise RuntimeError("The simulator's gloo carries no CUDA tensors.")
    return backend


def _reducing(op):
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.RedOpType(op.op())
    return options


def _all_reduce(tensors, group, op, *_):
    return tensors, _backend(group).allreduce(tensors, _reducing(op)).boxed()


def _broadcast(tensors, group, root, *_):
    options = dist.BroadcastOptions()
    options.rootRank = root
    return tensors, _backend(group).broadcast(tensors, options).boxed()


def _all_gather(outputs, inputs, group, *_):
    return outputs, _backend(group).allgather(outputs, inputs).boxed()


def _all_gather_flat(output, mine, group, *_):
    return output, _backend(group)._allgather_base(output, mine).boxed()


def _reduce_scatter(outputs, inputs, group, op, *_):
    return outputs, _backend(group).reduce_scatter(outputs, inputs, _reducing(op)).boxed()


def _reduce_scatter_flat(output, whole, group, op, *_):
    return output, _backend(group)._reduce_scatter_base(output, whole, _reducing(op)).boxed()


def _all_gather_functional(outputs, inputs, group, *_):
    (output,), (mine,) = outputs, inputs
    return _all_gather_flat(output, mine, group)[1]


def _reduce_scatter_functional(outputs, inputs, group, op, *_):
    (output,), (whole,) = outputs, inputs
    return _reduce_scatter_flat(output, whole, group, op)[1]


def _all_to_all(output, mine, group, output_sizes, input_sizes, *_):
    return _backend(group).alltoall_base(output, mine, output_sizes, input_sizes).boxed()


def _barrier(tensor, group, *_):
    return _backend(group).barrier().boxed()


# The user's calls pass torch's dispatcher, as they do on a GPU.
_KERNELS = {
    "allreduce_": _all_reduce,
    "broadcast_": _broadcast,
    "allgather_": _all_gather,
    "_allgather_base_": _all_gather_flat,
    "reduce_scatter_": _reduce_scatter,
    "_reduce_scatter_base_": _reduce_scatter_flat,
    "allgather_into_tensor_coalesced_": _all_gather_functional,
    "reduce_scatter_tensor_coalesced_": _reduce_scatter_functional,
    "alltoall_base_": _all_to_all,
    "barrier": _barrier,
}
# gloo's kernels would crash on the simulator's tensors.
_MISSING = [
    "allgather_coalesced_",
    "allreduce_coalesced_",
    "alltoall_",
    "gather_",
    "reduce_",
    "scatter_",
    "send",
    "recv_",
]

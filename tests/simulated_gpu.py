"""Two CUDA devices on a machine that has none.

As with PyTorch's fake tensors, a tensor says that it is on `cuda:N`, and mixing devices raises. Unlike those it has
real numbers behind it, which a cache's bookkeeping needs. It also notes when the host would wait, can run out of
memory, and puts off the work of a second stream until something waits for it. Triton's kernels run in its interpreter.
"""

import contextlib
import ctypes
import functools
import gc
import threading
import time
import traceback
import types
import weakref
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.interpreter import InterpretedFunction

aten = torch.ops.aten
_FACTORIES = "arange", "arange.start", "arange.start_step", "eye", "eye.m", "triu_indices"
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2, aten.is_nonzero}
_WAITING |= {aten.bincount, aten.repeat_interleave, aten.unique_consecutive, aten.unique_dim}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_here = threading.local()


class Simulation:
    def __init__(self):
        self.waits, self.launches, self.sent_bytes, self.bytes_on_copy_stream = [], [], 0, 0
        self.used, self.limit = 0, None

    def note_wait(self, cause):
        frames = [frame for frame in traceback.extract_stack() if "/kvfold/" in frame.filename]
        self.waits += [f"{cause} in {frame.name}" for frame in frames[-1:]]

    def count(self, tensor):
        storage = tensor.untyped_storage()
        if not hasattr(storage, "is_counted"):
            if self.limit is not None and self.used + storage.nbytes() > self.limit:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            storage.is_counted, self.used = True, self.used + storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size):
        self.used -= size


state = Simulation()


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, numbers, device):
        state.count(numbers)
        with torch.inference_mode(numbers.is_inference()):
            shape = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset(), "dtype": numbers.dtype}
            tensor = torch.Tensor._make_wrapper_subclass(cls, numbers.shape, device=_indexed(device), **shape)
        tensor.numbers = numbers
        return tensor

    def __repr__(self):
        return f"{self.numbers} on {self.device}"

    def data_ptr(self):
        return self.numbers.data_ptr()

    def record_stream(self, stream):
        pass

    def new_tensor(self, data):
        return torch.tensor(data, dtype=self.dtype).to(self.device)

    def __deepcopy__(self, memo):
        return self.clone()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, **options):
        raise TypeError(f"can't convert {self.device} device type tensor to numpy")

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch(op, *args, **(kwargs or {}))


def _indexed(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    return (
        torch.device("cuda", getattr(_here, "index", 0)) if device.type == "cuda" and device.index is None else device
    )


def _plain(value):
    return value.numbers if isinstance(value, OnGpu) else value


def _dispatch(op, *args, **kwargs):
    name, tensors = op.overloadpacket, [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    if name is aten.copy_:
        return _copy(*args, **kwargs)
    if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # inference mode leaves that to us
        return result
    if name is aten._to_copy and (target := _indexed(kwargs.get("device") or args[0].device)) != args[0].device:
        result = torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device=target)
        return _copy(result, args[0], kwargs.get("non_blocking", False))
    if name in _INDEXING:
        indices = [leaf for leaf in args[1] if leaf is not None]
        # A plain number to be stored is first copied from ordinary memory, too.
        if any(leaf.is_cpu for leaf in tensors) or any(leaf.dtype == torch.bool for leaf in indices):
            state.note_wait("indexing")
        tensors = [leaf for leaf in tensors if not (leaf.is_cpu and any(leaf is index for index in indices))]
    devices = {leaf.device for leaf in tensors if leaf.ndim or not leaf.is_cpu}
    if len(devices) > 1 or (name in _INDEXING and args[0].is_cpu):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {devices}")
    if name in _WAITING:
        state.note_wait(name.__name__)
    device = _indexed(kwargs.get("device") or devices.pop())
    options = kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs
    result = op(*tree_map(_plain, args), **tree_map(_plain, options))
    if "empty" in name.__name__ and result.nbytes < 1 << 20:
        result.untyped_storage().fill_(255)
    if op._schema.is_mutable:
        return kwargs.get("out", args[0] if args else None)
    return tree_map(
        lambda leaf: OnGpu(leaf, device) if torch.is_tensor(leaf) and device.type == "cuda" else leaf, result
    )


def _copy(target, source, non_blocking=False):
    if target.is_cpu != source.is_cpu and source.numel():
        host, device = (target, source.device) if target.is_cpu else (source, target.device)
        if not (non_blocking and hasattr(host.untyped_storage(), "was_pinned")):
            state.note_wait("a copy")
        state.sent_bytes += source.nbytes * source.is_cpu
        state.bytes_on_copy_stream += source.nbytes * _current_stream(device).is_lazy
    device = source.device if target.is_cpu else target.device
    _current_stream(device).run(functools.partial(_plain(target).copy_, _plain(source)))
    return target


class Stream:
    def __init__(self, device=None, is_lazy=True):
        self.device, self.is_lazy, self._queue = _indexed(device), is_lazy, []

    def run(self, work):
        self._queue.append(work)
        if not self.is_lazy:
            self.drain()

    @torch.inference_mode()
    def drain(self):
        with _TURN:
            queue, self._queue = self._queue, []
            for work in queue:
                work()

    def record_event(self):
        return types.SimpleNamespace(stream=self, synchronize=lambda: (state.note_wait("an event"), self.drain()))

    def wait_event(self, event):
        event.stream.drain()


class Event:
    def __init__(self, enable_timing=False):
        self._time = None

    def record(self):
        self._time = time.perf_counter()

    def synchronize(self):
        state.note_wait("an event")

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


_PROPERTIES = types.SimpleNamespace(multi_processor_count=1, memory_clock_rate=1_000_000, memory_bus_width=4096)
_TURN = threading.RLock()
_DEFAULT_STREAMS = [Stream(index, is_lazy=False) for index in range(2)]


def _current_stream(device=None):
    stream = getattr(_here, "stream", None)
    return stream if stream and stream.device == _indexed(device) else _DEFAULT_STREAMS[_indexed(device).index]


@contextlib.contextmanager
def _setting(**values):
    before = dict(vars(_here))
    vars(_here).update(values)
    try:
        yield
    finally:
        vars(_here).clear()
        vars(_here).update(before)


def _pinned(tensor):
    tensor.untyped_storage().was_pinned = True
    return tensor


def _launch(run, kernel, *args, **kwargs):
    for leaf in tree_leaves(args):
        if torch.is_tensor(leaf) and leaf.device != _indexed("cuda"):
            raise ValueError(
                f"{kernel.fn.__name__} runs on {_indexed('cuda')}, and was given a tensor on {leaf.device}"
            )
    state.launches.append(kernel.fn.__name__)
    _current_stream().run(functools.partial(run, kernel, *tree_map(_plain, args), **kwargs))


def _attention(attention, *args, **kwargs):
    result = attention(*tree_map(_plain, args), **tree_map(_plain, kwargs))
    return OnGpu(result, args[0].device) if args[0].is_cuda else result


def _lend_cuda_a_device_guard():
    """Indexing selects a tensor's device, which takes a driver. The meta device's way of doing that does nothing."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    guards, cuda, meta = (ctypes.c_void_p * 15).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE"), 1, 14
    guards[cuda] = guards[meta]


@contextlib.contextmanager
def simulated(patch):
    """`patch` is pytest's `MonkeyPatch`."""
    empty, run, start = torch.empty, InterpretedFunction.run, threading.Thread._bootstrap_inner
    functions = {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda: True,
        "device_count": lambda: 2,
        "get_device_capability": lambda device=None: (9, 0),
        "get_device_name": lambda device=None: "Simulated GPU",
        "get_device_properties": lambda device=None: _PROPERTIES,
        "mem_get_info": lambda device=None: (1 << 30, 1 << 30),
        "synchronize": lambda device=None: state.note_wait("synchronize"),
        "device": lambda device: _setting(index=_indexed(device).index),
        "stream": lambda stream: _setting(stream=stream, index=stream.device.index),
        "current_stream": _current_stream,
        "set_device": lambda device: setattr(_here, "index", _indexed(device).index),
        "Stream": Stream,
        "Event": Event,
    }
    for name, function in functions.items():
        patch.setattr(torch.cuda, name, function)
    patch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
    patch.setattr(torch.Tensor, "pin_memory", lambda tensor: _pinned(tensor.clone()))
    patch.setattr(
        torch, "empty", lambda *a, pin_memory=False, **k: _pinned(empty(*a, **k)) if pin_memory else empty(*a, **k)
    )
    attention = functools.partial(_attention, torch.nn.functional.scaled_dot_product_attention)
    patch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    patch.setattr(InterpretedFunction, "run", lambda *args, **kwargs: _launch(run, *args, **kwargs))
    # So that torch.tensor(..., device=...) makes it on the CPU and then moves it, in every thread.
    lift = torch._C._set_only_lift_cpu_tensors
    patch.setattr(threading.Thread, "_bootstrap_inner", lambda thread: (lift(True), start(thread)))
    lift(True)
    _lend_cuda_a_device_guard()
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("empty.memory_format", "empty_strided", *_FACTORIES):
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            library.impl(name, functools.partial(_dispatch, op), "CUDA")
        try:
            yield state
        finally:
            gc.collect()  # pinned memory waits for its device when it is freed
            lift(False)

"""A stand-in for CUDA: two devices whose tensors compute on the CPU, and the parts of `torch.cuda` that drive them.

It fails for good, as a GPU would or should, on a wrong index, on a tensor from another device, on memory that two
streams use without an order between them, and on a graph whose memory was freed. Fresh memory holds garbage, a copy to
the host lands only when it is waited for, and a capture computes nothing that can be used.
"""

import contextlib
import functools
import threading
import weakref
from types import SimpleNamespace

import torch
from torch.cuda import jiterator
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import fake_kernels
from gpu_counts import COUNTS, count_wait

aten = torch.ops.aten
TOTAL_BYTES = 1 << 34
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.index_put_}
_INDEXING = {aten.index_select, aten.index_add_, aten.index_copy, aten.index_copy_, aten.gather, aten.scatter_}
_PRODUCTS = {aten.mm, aten.bmm}
_lock, _faults, _landing = threading.RLock(), [], []
_host = {}  # For each stream, how much of its work the host knows to have ended.
_empty = torch.empty


def fault(message):
    _faults.append(message)
    raise AssertionError(f"the fake GPU has failed: {message}")


def _merge(clock, other):
    clock.update({stream: tick for stream, tick in other.items() if tick > clock.get(stream, 0)})


def _spoil(tensor):
    _empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(255)
    return tensor


def _refuse_in_capture(what):
    if _thread.graph is not None:
        _thread.graph.is_broken = True
        raise RuntimeError(f"{what} is not permitted when a stream is capturing")


class Event:
    def __init__(self, clock):
        self.clock = dict(clock)

    def synchronize(self):
        with _lock:
            _refuse_in_capture("waiting")
            count_wait()
            _merge(_host, self.clock)
            for entry in [each for each in _landing if _host.get(each[0], 0) >= each[1]]:
                _landing[:] = [each for each in _landing if each is not entry]
                entry[2].copy_(entry[3])


class Stream:
    def __init__(self, device):
        self.device, self.clock = device, {}  # How much of each stream's work comes before its next.
        self.workspace = None  # That of cuBLAS, which the stream's first product allocates.

    def advance(self):
        _merge(self.clock, _host)
        self.clock[self] = self.clock.get(self, 0) + 1
        return self.clock[self]

    def record_event(self):
        with _lock:
            _refuse_in_capture("an event for later use")
            return Event(self.clock)

    def wait_event(self, event):
        with _lock:
            _refuse_in_capture("waiting for work from outside")
            _merge(self.clock, event.clock)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.record_event().synchronize()


class _Thread(threading.local):
    stream = graph = None


_thread = _Thread()


@functools.cache
def _card(device):
    return SimpleNamespace(stream=Stream(device), used=0, limit=TOTAL_BYTES)


def _current(device):
    return _thread.stream if _thread.stream is not None and _thread.stream.device == device else _card(device).stream


@contextlib.contextmanager
def _on_stream(stream):
    before, _thread.stream = _thread.stream, stream
    try:
        yield
    finally:
        _thread.stream = before


class Block:
    """An allocation. Its stream may have used the same memory just before, and may again as soon as it is freed."""

    def __init__(self, stream, nbytes):
        self.card, self.nbytes, self.home, self.recorded, self.reads = _card(stream.device), 0, stream, set(), {}
        self.write = {stream: stream.advance()}
        if self.card.used + nbytes > self.card.limit:
            raise torch.OutOfMemoryError("the fake GPU is full")
        self.nbytes = nbytes
        self.card.used += nbytes
        COUNTS["allocated"] += nbytes
        if _thread.graph is not None:
            _thread.graph.pool.add(self)

    def use(self, stream, tick, writes):
        earlier = [*self.write.items(), *(self.reads.items() if writes else ())]
        if any(stream.clock.get(other, 0) < when for other, when in earlier):
            fault("two streams use the same memory in no order")
        if writes:
            self.write, self.reads = {stream: tick}, {}
        else:
            self.reads[stream] = tick

    def __del__(self):
        self.card.used -= self.nbytes
        for stream, tick in [*self.write.items(), *self.reads.items()]:
            if stream not in self.recorded and max(self.home.clock.get(stream, 0), _host.get(stream, 0)) < tick:
                _faults.append("memory was freed while another stream may still use it")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner, block):
        layout = inner.shape, inner.stride(), inner.storage_offset()
        self = cls._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=block.home.device)
        self.inner, self.block = inner, block
        return self

    def __repr__(self):
        return f"OnDevice({self.dtype}, {tuple(self.shape)})"

    def record_stream(self, stream):
        self.block.recorded.add(stream)

    @classmethod
    def __torch_dispatch__(cls, op, types, args, keywords=None):
        return launch(op, args, keywords or {})


def _leaves(nest):
    if isinstance(nest, dict | list | tuple):
        return [leaf for each in (nest.values() if isinstance(nest, dict) else nest) for leaf in _leaves(each)]
    return [nest]


def _mapped(function, nest):
    if isinstance(nest, dict):
        return {key: _mapped(function, each) for key, each in nest.items()}
    return type(nest)([_mapped(function, each) for each in nest]) if isinstance(nest, list | tuple) else function(nest)


def _written(op, args, keywords):
    declared = getattr(getattr(op, "_schema", None), "arguments", ())
    given = dict(zip((each.name for each in declared), args, strict=False)) | keywords
    return _leaves([given.get(each.name, []) for each in declared if each.alias_info and each.alias_info.is_write])


def _memory(tensor):
    return tensor.untyped_storage()._cdata


def _between_host_and_device(target, source, non_blocking=False):
    on_device, on_host = (target, source) if isinstance(target, OnDevice) else (source, target)
    _refuse_in_capture("a copy from memory that will not last")
    stream = _current(on_device.device)
    on_device.block.use(stream, tick := stream.advance(), on_device is target)
    compute = _card(stream.device).stream
    is_early = stream.clock.get(compute, 0) < compute.clock.get(compute, 0)  # It need not wait for all kernels.
    COUNTS["early_uploads" if on_device is target else "early_downloads"] += is_early
    if on_device is target:
        target.inner.copy_(source)
    else:
        _landing.append((stream, tick, _spoil(target) if hasattr(target, "pinned") else target, source.inner.clone()))
    if not (non_blocking and hasattr(on_host, "pinned") and on_device.is_contiguous()):
        stream.synchronize()
    return target


def launch(op, args, keywords, device=None):
    with _lock:
        if _faults:
            fault(_faults[0])
        if op is aten.copy_.default and isinstance(args[0], OnDevice) != isinstance(args[1], OnDevice):
            return _between_host_and_device(*args, **keywords)
        tensors = [x for x in _leaves((args, keywords)) if isinstance(x, torch.Tensor)]
        inputs = [x for x in tensors if isinstance(x, OnDevice)]
        device = device or inputs[0].device
        if any(x.device != device and (x.ndim or isinstance(x, OnDevice)) for x in tensors):
            fault(f"{op} was given tensors on several devices")
        if keywords.get("device") not in (None, device):
            fault(f"{op} copies through pageable memory")
        stream, written, graph = _current(device), _written(op, args, keywords), _thread.graph
        family = getattr(op, "overloadpacket", None)
        inner = _mapped(lambda x: x.inner if isinstance(x, OnDevice) else x, (args, keywords))
        compute = functools.partial(fake_kernels.OWN.get(family, op), *inner[0], **inner[1])
        if "device" in keywords:
            compute = functools.partial(compute, device="cpu")
        if family in _WAITING:
            stream.synchronize()
        try:
            # A capture leaves alone what the op would write to.
            result = (written[0].inner if op._schema.returns else None) if graph and written else compute()
        except (IndexError, RuntimeError) as error:
            if family in _INDEXING and "out of" in str(error):
                fault(f"device-side assert in {op}: {error}")
            raise
        fresh = []

        def wrap(y):
            if not isinstance(y, torch.Tensor):
                return y
            if same := [x for x in written if x.inner is y]:
                return same[0]
            if bases := [x for x in inputs if _memory(x.inner) == _memory(y)]:
                view = OnDevice(y, bases[0].block)
                with torch._C._DisableTorchDispatch():
                    torch._functionalize_unsafe_set(view, bases[0])
                return view
            is_unset = "empty" in str(op)
            fresh.append(OnDevice(_spoil(y) if is_unset else y, Block(stream, y.untyped_storage().nbytes())))
            return fresh[-1]

        wrapped = _mapped(wrap, result)
        if (written or fresh) and "empty" not in str(op):
            uses = [(x.block, False) for x in inputs] + [(x.block, True) for x in written + fresh]
            if family in _PRODUCTS:
                stream.workspace = stream.workspace or Block(stream, 0)
                uses.append((stream.workspace, True))
            if graph is None:
                COUNTS["kernels"] += 1
                _use(stream, uses)
            elif stream is not graph.stream:
                fault(f"{op} ran beside a capture, and is missing from it")
            else:
                graph.add(compute, [] if written else _leaves(result), uses)
        fresh.clear()
        return wrapped


def _use(stream, uses):
    tick = stream.advance()
    for block, writes in uses:
        block.use(stream, tick, writes)


class CUDAGraph:
    """It repeats the captured calls with the same scalars, on the same memory."""

    def __init__(self):
        self.calls, self.uses, self.pool, self.is_broken, self.stream = [], [], set(), False, None

    def capture_begin(self, capture_error_mode):
        if _thread.stream is None or _thread.stream is _card(_thread.stream.device).stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        assert capture_error_mode == "thread_local", "other threads of a worker must be able to go on"
        self.stream, _thread.graph = _thread.stream, self

    def __del__(self):
        if _thread.graph is not None:
            _thread.graph.is_broken = True
        if self.stream is not None:
            self.stream.workspace = None  # As torch does, although other graphs may use it.

    def add(self, compute, outputs, uses):
        self.calls.append((compute, outputs))
        self.uses += [(weakref.ref(block), writes) for block, writes in uses if block not in self.pool]

    def capture_end(self):
        _thread.graph = None
        for _, outputs in self.calls:
            [_spoil(each) for each in outputs if each is not None]
        for block in self.pool:
            block.write = {}
        if self.is_broken:
            raise RuntimeError("operation failed due to a previous error during capture")

    def replay(self):
        with _lock:
            COUNTS["replays"] += 1
            if any(block() is None for block, _ in self.uses):
                fault("a graph uses memory that has been freed")
            stream = _current(self.stream.device)
            _use(stream, [(block(), writes) for block, writes in self.uses] + [(block, True) for block in self.pool])
            for block in self.pool:
                block.recorded.add(stream)  # A pool goes back only by cudaFree, which waits.
            for compute, outputs in self.calls:
                try:
                    results = _leaves(compute())
                except (IndexError, RuntimeError) as error:
                    fault(f"device-side assert in a graph: {error}")
                [old.copy_(new) for old, new in zip(outputs, results, strict=False) if old is not None]


def _empty_or_pinned(*args, pin_memory=False, **keywords):
    tensor = _empty(*args, **keywords)
    if pin_memory:
        _refuse_in_capture("pinning")
        _spoil(tensor).pinned = True
    return tensor


def _set_share(share, device):
    assert type(share) is float and 0 <= share <= 1
    _card(device).limit = share * TOTAL_BYTES


def install():
    """Gives the devices."""
    _setup_privateuseone_for_python_backend("fake")
    install.library = torch.library.Library("aten", "IMPL")
    for op in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start):
        install.library.impl(op, lambda *args, op=op, **given: launch(op, args, given, given["device"]), "PrivateUse1")
    torch.empty = _empty_or_pinned
    jiterator._JittedFunction.__call__ = lambda self, *tensors: launch(fake_kernels.compiled(self), tensors, {})
    vars(torch.cuda).update(
        Stream=Stream,
        CUDAGraph=CUDAGraph,
        stream=_on_stream,
        default_stream=lambda device: _card(device).stream,
        empty_cache=lambda: _refuse_in_capture("freeing"),
        synchronize=lambda device=None: fault("waiting for a whole GPU breaks any capture on it"),
        get_device_properties=lambda device: SimpleNamespace(total_memory=TOTAL_BYTES),
        set_per_process_memory_fraction=_set_share,
    )
    return [torch.device("fake", index) for index in range(2)]

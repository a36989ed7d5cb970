"""A variable whose rows are spread over devices."""

import copy
import functools
import inspect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from eagerly._distributed.parallel import ParallelDevice, resolve_devices, take_run
from eagerly._extend.custom import custom_device_of
from eagerly._html import html_table
from eagerly._runtime.backend import Device, Value
from eagerly._runtime.composite import Layout, Origin, Split, VariableGroup
from eagerly._runtime.devices import DeviceLike, home_device
from eagerly._runtime.devices import device as device_scope
from eagerly._tensor import Operand, Tensor, raw_ops
from eagerly._variable import Stateful, Variable
from eagerly_core import dtypes
from eagerly_core.collectives.schedules import even_split
from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.indexing.sharding import as_rows, sort_by_shard
from eagerly_core.specs import Spec, compatible, format_shape


class _Shards(VariableGroup):
    """The backend of a sharded variable's handle."""

    is_separate = True

    def __init__(self, first: Device, bounds: tuple[int, ...]) -> None:
        super().__init__(first)
        self._split = Split(0, bounds)

    def describe(self, value: Value) -> tuple[Origin, Split]:
        return Origin.PACKED, self._split

    def assemble(self, layout: Layout | None, parts: Sequence[Value]) -> Value:
        held: Any = parts[0].spec.held
        if not held.shape:
            # A scalar for each shard, such as an optimizer's count of steps, is mirrored.
            return ParallelDevice([part.backend.device for part in parts]).assemble(list(map(Tensor, parts)))._value
        whole = Spec(held.dtype, (self._split.bounds[-1], *held.shape[1:]))
        return Value(parts[0].spec._replace(held=whole), self, tuple(parts))

    def execute(self, *args: Any) -> NoReturn:
        raise InvalidArgumentError("an op cannot take a sharded variable's handle; use those of its shards")


class ShardedVariable(Stateful):
    """Each device holds a run of rows, as an ordinary variable in `shards`. An update is atomic on each shard.

    `init` is a scalar, the whole value, or a function that is called on each device with its shard's shape
    (and with its range as `rows=`, if it takes that). With `shared_name`, every client that gives the same
    shape and devices gets the same storage. Where a tensor is expected, it stands for `read()`.

    Use `rows=` to give each shard its own seed. `row_ranges` has the rows of each shard. A tape gives the gradient as
    a list with an item for each shard, which an optimizer accepts. When the indices of a gather or scatter are on the
    client, shards that they do not touch do no work. An index out of range changes nothing.
    """

    def __init__(
        self,
        shape: Sequence[int],
        devices: Iterable[DeviceLike],
        init: Any = 0.0,
        shared_name: str | None = None,
        *,
        dtype: Any = None,
    ) -> None:
        sizes = shape if isinstance(shape, list | tuple) else ()
        if not sizes or not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
            raise InvalidArgumentError(f"a sharded variable's shape is one or more sizes, not {shape!r:.80}")
        self._shape = tuple(map(int, sizes))
        self.shared_name = shared_name
        places = resolve_devices(devices, "a sharded variable")
        self._ends = tuple(itertools.accumulate(even_split(self.shape[0], len(places))))
        self.row_ranges = list(itertools.starmap(range, itertools.pairwise((0, *self._ends))))
        if not callable(init):
            init = self._whole(init, None if dtype is None else dtypes.as_dtype(dtype))
        self.shards: list[Variable] = []
        for index, (place, rows) in enumerate(zip(places, self.row_ranges, strict=True)):
            name = shared_name and f"{shared_name}/shard_{index}_of_{len(places)}"
            shard = Variable(functools.partial(self._part, init, rows), shared_name=name, dtype=dtype, device=place)
            self.shards.append(shard)
            expected = Spec(self.dtype, self._shape_of(rows))
            if shard.dtype != expected.dtype or not compatible(shard.shape, expected.shape):
                raise InvalidArgumentError(f"shard {index}, on {place}, is {shard._spec}, but must be {expected}")
        self._handle = _Shards(places[0], (0, *self._ends)).assemble(None, [shard._handle for shard in self.shards])

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def device(self) -> Device:
        """That of the first shard."""
        return self.shards[0].device

    @property
    def _spec(self) -> Spec:
        return Spec(self.shards[0].dtype, self._shape)

    @property
    def _value(self) -> Value:  # type: ignore[override]
        return self.read()._value

    def _like(self, handle: Value) -> Stateful:
        if not isinstance(handle.backend, _Shards):
            return Variable._of(handle)
        other = copy.copy(self)
        other._handle, other.shards, other.shared_name = handle, list(map(Variable._of, handle.data)), None
        return other

    def __deepcopy__(self, memo: Any) -> Stateful:
        shards = [copy.deepcopy(shard, memo)._handle for shard in self.shards]
        return self._like(self._handle.backend.assemble(None, shards))  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        devices = [str(shard.device) for shard in self.shards]
        return f"ShardedVariable(shape={format_shape(self.shape)}, dtype={dtypes.name(self.dtype)}, {devices=})"

    def _repr_html_(self) -> str:
        named = f" {self.shared_name}" if self.shared_name else ""
        rows = [
            (f"{own.start}:{own.stop}", format_shape(shard.shape), dtypes.name(shard.dtype), shard.device)
            for own, shard in zip(self.row_ranges, self.shards, strict=True)
        ]
        return html_table(f"ShardedVariable{named}", ("Rows", "Shape", "Dtype", "Device"), rows)

    def gather(self, indices: Any) -> Tensor:
        """The rows that `indices` name. Each shard that was touched gets a sparse gradient."""
        if replicas := _parallel_device_of(indices):
            gathered = []
            for own in replicas.unpack(indices):
                with device_scope(own.device):
                    gathered.append(self.gather(own))
            return replicas.pack(gathered)
        indices = _indices(indices)
        touched = self._touched(indices)
        rows = [shard.gather(own) for shard, own, _ in touched]
        stitched: Tensor = raw_ops._StitchRows(indices, [positions for _, _, positions in touched], rows)
        return stitched

    __getitem__ = gather
    __iter__ = None  # type: ignore[assignment]

    def _in_place(self, other: Any, /) -> NoReturn:
        # Python would otherwise point the name at a tensor, and spare the variable.
        raise InvalidArgumentError("a sharded variable has no in-place operators; use assign or scatter_add")

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = __imatmul__ = _in_place
    __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _in_place

    def scatter_add(self, indices: Any, updates: Any) -> Self:
        """Adds a row of `updates` to each row that `indices` names, as often as it is named."""
        if replicas := _parallel_device_of(indices) or _parallel_device_of(updates):
            both = [each if replicas.holds(each) else replicas.replicate(each) for each in (indices, updates)]
            for pair in zip(*map(replicas.unpack, both), strict=True):
                self.scatter_add(*pair)
            return self
        indices = _indices(indices)
        updates = _operand(updates, self.dtype)
        expected = Spec(self.dtype, None if indices.shape is None else indices.shape + self.shape[1:])
        if updates.dtype != self.dtype or not (updates.shape == () or compatible(updates.shape, expected.shape)):
            found = Spec(updates.dtype, updates.shape)
            raise InvalidArgumentError(f"updates must be a scalar or a row for each index, {expected}, not {found}")
        touched = self._touched(indices)
        if updates.shape == ():
            parts = [updates] * len(touched)
        else:
            updates = updates if isinstance(updates, Tensor) else raw_ops.Identity(updates, device=_beside(indices))
            rows = as_rows(raw_ops, updates, indices, self.shape[1:])
            parts = [raw_ops.GatherV2(rows, positions, 0, device=rows.device) for _, _, positions in touched]
        for (shard, own, _), part in zip(touched, parts, strict=True):
            shard.scatter_add(own, part)
        return self

    def assign(self, value: Any) -> Self:
        whole = self._whole(value, self.dtype)
        if whole.dtype != self.dtype:
            raise InvalidArgumentError(f"the value is {dtypes.name(whole.dtype)}, not {dtypes.name(self.dtype)}")
        for shard, rows in zip(self.shards, self.row_ranges, strict=True):
            with device_scope(shard.device):
                shard.assign(self._part(whole, rows))
        return self

    def read(self) -> Tensor:
        """All the rows, brought to one device."""
        whole: Tensor = raw_ops.ConcatV2(self.shards, 0)
        return whole

    def numpy(self) -> Array:
        return np.concatenate([shard.numpy() for shard in self.shards])

    def destroy(self) -> None:
        for shard in self.shards:
            shard.destroy()

    def _shape_of(self, rows: range) -> tuple[int, ...]:
        return (len(rows), *self.shape[1:])

    def _whole(self, value: Any, dtype: dtypes.DType | None) -> Any:
        whole = _operand(value, dtype)
        if whole.shape not in ((), self.shape):
            found, expected = format_shape(whole.shape), format_shape(self.shape)
            raise InvalidArgumentError(f"the value must be a scalar or have the shape {expected}, not {found}")
        return whole

    def _part(self, source: Any, rows: range) -> Any:
        """One shard's share of an initializer or a whole value. A scalar is spread on the scope's device."""
        shape = self._shape_of(rows)
        if callable(source):
            return source(shape, rows=rows) if "rows" in inspect.signature(source).parameters else source(shape)
        return raw_ops.Fill(shape, source) if source.shape == () else take_run(source, 0, rows.start, rows.stop)

    def _touched(self, indices: Any) -> list[tuple[Variable, Any, Any]]:
        """Shards, with the rows named in each and their positions. Those known to have none are left out."""
        count = len(self.shards)
        if isinstance(indices, Tensor):
            found = raw_ops._SortByShard(indices, ends=self._ends, N=count, device=indices.device)
        else:
            found = sort_by_shard.kernel(indices, ends=self._ends)
        every = list(zip(self.shards, found[:count], found[count:], strict=True))
        return [entry for entry in every if entry[1].shape != (0,)] or every[:1]


def _operand(value: Any, dtype: dtypes.DType | None) -> Any:
    return Tensor(value._value) if isinstance(value, Operand) else dtypes.to_array(value, dtype)


def _indices(indices: Any) -> Any:
    if isinstance(indices, slice | tuple):
        raise InvalidArgumentError("a sharded variable is indexed by a list or tensor of rows; read() it for the rest")
    indices = _operand(indices, dtypes.int64 if isinstance(indices, list) and not indices else None)
    if indices.dtype not in dtypes.INTEGER:
        raise InvalidArgumentError(f"indices must be integers, not {dtypes.name(indices.dtype)}")
    return indices


def _beside(indices: Any) -> DeviceLike:
    return indices.device if isinstance(indices, Tensor) else home_device()


def _parallel_device_of(value: Any) -> ParallelDevice | None:
    device = custom_device_of(value) if isinstance(value, Operand) else None
    return device if isinstance(device, ParallelDevice) else None

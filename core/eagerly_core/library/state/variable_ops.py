"""Making, reading and changing variables. The gradient of a handle is that of the value behind it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError, NotFoundError, UnimplementedError
from eagerly_core.library.indexing import advanced_indexing
from eagerly_core.library.indexing.gather import add_at
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import ELEMENTWISE
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import accumulator
from eagerly_core.ops.gradient_tools import size_along, vector_of, with_shape
from eagerly_core.ops.indexed_slices import IndexedSlices
from eagerly_core.ops.registry import Node, lookup, op
from eagerly_core.ops.shape_rules import BadIndexError
from eagerly_core.runtime import Runtime
from eagerly_core.specs import Shape, Spec, compatible, format_shape
from eagerly_core.variables import VariableHandle, table_of

# The shared name by which TensorFlow asks for a variable that is not shared.
ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"

_QUERY: dict[str, Any] = {"stateful": True, "differentiable": False}
_WRITE: dict[str, Any] = {"writes": True, "differentiable": False}


def _handle_spec(*, dtype: DType, shape: Shape) -> Spec:
    return Spec(dtypes.resource, (), held=Spec(dtype, shape))


@op(
    "VarHandleOp",
    "-> resource: resource",
    "dtype: {data}; shape: shape; container: string = ''; shared_name: string = ''; debug_name: string = '';"
    "allowed_devices: list(string) = []",
    shape=_handle_spec,
    **_QUERY,
)
def var_handle(
    *, dtype: DType, shape: Shape, container: str, shared_name: str, debug_name: str, runtime: Runtime
) -> VariableHandle:
    if shared_name in ("", ANONYMOUS):
        return VariableHandle(Spec(dtype, shape), debug_name, host=runtime.host)
    return VariableHandle(Spec(dtype, shape), shared_name, table_of(runtime), container, runtime.host)


@op("_DescribeVariable", "-> description: int64", "shared_name: string", shape=lambda: (None,), **_QUERY)
def describe_variable(*, shared_name: str, runtime: Runtime) -> Array:
    """A shared variable's dtype number followed by its sizes, or nothing if it has no value."""
    held = table_of(runtime).storage("", shared_name).describe()
    return np.array([] if held is None else [dtypes.NUMBERS[held.dtype], *(held.shape or ())], np.int64)


def _held_shape(resource: Spec, dtype: DType) -> Shape:
    """The declared shape of a variable that an op takes to be of `dtype`."""
    if resource.held is None:
        return None
    if resource.held.dtype != dtype:
        raise InvalidArgumentError(f"the variable holds {resource.held}, not {dtypes.name(dtype)}")
    return resource.held.shape


@op(
    "ReadVariableOp",
    "resource: resource -> value: dtype",
    axes=ELEMENTWISE,
    shape=lambda resource, dtype: _held_shape(resource, dtype),
    stateful=True,
)
def read_variable(resource: VariableHandle, *, dtype: DType) -> Array:
    return _of_dtype(resource, dtype).read()


read_variable.shortcut(lambda inputs, output, attrs: inputs[0].held and VariableHandle.read)


@read_variable.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    return [dy]


def _of_dtype(resource: VariableHandle, dtype: DType) -> VariableHandle:
    # A function's argument need not say what its variable holds, so the shape rule may not have seen this.
    if resource.held.dtype != dtype:
        raise InvalidArgumentError(f"{resource} holds {resource.held}, not {dtypes.name(dtype)}")
    return resource


@op(
    "VarIsInitializedOp",
    "resource: resource -> is_initialized: bool",
    axes="...->",
    shape=lambda resource: (),
    **_QUERY,
)
def var_is_initialized(resource: VariableHandle) -> np.bool_:
    return np.bool_(resource.is_initialized())


@op(
    "VariableShape",
    "input: resource -> output: out_type",
    "out_type: {index} = int32",
    shape=lambda resource: (resource.held and resource.held.rank,),
    **_QUERY,
)
def variable_shape(resource: VariableHandle, *, out_type: DType) -> Array:
    return np.array(resource.extract(np.shape), out_type)


@op(
    "DestroyResourceOp",
    "resource: resource ->",
    "ignore_lookup_error: bool = True",
    axes=ELEMENTWISE,
    shape=None,
    **_WRITE,
)
def destroy_resource(resource: VariableHandle, *, ignore_lookup_error: bool) -> tuple[()]:
    if not resource.destroy() and not ignore_lookup_error:
        raise NotFoundError(f"{resource} was already destroyed, or never assigned")
    return ()


def _check_whole(resource: Spec, value: Spec) -> None:
    shape = _held_shape(resource, value.dtype)
    if not compatible(shape, value.shape):
        raise InvalidArgumentError(f"the variable's shape is {format_shape(shape)}, not {format_shape(value.shape)}")


_WHOLE = "resource: resource, value: dtype ->"


@op("AssignVariableOp", _WHOLE, "validate_shape: bool = False", axes=ELEMENTWISE, shape=_check_whole, **_WRITE)
def assign_variable(resource: VariableHandle, value: Any) -> tuple[()]:
    resource.assign(value)
    return ()


@op("_InitializeVariable", _WHOLE, axes=ELEMENTWISE, shape=_check_whole, **_WRITE)
def initialize_variable(resource: VariableHandle, value: Any) -> tuple[()]:
    """Assigns, unless another creator was first."""
    resource.assign(value, overwrite=False)
    return ()


@op("AssignAddVariableOp", _WHOLE, "dtype: {numeric}", axes=ELEMENTWISE, shape=_check_whole, **_WRITE)
def assign_add_variable(resource: VariableHandle, value: Any) -> tuple[()]:
    resource.combine(np.add, value)
    return ()


@op("AssignSubVariableOp", _WHOLE, "dtype: {numeric}", axes=ELEMENTWISE, shape=_check_whole, **_WRITE)
def assign_sub_variable(resource: VariableHandle, value: Any) -> tuple[()]:
    resource.combine(np.subtract, value)
    return ()


def _rows_shape(shape: Shape, indices: Shape) -> Shape:
    if shape == ():
        raise BadIndexError("a scalar variable has no rows")
    return None if shape is None or indices is None else indices + shape[1:]


def checked_rows(array: Array, indices: Any) -> Array:
    """Indices checked against the first axis, and counted from its start."""
    _rows_shape(array.shape, indices.shape)
    size = len(array)
    if not indices.size:
        return np.asarray(indices, np.intp)
    lowest, highest = int(indices.min()), int(indices.max())
    if lowest < -size or highest >= size:
        wrong = highest if highest >= size else lowest
        raise BadIndexError(f"index {wrong} is out of range for a variable with {size} rows")
    rows = np.asarray(indices, np.intp)
    return np.where(rows < 0, rows + size, rows) if lowest < 0 else rows


def _gather_shape(resource: Spec, indices: Spec, *, dtype: DType, batch_dims: int) -> Shape:
    if batch_dims:
        raise UnimplementedError("batch_dims must be 0; read the variable and gather from its value instead")
    return _rows_shape(_held_shape(resource, dtype), indices.shape)


@op(
    "ResourceGather",
    "resource: resource, indices: Tindices -> output: dtype",
    "Tindices: {integer}; batch_dims: int = 0; validate_indices: bool = True",
    shape=_gather_shape,
    stateful=True,
)
def resource_gather(resource: VariableHandle, indices: Any, *, dtype: DType) -> Any:
    # Indexing with an array copies the rows alone, where `take` would first make a strided value contiguous.
    return _of_dtype(resource, dtype).extract(lambda array: array[checked_rows(array, indices), ...])


@resource_gather.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    handle, indices = node.inputs
    held = handle._spec.held
    known = held is not None and held.size is not None
    shape = held.shape if known else f.VariableShape(handle, out_type=dtypes.int64)
    if indices.ndim != 1:
        indices = f.Reshape(indices, (-1,))
        if known:
            dy = f.Reshape(dy, vector_of(f, [size_along(f, indices, 0), *shape[1:]]))
        else:
            dy = f.Reshape(dy, f.ConcatV2([f.Shape(indices, out_type=dtypes.int64), f.Slice(shape, (1,), (-1,))], 0))
        if held is not None and held.shape is not None:
            dy = with_shape(f, dy, (None, *held.shape[1:]))
    return [IndexedSlices(dy, indices, shape)]


def _check_index_update(
    resource: Spec, value: Spec, indices: list[Spec], *, key: str, path: tuple[str, ...], combine: str
) -> None:
    shape = (resource.held and resource.held.shape) if combine else _held_shape(resource, value.dtype)
    if combine and combine != "MatMul":
        lookup(combine).resolve((Spec(value.dtype, ()),) * 2)
    if not path and combine != "MatMul":
        advanced_indexing.placed_shape(shape, value, indices, key)


@op(
    "_ResourceIndexUpdate",
    "resource: resource, value: dtype, indices: Tindices ->",
    "Tindices: list(type); key: string; path: list(string) = []; combine: {'', 'AddV2', 'Sub', 'Mul', 'RealDiv', "
    "'FloorDiv', 'FloorMod', 'Pow', 'MatMul', 'BitwiseAnd', 'BitwiseOr', 'BitwiseXor', 'LeftShift', 'RightShift'} = ''",
    shape=_check_index_update,
    **_WRITE,
)
def resource_index_update(
    resource: VariableHandle, value: Any, indices: list[Array], *, key: str, path: tuple[str, ...], combine: str
) -> tuple[()]:
    """`part[key] = value`, or with `combine`, that op's result for `part[key]` and `value`.

    `part` is the view of the variable that `path` leads to, by steps such as "index *,1:", "transpose 1 0" and
    "reshape 2 3". Keys are as `_Index` takes them, and use up `indices` in turn.
    """

    def change(part: Array) -> None:
        remaining = list(indices)
        for step in path:
            part = _stepped(part, step, remaining)
        place = advanced_indexing.numpy_key(key, remaining)
        # The new part; the old one, unless that is a view; and the old one in the operand's dtype.
        ratio = value.dtype.itemsize / part.itemsize
        copies = ratio * (1 + (value.dtype != part.dtype)) + bool(remaining) if combine else 0
        with advanced_indexing.room_to_index(part, remaining, key, copies):
            part[place] = _combined(combine, part[place], value) if combine else value

    (resource if combine else _of_dtype(resource, value.dtype)).update(change)
    return ()


def _stepped(array: Array, step: str, indices: list[Array]) -> Any:
    kind, _, text = step.partition(" ")
    if kind == "index":
        key = advanced_indexing.numpy_key(text, [indices.pop(0) for _ in range(text.count(advanced_indexing.TENSOR))])
        # An int gives a view, where an array of no axes would give a copy.
        return array[tuple(int(item) if isinstance(item, np.ndarray) else item for item in key)]
    numbers = tuple(map(int, text.split()))
    return array.transpose(numbers) if kind == "transpose" else array.reshape(numbers, copy=False)


def _combined(name: str, old: Array, operand: Array) -> Any:
    new = (np.matmul if name == "MatMul" else lookup(name).kernel)(old.astype(operand.dtype, copy=False), operand)
    if new.shape != old.shape:
        raise InvalidArgumentError(f"an in-place operator cannot turn the shape {old.shape} into {new.shape}")
    return new


def _check_updates(variable: Shape, indices: Shape, updates: Shape) -> None:
    expected = _rows_shape(variable, indices)
    if updates != () and not compatible(updates, expected):
        raise InvalidArgumentError(
            f"updates must be a scalar or a row for each index, {format_shape(expected)}, not {format_shape(updates)}"
        )


def _check_scatter(resource: Spec, indices: Spec, updates: Spec) -> None:
    _check_updates(_held_shape(resource, updates.dtype), indices.shape, updates.shape)


def _scatter_kernel(ufunc: np.ufunc | None) -> Callable[..., tuple[()]]:
    def scatter(resource: VariableHandle, indices: Any, updates: Any) -> tuple[()]:
        def change(array: Array) -> None:
            _check_updates(array.shape, indices.shape, updates.shape)
            rows = checked_rows(array, indices)
            if ufunc is None:
                array[rows, ...] = updates
            elif array.ndim > 1 and np.unique(rows).size == rows.size:
                # Several times faster than `at`, which only repeated rows need.
                array[rows] = ufunc(array[rows], updates)
            elif ufunc in (np.add, np.subtract) and accumulator(array.dtype, rows.size + 1) != array.dtype:
                used, places = np.unique(rows, return_inverse=True)
                array[used] = add_at(array[used], (places,), updates if ufunc is np.add else -updates)
            else:
                ufunc.at(array, rows, updates)

        _of_dtype(resource, updates.dtype).update(change)
        return ()

    return scatter


for _name, _ufunc, _family in (
    ("Update", None, "data"),
    ("Add", np.add, "numeric"),
    ("Sub", np.subtract, "numeric"),
    ("Mul", np.multiply, "numeric"),
    ("Min", np.minimum, "real"),
    ("Max", np.maximum, "real"),
):
    op(
        f"ResourceScatter{_name}",
        "resource: resource, indices: Tindices, updates: dtype ->",
        f"dtype: {{{_family}}}; Tindices: {{integer}}",
        axes=lambda inputs, _: f"_...,*,{'_' * (inputs[1].rank or 0) + '...' if inputs[2].rank else ''}->",
        shape=_check_scatter,
        scratch=_ufunc and scratch.arrays(inputs=2, indices=1),
        **_WRITE,
    )(_scatter_kernel(_ufunc))

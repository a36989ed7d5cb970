"""Ops and gradients made of the user's own functions."""

import functools
import inspect
import json
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from eagerly._autodiff.custom_gradient import checked_terms
from eagerly._autodiff.transforms import or_zeros
from eagerly._runtime import nests
from eagerly._runtime.backend import Device
from eagerly._runtime.scope import current_context
from eagerly._tensor import Operand, raw_ops
from eagerly_core import dtypes, pickled
from eagerly_core.dtypes import DType
from eagerly_core.errors import EagerlyError, InvalidArgumentError, as_error
from eagerly_core.ops import attrs as attr_kinds
from eagerly_core.ops import registry
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.registry import Node, Op
from eagerly_core.ops.signature import REQUIRED, Attr, Signature
from eagerly_core.specs import Shape, Spec, compatible, spec_of

Function = TypeVar("Function", bound=Callable[..., Any])

_KINDS_BY_ANNOTATION = {"int": "int", "float": "float", "bool": "bool", "str": "string"}
# Dispatch and kernels give these keywords a meaning of their own.
_RESERVED = frozenset({"device", "out", "runtime"})


def register_op(
    name: str,
    *,
    shape: Any = None,
    dtype: Any = None,
    gradient: Callable[..., Any] | None = None,
    stateful: bool = False,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes an op of a function on NumPy arrays, and returns a function that calls it on tensors.

    Positional parameters are the inputs, which are read-only. Keyword-only ones are attrs.
    `shape` is the result's shape, or a function of the inputs' shapes; without it the shape is known only
    once the op has run. `dtype` is a dtype or a function of the inputs' dtypes, and by default the first
    input's. With a list of those the op has several results, and `shape` gives a list too.
    `gradient` is as for `register_gradient`. A `stateful` op is never merged or folded in a traced function.

    `name` is in CamelCase, and the op is also `eg.raw_ops.NAME`. Each attr has a default, or is annotated as int,
    float, bool or str. `shape` also gets the attrs that it names. The function must return the shape and dtype that
    were declared, and must not change a result afterwards.

    A function from a script or a notebook, or one made inside another, is sent to the workers that allow code.
    """
    if not isinstance(name, str) or not re.fullmatch("[A-Z][A-Za-z0-9_]*", name):
        raise InvalidArgumentError(f'an op\'s name is in CamelCase, as in @eg.register_op("MyOp"), not {name!r:.80}')

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        new = _UserOp(name, function, shape, dtype, stateful)
        if gradient is not None:
            new.gradient(_gradient_rule(new, gradient))
        # A notebook's cell may be run again.
        if (old := registry.find(name)) is not None and old.kernel.__module__ == function.__module__ == "__main__":
            registry.unregister(old)
        registry.register(new)
        # An edited module registers the name anew.
        vars(raw_ops).pop(name, None)
        if function.__module__ == "__main__" or "<locals>" in function.__qualname__:  # No worker can import it.
            make = functools.partial(_UserOp, name, function, shape, dtype, stateful)
            vars(raw_ops)[name] = functools.partial(_call_with_code, getattr(raw_ops, name), make, new.origin)

        @functools.wraps(function)
        def call(*inputs: Any, **keywords: Any) -> Any:
            return getattr(raw_ops, name)(*_weak_scalars(inputs), **keywords)

        return call

    return decorate


def _call_with_code(call: Callable[..., Any], make: Any, origin: str, /, *inputs: Any, **keywords: Any) -> Any:
    """It is pickled at each call, because the values that it uses may have changed."""
    if current_context() is not None:
        keywords[pickled.CODE] = pickled.dumps(make, origin)
    return call(*inputs, **keywords)


def register_gradient(name: str) -> Callable[[Function], Function]:
    """Gives the op of this name the decorated gradient: `gradient(dy, y, *inputs)`, written in eagerly's ops.

    It also gets the attrs that it names, by keyword. With several results, `dy` and `y` are lists. It returns a
    gradient or None for each input; for a single input it need not be in a list.
    """
    op = registry.lookup(name)
    if not op.differentiable:
        raise InvalidArgumentError(f"{name} is not differentiable; wrap its use in eg.custom_gradient instead")

    def decorate(gradient: Function) -> Function:
        op.gradient(_gradient_rule(op, gradient))
        return gradient

    return decorate


def _gradient_rule(op: Op, gradient: Callable[..., Any]) -> Callable[..., Sequence[Any]]:
    if not callable(gradient):
        raise InvalidArgumentError(f"the gradient of {op.name} must be a function, not {gradient!r:.80}")
    wanted = _attrs_named_by(gradient, op.signature)

    def rule(f: OpBuilder, node: Node, *given: Any) -> Sequence[Any]:
        dys, ys = or_zeros(given, node.outputs), list(node.outputs)
        results = (dys[0], ys[0]) if op.signature.has_one_output else (dys, ys)
        returned = gradient(*results, *node.inputs, **{name: node.attrs[name] for name in wanted})
        terms = list(returned) if isinstance(returned, list | tuple) else [returned]
        return checked_terms(terms, node.inputs, f"the gradient of {op.name}")

    rule.__module__ = gradient.__module__
    return rule


def _weak_scalars(inputs: Sequence[Any]) -> Sequence[Any]:
    """Python floats take the dtype of the first floating-point tensor beside them."""
    dtype = next((x.dtype for x in inputs if isinstance(x, Operand) and x.dtype in dtypes.INEXACT), None)
    return inputs if dtype is None else [np.array(x, dtype) if type(x) is float else x for x in inputs]


def _attrs_named_by(function: Callable[..., Any], signature: Signature) -> list[str]:
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    implied = {arg.type_attr for arg in (*signature.inputs, *signature.outputs)} | {pickled.CODE}
    return [name for name in signature.attrs if name in parameters or (takes_all and name not in implied)]


class _UserSignature(Signature):
    """Input i has the dtype `Ti`. Result i has the dtype `Ri`, which the user's rule picks."""

    def __init__(self, inputs: Sequence[str], dtype_rules: Sequence[Any], attrs: Sequence[Attr]) -> None:
        taken = ", ".join(f"{name}: T{position}" for position, name in enumerate(inputs))
        given = ", ".join(f"output{position or ''}: R{position}" for position in range(len(dtype_rules)))
        super().__init__(f"{taken} -> {given}")
        for attr in attrs:
            if self.attrs.setdefault(attr.name, attr) is not attr or attr.name in _RESERVED:
                raise InvalidArgumentError(f"an attr cannot be named {attr.name!r}")
        self.attrs[pickled.CODE] = Attr(pickled.CODE, "string", "")
        if not inputs and any(rule is None for rule in dtype_rules):
            raise InvalidArgumentError("an op with no inputs needs a dtype=")
        self._dtype_rules = [
            rule if rule is None or (callable(rule) and not isinstance(rule, type)) else dtypes.as_dtype(rule)
            for rule in dtype_rules
        ]

    def _infer(self, attrs: dict[str, Any], inputs: Sequence[DType]) -> None:
        super()._infer(attrs, inputs)
        for arg, rule in zip(self.outputs, self._dtype_rules, strict=True):
            found = inputs[0] if rule is None else rule(*inputs) if callable(rule) else rule
            attrs[arg.type_attr] = self.attrs[arg.type_attr].normalize(found)


def _attr(parameter: inspect.Parameter) -> Attr:
    annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
    has_default = parameter.default is not parameter.empty
    kind = _KINDS_BY_ANNOTATION.get(annotation) or (attr_kinds.kind_of(parameter.default) if has_default else None)
    if kind is None:
        raise InvalidArgumentError(
            f"give the attr {parameter.name} a default, or annotate it as int, float, bool or str"
        )
    return Attr(parameter.name, kind, attr_kinds.normalize(parameter.default, kind) if has_default else REQUIRED)


class _UserOp(Op):
    """Nothing after a kernel checks what it did, so this one checks the user's function."""

    def __init__(self, name: str, function: Callable[..., Any], shape: Any, dtype: Any, stateful: bool) -> None:
        if not inspect.isfunction(function):
            raise InvalidArgumentError(f"register_op takes a def or a lambda, not {function!r:.80}")
        parameters = inspect.signature(function).parameters.values()
        if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
            raise InvalidArgumentError(f"{name} must name each of its inputs and attrs, with no *args or **kwargs")
        inputs = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]
        attrs = [_attr(each) for each in parameters if each.kind is each.KEYWORD_ONLY]
        signature = _UserSignature(inputs, dtype if isinstance(dtype, list | tuple) else [dtype], attrs)
        self._function, self._shape, self.origin = function, shape, pickled.origin_of(function)
        self._function_attrs = [attr.name for attr in attrs]
        self._shape_attrs = _attrs_named_by(shape, signature) if callable(shape) else []

        def kernel(*arrays: Any, **attrs: Any) -> Any:
            return self._run(arrays, attrs)

        def shape_rule(*specs: Spec, **attrs: Any) -> Any:
            return self._shapes(specs, attrs)

        # Reloading a module withdraws the ops whose kernels it defined.
        kernel.__module__ = function.__module__
        super().__init__(name, signature, kernel, None if shape is None else shape_rule, stateful=stateful)

    def _shapes(self, inputs: Sequence[Spec], attrs: Mapping[str, Any]) -> Shape | list[Shape]:
        count, found = len(self.signature.outputs), self._shape
        if callable(found):
            try:
                found = found(*(spec.shape for spec in inputs), **{name: attrs[name] for name in self._shape_attrs})
            except (TypeError, ValueError, IndexError) as error:
                # A rule written for known sizes need not cope with unknown ones.
                if all(spec.size is not None for spec in inputs):
                    raise InvalidArgumentError(f"its shape function raised {type(error).__name__}: {error}") from error
                found = None if count == 1 else [None] * count
        if count > 1 and (not isinstance(found, list | tuple) or len(found) != count):
            raise InvalidArgumentError(f"its shape= must give a list of {count} shapes, not {found!r:.80}")
        shapes: Shape | list[Shape]
        shapes = (
            attr_kinds.normalize(found, "shape") if count == 1 else list(attr_kinds.normalize(found, "list(shape)"))
        )
        return shapes

    def _run(self, arrays: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        declared = self.infer(list(map(spec_of, arrays)), attrs)
        if "at" in self._function.__code__.co_names:
            # NumPy's `ufunc.at` writes even to an array that is read-only.
            arrays = list(map(np.array, arrays))
        try:
            returned = self._function(*map(_read_only, arrays), **{name: attrs[name] for name in self._function_attrs})
        except (Exception, SystemExit) as exception:
            raise self._failure(exception) from exception
        if len(declared) == 1:
            return self._checked(returned, declared[0])
        if not isinstance(returned, list | tuple) or len(returned) != len(declared):
            raise InvalidArgumentError(f"{self.name} must return a tuple of {len(declared)} arrays")
        return list(map(self._checked, returned, declared))

    def _failure(self, exception: BaseException) -> EagerlyError:
        """A worker's traceback does not travel, so the message says where in the user's file the error arose."""
        file = self._function.__code__.co_filename
        lines = [frame.lineno for frame in traceback.extract_tb(exception.__traceback__) if frame.filename == file]
        where = f"{self.name}, at {file}:{lines[-1]}," if lines else self.name
        if isinstance(exception, ValueError) and "read-only" in str(exception):
            return InvalidArgumentError(f"{where} tried to change one of its inputs; work on a copy")
        return type(as_error(exception))(f"{where} raised {type(exception).__name__}: {exception}")

    def _checked(self, result: Any, declared: Spec) -> Any:
        if result is None:
            raise InvalidArgumentError(f"{self.name} returned None, but is declared to return {declared}")
        array = dtypes.to_array(
            result, declared.dtype if type(result) is float and declared.dtype in dtypes.INEXACT else None
        )
        if array.dtype != declared.dtype or not compatible(array.shape, declared.shape):
            raise InvalidArgumentError(
                f"{self.name} returned {spec_of(array)}, but is declared to return {declared}; "
                "change the function, or the shape= and dtype= of register_op"
            )
        return array


def _read_only(array: Any) -> Any:
    view = dtypes.for_users(np.asarray(array)).view()
    view.flags.writeable = False
    return view


def run_on_arrays(function: Callable[..., Any], arguments: Sequence[Any], device: Device) -> Callable[[], Any]:
    """Starts `function` on a device, with tensors as NumPy arrays. The result waits for its nest of tensors."""
    tensors = [each for each in arguments if isinstance(each, Operand)]
    others = {at: each for at, each in enumerate(arguments) if not isinstance(each, Operand)}
    code = np.frombuffer(pickled.dumps(functools.partial(_on_arrays, function, others)).encode(), np.uint8)
    held, description = raw_ops._RunPickled(code, tensors, device=device)

    def take(leaf: str) -> Any:
        at, number, *shape = map(int, leaf.split())
        return raw_ops._TakeResult(held, at=at, dtype=dtypes.from_number(number), shape=shape)

    return lambda: nests.map_leaves(take, json.loads(description.numpy().tobytes()))


def _on_arrays(function: Callable[..., Any], others: dict[int, Any], *arrays: Any) -> tuple[list[Any], str]:
    """The flat results, and JSON for their nest, with the position, dtype and shape of each."""
    # They are copies, since a function that is written for NumPy may write to its input.
    given = iter([np.array(dtypes.for_users(np.asarray(each))) for each in arrays])
    returned = function(*(others[at] if at in others else next(given) for at in range(len(arrays) + len(others))))
    results = [dtypes.to_array(each) for each in nests.flatten(returned)]
    leaves = [" ".join(map(str, (at, dtypes.NUMBERS[x.dtype], *x.shape))) for at, x in enumerate(results)]
    return results, json.dumps(nests.pack(returned, leaves))

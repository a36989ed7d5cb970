"""Checking a call's arguments against those that the module was exported for."""

import inspect
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree

from eagerly import _math as xp
from eagerly._runtime.backend import Device
from eagerly._tensor import Operand, Tensor
from eagerly._torch_import.conversions import dtype_of, to_array
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError


def expression(size: Any) -> Any:
    """A size as a number, or as a formula of the dynamic sizes."""
    found = size.node.expr if isinstance(size, torch.SymInt | torch.SymBool) else size
    return int(found) if isinstance(found, sympy.Integer) else found


class Inputs:
    def __init__(self, module: Any, exported: Any, nodes: list[Any]) -> None:
        self._signature = inspect.signature(module.forward)
        args, kwargs = pytree.tree_unflatten(nodes, exported.call_spec.in_spec)
        self._nodes, self._structure = pytree.tree_flatten(self._by_name(args, kwargs))
        self._ranges = exported.range_constraints
        # What else the module's code took for granted, such as that a length is even.
        mode = torch._guards.detect_fake_mode([node.meta.get("val") for node in exported.graph.nodes])
        sizes = mode and mode.shape_env
        self._assumed = [sizes.replace(guard.expr) for guard in sizes.guards] if sizes else []
        self._passed: set[tuple[Any, ...]] = set()

    def _by_name(self, args: Any, kwargs: Any) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for name, value in self._signature.bind_partial(*args, **kwargs).arguments.items():
            is_rest = self._signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            named.update(value if is_rest else {name: value})
        return dict(sorted(named.items()))

    def bind(self, args: Any, kwargs: Any, device: Device) -> tuple[dict[str, Any], dict[Any, int]]:
        """The value of each of the graph's inputs, and of each dynamic size."""
        try:
            named = self._by_name(args, kwargs)
            leaves = self._structure.flatten_up_to(named)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"the model was imported with the arguments {self._structure.context}, "
                f"and needs the same ones, nested in the same way: {error}"
            ) from None
        values, sizes, formulas = {}, dict[Any, int](), []
        for node, given in zip(self._nodes, leaves, strict=True):
            example = node.meta.get("val")
            if isinstance(example, torch.Tensor):
                given = _tensor(node.name, given, example, device)
                pairs = enumerate(zip(example.shape, given.shape, strict=True))
                formulas += [(f"axis {axis} of {node.name}", expression(want), got) for axis, (want, got) in pairs]
            elif isinstance(example, torch.SymInt):
                formulas.append((node.name, expression(example), given))
            elif isinstance(given, Operand) or given != example:
                raise InvalidArgumentError(f"{node.name} was fixed at {example!r} by the import, but is {given!r:.80}")
            values[node.name] = given
        for place, want, got in sorted(formulas, key=lambda each: not isinstance(each[1], sympy.Symbol)):
            self._check_size(place, want, got, sizes)
        self._check_assumptions(sizes, formulas)
        return values, sizes

    def _check_size(self, place: str, want: Any, got: int, sizes: dict[Any, int]) -> None:
        if isinstance(want, int):
            if got != want:
                raise InvalidArgumentError(
                    f"{place} is {got}, but the model was imported for {want}; name it in dynamic_shapes to let it vary"
                )
            return
        for symbol in want.free_symbols - sizes.keys():
            solved = got if want is symbol else next(iter(sympy.solve(want - got, symbol)), None)
            if solved is None or solved != int(solved):
                raise InvalidArgumentError(f"{place} is {got}, but the model was imported for sizes of the form {want}")
            sizes[symbol] = int(solved)
        if got != (needed := want.xreplace(sizes)):
            raise InvalidArgumentError(f"{place} is {got}, but must be {needed} to fit the other inputs")
        # PyTorch reasons as if a dynamic size were at least 2, and then allows 0 and 1 too.
        if (bounds := self._ranges.get(want)) and (got > bounds.upper or (bounds.lower > 2 and got < bounds.lower)):
            limit = f"at most {bounds.upper}" if got > bounds.upper else f"at least {bounds.lower}"
            raise InvalidArgumentError(f"{place} is {got}, but the model was imported for {limit}")

    def _check_assumptions(self, sizes: dict[Any, int], formulas: list[tuple[str, Any, int]]) -> None:
        if (key := tuple(sizes.values())) in self._passed:
            return
        usual = {symbol: sympy.Integer(size) for symbol, size in sizes.items() if size > 1}
        for assumed in self._assumed:
            if assumed.free_symbols <= usual.keys() and not assumed.xreplace(usual):
                where = [f"{want} is {place}, {got}" for place, want, got in formulas if want in assumed.free_symbols]
                raise InvalidArgumentError(f"the model was imported for sizes with {assumed}, but {'; '.join(where)}")
        self._passed.add(key)


def _tensor(name: str, given: Any, example: Any, device: Device) -> Tensor:
    dtype = dtype_of(example.dtype)
    if isinstance(given, torch.Tensor):
        given = to_array(given)
    x = given if isinstance(given, Tensor) else xp.asarray(given, device=device)
    if x._value.weak and dtype in dtypes.INEXACT:
        x = xp.astype(x, dtype)
    if x.dtype != dtype or x.ndim != example.ndim or None in x.shape:
        raise InvalidArgumentError(
            f"{name} is {x._spec}, but the model was imported for {dtypes.name(dtype)} with {example.ndim} axes "
            "of known sizes"
        )
    return x

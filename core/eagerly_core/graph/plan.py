"""Plans that call kernels on arrays: their checks, their reuse of buffers, and their errors."""

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.engines.chains import Chain, Link
from eagerly_core.errors import as_error
from eagerly_core.graph import ir
from eagerly_core.graph.fusion import CHAIN, fuse
from eagerly_core.graph.ir import Edge, Function, Node
from eagerly_core.graph.reuse import reuse_work
from eagerly_core.graph.schedule import Listed, Plan, Scheduler, as_plan
from eagerly_core.large_outputs import is_large, within_limit
from eagerly_core.library.control import function_ops
from eagerly_core.library.control.identity import const, send_to
from eagerly_core.library.state.variable_ops import read_variable
from eagerly_core.ops.batches import in_batches
from eagerly_core.ops.registry import Kernel
from eagerly_core.parked import Parked
from eagerly_core.runtime import Runtime
from eagerly_core.specs import LARGE, Spec, spec_of, total_bytes
from eagerly_core.timeline import Label, describe

_MOST_CHECKED_INLINE = 64  # Beyond this many arguments, compiling a test for each takes longer than it will save.


class Caller(threading.local):
    """The runtime of the call that this thread is in. The client makes a new one for each call with peers."""

    runtime: Runtime | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.runtime, name)

    # Python reaches `__getattr__` by way of an exception, which is too slow for these two.
    send = property(operator.attrgetter("runtime.send"))
    receive = property(operator.attrgetter("runtime.receive"))


def compile_plan(function: Function, runtime: Runtime, timed: bool = False) -> Plan:
    """The function's plan. It runs every node here, whatever device the node asks for.

    A `timed` one records itself and its nodes on the runtime's timeline.
    """
    plan: Plan = _Compiler(function, runtime, {}, timed).plan()
    return plan if timed else runtime.engine.repeated(function, plan)


class _Compiler(Scheduler):
    def __init__(self, function: Function, runtime: Runtime, plans: dict[Function, Plan], timed: bool) -> None:
        if runtime.engine.holds_ndarrays and not timed:
            function = fuse(reuse_work(function, runtime.engine))
        super().__init__(function)
        self._runtime, self._plans, self._timed = runtime, plans, timed
        self._engine = runtime.engine
        effects = (node.stateful and node.op is not read_variable for node in function.nodes)
        self._writes_before = dict(zip(function.nodes, itertools.accumulate(effects, initial=0), strict=False))

    def plan(self) -> Plan:
        plan = super().plan()
        if not self._timed:
            return plan
        timed = _timed(plan, Label("function", self._function.name), "", self._runtime)
        return as_plan(lambda values: timed(*values))

    def _constant(self, node: Node) -> Any:
        return self._engine.from_host(node.attrs["value"].array)

    def _prologue(self) -> list[str]:
        positions = sorted(self._function.used_parameters)
        if len(positions) <= _MOST_CHECKED_INLINE:
            return list(map(self._check_argument, positions))
        check = _checking(self._function.name, [self._function.parameters[position] for position in positions])
        return [f"  {self._global(check)}({', '.join(f'a{position}' for position in positions)})"]

    def _error_handler(self, by_line: dict[int, Node]) -> Callable[[Exception], None]:
        return functools.partial(_blame, self._function.name, by_line, self._runtime)

    def _check_argument(self, position: int) -> str:
        node = self._function.parameters[position]
        (spec,), name = node.specs, f"a{position}"
        check = f"{self._global(functools.partial(_check_argument, self._function.name, node))}({name})"
        # These tests only spare the call in the usual case, when the value is exactly as declared.
        field, declared = ("held", spec.held) if spec.held else ("shape", spec.shape)
        differs = f"{name}.dtype is not {self._global(spec.dtype)}"
        if spec.held or spec.dtype is not dtypes.resource:
            differs += f" or {name}.{field} != {self._global(declared)}"
        return f"  if {differs}: {check}"

    def _call(self, node: Node, dying: Sequence[Edge]) -> tuple[Kernel | Listed, Sequence[Edge]]:
        if node.op is CHAIN:
            return self._chain(node, dying), node.inputs
        if node.functions and not self._timed:
            kernel = function_ops.consuming(ir.kind_of(node), self._plans_of(node), self._runtime)
            return Listed(kernel, consumes=True), node.inputs
        kernel, arguments = self._kernel(node), list(node.inputs)
        inputs = ir.input_specs(node.op, node.inputs, node.attrs)
        if not node.functions and not _is_settled(node, inputs):
            kernel = _checked(node, kernel, self._runtime, self._leaves(node))
        elif reused := self._reusable(node, dying):
            arguments.append(reused)
            if node.op.kernel in (np.maximum, np.minimum):  # These take `out` only by keyword.
                kernel = functools.partial(_with_out_last, kernel)
        elif shortcut := self._shortcut(node, inputs):
            kernel = shortcut
            declared = zip(arguments, node.op.signature.inputs, strict=True)
            arguments = [edge for edge, arg in declared if arg.name not in node.op.static]
        elif not node.functions and node.op is not read_variable and is_large(node.op, inputs, node.specs):
            kernel = _large(node, kernel, self._runtime, inputs, node.specs, self._leaves(node))
        if any(spec.dtype is dtypes.string for spec in node.specs):
            kernel = _with_string_arrays(kernel, node.op.signature.has_one_output)
        if self._timed:
            kernel = _timed(
                kernel,
                node.op.label(node.attrs, node.trace.rpartition("\n")[2].strip()),
                describe(inputs),
                self._runtime,
            )
        elif node.op.in_place and node.inputs[0] in dying:
            bare = self._kernel(node)
            if not _is_settled(node, inputs):
                bare = _checked(node, bare, self._runtime, leaves=False)
            return _in_place(bare, kernel, self._engine.may_overwrite), arguments
        return kernel, arguments

    def _chain(self, node: Node, dying: Sequence[Edge]) -> Listed:
        members, count, runtime = node.attrs["nodes"], len(node.inputs), self._runtime
        slots = {edge: slot for slot, edge in enumerate([*node.attrs["inputs"], *(Edge(each, 0) for each in members)])}
        links = [
            Link(
                self._kernel(each),
                self._engine.overwrites(each.op),
                tuple(map(slots.__getitem__, each.inputs)),
                each.specs[0],
            )
            for each in members
        ]
        kept = [slots[Edge(each, 0)] for each in node.attrs["kept"]]
        chain = Chain(links, count, kept, [slot for slot, edge in enumerate(node.inputs) if edge in dying])

        def run(inputs: list[Any]) -> Any:
            runtime.check_cancelled()
            return chain.run(inputs, runtime)

        return Listed(run)

    def _plans_of(self, node: Node) -> dict[str, Plan]:
        for called in node.functions.values():
            if called not in self._plans:
                self._plans[called] = _Compiler(called, self._runtime, self._plans, self._timed).plan()
        return {attr: self._plans[called] for attr, called in node.functions.items()}

    def _kernel(self, node: Node) -> Kernel:
        kernel = self._engine.bind(node.op, {**node.attrs, **self._plans_of(node)}, self._runtime)
        return _unparked(kernel) if node.op.on_skip else kernel

    def _shortcut(self, node: Node, inputs: Sequence[Spec]) -> Kernel | None:
        if len(node.specs) != 1:
            return None
        may_view = node.op.view_rule is not None and self._may_be_view(node)
        return self._engine.specialize(node.op, inputs, node.specs[0], node.attrs, may_view)

    def _may_be_view(self, node: Node) -> bool:
        """Whether the node's output may hold on to its first input at no cost.

        That input must outlive the call anyway, and the output must be used up before anything writes to a variable.
        """
        source = node.inputs[0].node
        if source.op not in (read_variable, const, ir.PARAMETER):
            return False
        views = [Edge(node, 0)]
        for view in views:
            users = self._users.get(view, ())
            if view in self._outputs or any(self._writes_before[user] != self._writes_before[node] for user in users):
                return False
            if not all(user.op.view or user.op.fresh for user in users):
                return False
            views += [Edge(user, 0) for user in dict.fromkeys(users) if user.op.view]
        return True

    def _reusable(self, node: Node, dying: Sequence[Edge]) -> Edge | None:
        """An input whose buffer can take the output of an elementwise node, since nothing else can see it."""
        if not self._engine.overwrites(node.op) or len(node.specs) != 1 or not node.specs[0].shape:
            return None
        if self._leaves(node) and total_bytes(node.specs) >= LARGE:
            return None
        fitting = (edge for edge in dying if edge.spec == node.specs[0] and edge.node.op.fresh)
        return next((edge for edge in fitting if all(user.op.fresh for user in self._users[edge])), None)

    def _leaves(self, node: Node) -> bool:
        """Whether the node's first output may travel to another process."""
        edge = Edge(node, 0)
        return edge in self._outputs or any(user.op is send_to for user in self._users.get(edge, ()))


def _with_out_last(kernel: Kernel, x: Any, y: Any, out: Any) -> Any:
    return kernel(x, y, out=out)


def _in_place(bare: Kernel, limited: Kernel, may_overwrite: Callable[[list[Any]], bool]) -> Listed:
    return Listed(lambda inputs: bare(*inputs, out=inputs[0]) if may_overwrite(inputs) else limited(*inputs))


def _is_settled(node: Node, inputs: Sequence[Spec]) -> bool:
    """Whether the shape rule has already seen all that it could see at run time."""
    if node.op.static and sum(spec.value is not None for spec in inputs) < len(node.op.static):
        return False
    return all((spec.held or spec).size is not None for spec in inputs)


def _checked(node: Node, kernel: Kernel, runtime: Runtime, leaves: bool) -> Kernel:
    """The kernel behind its shape rule, on which it relies."""
    op, attrs, given, engine = node.op, node.attrs, tuple(node.attrs.items()), runtime.engine

    def run(*inputs: Any, **out: Any) -> Any:
        specs = op.specs_of(inputs, attrs, engine)
        outputs = op.resolve(specs, given).outputs
        if out or not is_large(op, specs, outputs):
            return kernel(*inputs, **out)
        return _large(node, kernel, runtime, specs, outputs, leaves)(*inputs)

    return run


def _large(
    node: Node, kernel: Kernel, runtime: Runtime, inputs: Sequence[Spec], outputs: Sequence[Spec], leaves: bool
) -> Kernel:
    """A node with a large output is slow enough to be a point at which a function can be cancelled."""
    kernel = in_batches(node.op, node.attrs, kernel, runtime, inputs, outputs)
    limited = within_limit(node.op, kernel, runtime, inputs, outputs, leaves)

    def run(*values: Any) -> Any:
        runtime.check_cancelled()
        return limited(*values)

    return run


def _timed(kernel: Kernel, label: Label, detail: str, runtime: Runtime) -> Kernel:
    def run(*inputs: Any) -> Any:
        timeline = runtime.timeline  # On the client, another thread may end the profile during a call.
        return kernel(*inputs) if timeline is None else timeline.run(label, detail, (), kernel, *inputs)

    return run


def _unparked(kernel: Kernel) -> Kernel:
    """A function has one thread, so a node that waits for other clients waits in it."""
    return lambda *inputs, **out: result.finish() if type(result := kernel(*inputs, **out)) is Parked else result


def _with_string_arrays(kernel: Kernel, has_one_output: bool) -> Kernel:
    if has_one_output:
        return lambda *inputs: dtypes.boxed(kernel(*inputs))
    return lambda *inputs: list(map(dtypes.boxed, kernel(*inputs)))


def _check_argument(function: str, parameter: Node, value: Any) -> None:
    ir.check_argument(function, parameter, spec_of(value))


def _checking(function: str, parameters: Sequence[Node]) -> Callable[..., None]:
    declared = [(node, node.specs[0].dtype, node.specs[0].held, node.specs[0].shape) for node in parameters]

    def check(*values: Any) -> None:
        for value, (node, dtype, held, shape) in zip(values, declared, strict=True):
            if value.dtype is not dtype or (value.held != held if dtype is dtypes.resource else value.shape != shape):
                _check_argument(function, node, value)

    return check


def _blame(function: str, by_line: dict[int, Node], bound: Any, exception: Exception) -> None:
    """Says in an error which node it came from, unless it started in another function or on another task."""
    line, error = exception.__traceback__.tb_lineno if exception.__traceback__ else 0, as_error(exception)
    # `on_skip` may hand the runtime to another thread, where a Caller stands for none.
    runtime: Any = bound.runtime if isinstance(bound, Caller) else bound
    for later, skipped in by_line.items():
        if later > line and skipped.op.on_skip is not None:
            skipped.op.on_skip(error, runtime, skipped.attrs)
    node = by_line.get(line)
    if node is None or error.op or error.task:
        return
    raise type(error)(
        f"{error.message}\n  at node {node.name!r} of function {function!r}",
        task=runtime.task,
        op=node.op.name,
        device=node.device or None,
        source=node.trace or None,
    ) from (None if error is exception else exception)

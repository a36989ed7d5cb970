"""A program written against one release works in every later one, so what is public is listed in public_names.txt.

Run this file to write the list again. A line may be added, or gain an optional argument; none may go.
"""

import ast
import inspect
import subprocess
import sys
import textwrap
from pathlib import Path

import click

import eagerly as eg
from eagerly._cluster.coordination import Coordination, TaskState
from eagerly._tracing.function import TracedFunction
from eagerly_core.ops import registry
from eagerly_protos.v1 import coordination_pb2, coordinator_pb2, worker_pb2
from eagerly_server import cli

LISTING = Path(__file__).with_name("public_names.txt")
# Only the library makes these, so their constructors are private.
HANDED_OUT = {
    "Checkpoint", "Device", "Draft", "Edge", "Function", "GraphView", "Info", "Node", "Operation", "Reader", "Tensor",
    "Writer",
}  # fmt: skip
# Users get these too, but cannot name them.
UNNAMED = {
    "eagerly.Context.coordination": Coordination,
    "eagerly.Context.coordination.task_states()[]": TaskState,
    "eagerly.function()": TracedFunction,
}
# The graph passes share these classes with users, and Node's docstring says so.
INTERNAL = {"Edge.spec", "Node.functions", "Node.guard", "Node.op", "Node.replace", "Node.site", "Node.specs"}
# Python's own machinery, some of which differs between its versions.
MACHINERY = {"__init__", "__new__", "__post_init__", "__del__", "__replace__", "__setattr__", "__delattr__", "__repr__"}


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("eagerly")


def arguments(function):
    """Without annotations, and with only those defaults whose text is the same everywhere."""

    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, int | float | str | tuple | None):
            default = ...
        return parameter.replace(default=default, annotation=parameter.empty)

    parameters = [plain(each) for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def assigned_attributes(cls):
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr
    yield from inspect.get_annotations(cls)


def members(path, cls):
    for base in filter(is_ours, cls.__mro__):
        for name in {*vars(base), *assigned_attributes(base)} - MACHINERY:
            member = getattr(cls, name, None)
            is_method = (inspect.isfunction(member) or inspect.ismethod(member)) and is_ours(member)
            if not name.startswith("_") and f"{cls.__name__}.{name}" not in INTERNAL:
                yield f"{path}.{name}{arguments(member) if is_method else ''}"
            elif is_method and name.endswith("__"):
                yield f"{path}.{name}"


def described(path, value):
    if inspect.ismodule(value):
        for name in dir(value) if value is eg else value.__all__:
            yield from described(f"{path}.{name}", getattr(value, name))
    elif not inspect.isclass(value):
        yield path + (arguments(value) if inspect.isroutine(value) else "")
    elif hasattr(value, "DESCRIPTOR"):
        yield path
    elif issubclass(value.__base__, eg.errors.EagerlyError):
        yield f"{path}: {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        made_by = value.__init__ if inspect.isfunction(value.__init__) else value
        yield path + ("" if value.__name__ in HANDED_OUT else arguments(made_by))
        yield from members(path, value)


def raw_ops():
    for name in dir(eg.raw_ops):
        signature = registry.find(name).signature
        yield f"eagerly.raw_ops.{name}({', '.join([*(arg.name for arg in signature.inputs), *signature.attrs])})"


def flags():
    context = click.Context(cli.main)
    commands = {f"eagerly {name}": cli.main.get_command(context, name) for name in cli.main.list_commands(context)}
    for path, command in {"eagerly": cli.main, **commands}.items():
        for each in command.params:
            name = " ".join(each.opts) if isinstance(each, click.Option) else each.name.upper()
            yield f"$ {path} {name}" + (f" ({each.envvar})" if each.envvar else "")


def rpcs():
    for module in coordination_pb2, coordinator_pb2, worker_pb2:
        for service in module.DESCRIPTOR.services_by_name.values():
            yield from (f"rpc {method.full_name}" for method in service.methods)


def listing():
    lines = {*described("eagerly", eg), *raw_ops(), *flags(), *rpcs()}
    return sorted(lines.union(*(members(path, cls) for path, cls in UNNAMED.items())))


def test_nothing_public_has_gone_and_nothing_is_public_by_accident(tmp_path):
    # In a process of its own, since other tests register ops and optimizers.
    subprocess.run([sys.executable, __file__, tmp_path / "found.txt"], check=True)
    found, listed = (set(path.read_text().splitlines()) for path in (tmp_path / "found.txt", LISTING))
    assert sorted(listed - found) == [], "these have gone or changed, which breaks programs that use them"
    assert sorted(found - listed) == [], (
        f"these are new: make them private, or keep them for good by running {__file__}"
    )


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else LISTING).write_text("\n".join(listing()) + "\n")

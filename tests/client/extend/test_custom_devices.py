"""Devices made of the user's hooks."""

import logging
import subprocess
import sys

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import AlreadyExistsError, FailedPreconditionError, InvalidArgumentError, UnimplementedError
from support import LOCAL, T0, T1

NAME = "/job:localhost/replica:0/task:0/device:CUSTOM:0"
M, MM = [[1.0, 2.0], [3.0, 4.0]], [[7, 10], [15, 22]]


class Watcher(eg.CustomDevice):
    """Has the four hooks and no others."""

    def __init__(self, underlying=LOCAL, *, strict=False, sealed=False):
        self.underlying, self.strict, self.sealed = underlying, strict, sealed
        self.events, self.calls = [], []

    def copy_on(self, tensor):
        self.events.append("copy_on")
        moved = tensor.to_device(self.underlying)
        return self.wrap(moved, like=moved)

    def copy_off(self, tensor):
        self.events.append("copy_off")
        if self.sealed:
            raise eg.errors.PermissionDeniedError("nothing leaves")
        return self.unwrap(tensor)

    def execute(self, op, inputs):
        self.events.append(op.name)
        self.calls.append((op.attrs, inputs))
        outputs = op.run([self.unwrap(x) if self.holds(x) else x for x in inputs], self.underlying)
        return [self.wrap(output, like=output) for output in outputs]

    def cleanup(self):
        self.events.append("cleanup")


@pytest.fixture
def watcher(device):
    watcher = Watcher(device)
    eg.register_custom_device(NAME, watcher)
    with eg.device(None):
        yield watcher
    watcher.close()


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("/device:CUSTOM:0", InvalidArgumentError),
        ("nonsense", InvalidArgumentError),
        (None, InvalidArgumentError),
        (NAME, AlreadyExistsError),
        (LOCAL, AlreadyExistsError),
        (T1, AlreadyExistsError),
    ],
)
def test_a_partial_or_taken_name_is_refused_and_cleanup_runs_once(ctx, watcher, name, error):
    refused = Watcher()
    with pytest.raises(error):
        eg.register_custom_device(name, refused)
    assert refused.events == ["cleanup"]
    refused.close()
    assert refused.events == ["cleanup"]
    assert watcher.holds(eg.asarray(1.0, device=NAME))


def test_closing_frees_the_name_and_ends_the_device(watcher):
    x = eg.asarray(1.0, device="/device:CUSTOM:0")
    watcher.close()
    watcher.close()
    assert watcher.events == ["copy_on", "cleanup"]
    with pytest.raises(FailedPreconditionError, match="closed"):
        x + x
    with pytest.raises(InvalidArgumentError, match="unknown device"):
        eg.asarray(1.0, device=NAME)


def test_cleanup_runs_at_exit():
    script = f"""import eagerly as eg
class Loud(eg.LoggingDevice):
    def cleanup(self): print("cleaned")
eg.register_custom_device({NAME!r}, Loud({LOCAL!r}))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "cleaned\n"


def test_a_copy_fires_copy_on_and_an_op_fires_execute(watcher, device):
    m = eg.asarray(M).to_device(NAME)
    assert watcher.events == ["copy_on"]
    product = eg.raw_ops.MatMul(m, m, device=NAME)
    assert watcher.events == ["copy_on", "MatMul"]
    ((attrs, inputs),) = watcher.calls
    assert attrs["T"] == eg.float32 and attrs["transpose_a"] is False
    assert [watcher.unwrap(x).numpy().tolist() for x in inputs] == [M, M]
    assert (str(product.device), product.shape, str(watcher.unwrap(product).device)) == (NAME, (2, 2), device)
    assert watcher.unwrap(product).numpy().tolist() == MM


def test_a_variables_whole_life_is_intercepted(watcher):
    with eg.device(NAME):
        variable = eg.Variable(0.0)
    variable.assign(111.0)
    assert variable.item() == 111
    variable.destroy()
    ops = [event for event in watcher.events if not event.startswith("copy")]
    assert ops == ["VarHandleOp", "AssignVariableOp", "AssignVariableOp", "ReadVariableOp", "DestroyResourceOp"]


def test_an_input_pulls_an_op_to_its_custom_device_unless_that_is_strict(ctx):
    lenient, strict = Watcher(), Watcher(strict=True)
    total = eg.ones(1000, device=T0) + eg.asarray(1.0, device=lenient)
    assert lenient.holds(total) and lenient.events == ["copy_on", "copy_on", "AddV2"]
    x = eg.asarray(1.0, device=strict)
    with pytest.raises(InvalidArgumentError, match="only the ops that are placed on it"):
        x + x
    with eg.device(strict):
        assert (x + x).item() == 2


def test_inputs_on_two_custom_devices_are_refused_naming_both():
    first, second = Watcher(), Watcher()
    with pytest.raises(InvalidArgumentError, match=f"{first} and {second}"):
        eg.asarray(1.0, device=first) + eg.asarray(1.0, device=second)


def test_placing_an_op_on_a_cpu_copies_its_input_off(watcher, device):
    x = eg.asarray(2.0, device=watcher)
    with eg.device(device):
        assert (x * 3).item() == 6
    assert watcher.events == ["copy_on", "copy_off"]
    watcher.sealed = True
    with eg.device(device), pytest.raises(eg.errors.PermissionDeniedError, match="nothing leaves"):
        eg.asarray(2.0, device=watcher) * 3


def test_a_device_without_the_hooks_cannot_pack_or_unpack():
    watcher = Watcher()
    with pytest.raises(UnimplementedError, match="assemble"):
        watcher.pack([eg.asarray(1.0)])
    with pytest.raises(UnimplementedError, match="components"):
        watcher.unpack(eg.asarray(1.0, device=watcher))


@pytest.mark.parametrize("hook", ["copy_on", "copy_off", "execute"])
def test_a_hook_that_returns_the_wrong_thing_is_named(hook):
    broken = type("Broken", (Watcher,), {hook: lambda self, first, *rest: first})()
    with pytest.raises(InvalidArgumentError, match=f"`{hook}` of .* must return"):
        eg.exp(eg.asarray(1.0, device=broken)).numpy()


def test_a_tape_sees_each_op_once_and_its_gradient_runs_on_the_device(watcher):
    x = eg.asarray(3.0, device=watcher)
    with eg.GradientTape() as tape:
        tape.watch(x)
        y = x * x
    gradient = tape.gradient(y, x)
    assert watcher.holds(gradient) and gradient.item() == 6


def test_a_function_takes_a_tensor_that_cannot_be_taken_apart(watcher):
    assert eg.function(lambda m: m @ m)(eg.asarray(M, device=watcher)).numpy().tolist() == MM


async def test_a_tensor_on_a_custom_device_can_be_awaited():
    assert await eg.asarray(2.0, device=Watcher()) == 2


def test_the_logging_device_logs_ops_and_copies(device, caplog):
    logged = eg.LoggingDevice(device)
    with caplog.at_level(logging.INFO, "eagerly"), eg.device(logged):
        m = eg.asarray(M)
        assert (m @ m).numpy().tolist() == MM
    copy_on, product, copy_off = caplog.messages
    assert copy_on == f"copy float32[2, 2] from {LOCAL} to {logged}"
    assert product.startswith("MatMul(float32[2, 2], float32[2, 2], ") and "transpose_a=False" in product
    assert copy_off == f"copy float32[2, 2] off {logged}"


def test_logging_devices_can_be_the_members_of_a_parallel_one(ctx):
    lines = []
    replicas = eg.ParallelDevice([eg.LoggingDevice(T0, log=lines.append), T1])
    with eg.device(replicas):
        total = eg.collectives.all_reduce(eg.sum(replicas.shard(np.arange(5))))
    assert [part.item() for part in replicas.unpack(total)] == [10, 10]
    assert any(line.startswith("Sum(int64[3]") for line in lines)

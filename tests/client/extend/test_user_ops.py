import contextlib
import functools
import itertools
import sys

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import AlreadyExistsError, InvalidArgumentError, NotFoundError, PermissionDeniedError, UnknownError
from eagerly_core.plugins import load_plugin
from support import T0, T1, serving

X = np.array([1.0, 2.0, 3.0], np.float32)
POWER = """
import eagerly as eg

@eg.register_op("{name}", shape=lambda x: x, gradient=lambda dy, y, x: dy * {power} * x ** ({power} - 1))
def power(x):
    return x ** {power}
"""
_numbers = itertools.count()


@pytest.fixture
def name():
    """The registry belongs to the process, so each test has an op and a module name of its own."""
    return f"UserOp{next(_numbers)}"


@pytest.fixture
def write(tmp_path, name):
    def write(power, extra=""):
        path = tmp_path / f"{name.lower()}.py"
        path.write_text(POWER.format(name=name, power=power) + extra)
        return path

    return write


def test_an_op_has_inputs_attrs_a_shape_and_a_gradient(name):
    @eg.register_op(
        name,
        shape=lambda x, weight, *, axis: x[:axis] + x[axis + 1 :],
        gradient=lambda dy, y, x, weight, *, axis: (
            eg.broadcast_to(eg.expand_dims(dy * weight, axis=axis), x.shape),
            eg.sum(dy * y / weight),
        ),
    )
    def weighted_sum(x, weight, *, axis: int):
        """Sums, then scales."""
        return x.sum(axis) * weight

    x = np.arange(6.0).reshape(2, 3)
    assert weighted_sum(eg.asarray(x), 0.1, axis=1).numpy().tolist() == [3 * 0.1, 12 * 0.1]
    assert getattr(eg.raw_ops, name)(x=x, weight=2.0, axis=0).numpy().tolist() == [6, 10, 14]
    assert weighted_sum.__doc__ == "Sums, then scales."
    traced = eg.function(lambda x, weight: weighted_sum(x, weight, axis=1))
    assert len(eg.check_gradients(traced, [x, 2.0], order=2)) == 2
    with pytest.raises(InvalidArgumentError, match="needs the attr axis"):
        weighted_sum(x, 1.0)


def test_an_op_may_have_several_results_and_sizes_that_depend_on_the_data(name):
    @eg.register_op(name, shape=[(None,), ()], dtype=[lambda x: x, eg.int64])
    def above(x, *, limit=1.5):
        return x[x > limit], np.sum(x > limit)

    kept, count = above(X)
    assert (kept.numpy().tolist(), count.item(), count.dtype) == ([2, 3], 2, eg.int64)


def test_a_shape_function_need_not_handle_unknown_sizes(name):
    doubled = eg.register_op(name, shape=lambda x: (2 * x[0],))(lambda x: np.tile(x, 2))
    traced = eg.function(lambda x: doubled(x), input_signature=[eg.TensorSpec((None,), eg.float32)])
    assert traced(eg.asarray(X)).numpy().tolist() == [1, 2, 3, 1, 2, 3]
    with pytest.raises(InvalidArgumentError, match="its shape function raised IndexError"):
        doubled(1.0)


@pytest.mark.parametrize(
    "kernel, error, complaint",
    [
        (lambda x: x[:2], InvalidArgumentError, r"returned float32\[2\], but is declared to return float32\[3\]"),
        (lambda x: x.astype(float), InvalidArgumentError, r"returned float64\[3\], but is declared to return float32"),
        (lambda x: None, InvalidArgumentError, "returned None"),
        (lambda x: np.negative(x, out=x), InvalidArgumentError, "tried to change one of its inputs"),
        (lambda x: {}["missing"], UnknownError, r"test_user_ops.py:\d+, raised KeyError: 'missing'"),
        (lambda x: sys.exit(), UnknownError, "raised SystemExit"),
    ],
)
def test_a_kernel_that_misbehaves_gets_a_clear_error(name, kernel, error, complaint):
    x = eg.asarray(X)
    with pytest.raises(error, match=complaint) as raised:
        eg.register_op(name, shape=lambda x: x)(kernel)(x)
    assert raised.value.op == name
    np.testing.assert_array_equal(x, X)


def test_an_input_is_safe_from_ufunc_at_which_ignores_the_read_only_flag(name):
    x = eg.asarray(X)
    with contextlib.suppress(InvalidArgumentError):
        eg.register_op(name)(lambda x: np.add.at(x, [0], 1) or x)(x)
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize(
    "register, error, complaint",
    [
        (lambda name: eg.register_op("Exp")(lambda x: x), AlreadyExistsError, "Exp"),
        (lambda name: eg.register_op(lambda x: x), InvalidArgumentError, "CamelCase"),
        (lambda name: eg.register_op(name)(lambda *xs: xs), InvalidArgumentError, "name each of its inputs"),
        (lambda name: eg.register_op(name)(lambda x, *, n: x), InvalidArgumentError, "give the attr n a default"),
        (lambda name: eg.register_op(name)(lambda x, *, device=1: x), InvalidArgumentError, "cannot be named"),
        (lambda name: eg.register_op(name)(lambda: X), InvalidArgumentError, "needs a dtype"),
        (lambda name: eg.register_op(name, dtype="float7")(lambda x: x), InvalidArgumentError, "supported dtype"),
        (lambda name: eg.register_op(name, gradient=3)(lambda x: x), InvalidArgumentError, "must be a function"),
        (lambda name: eg.register_gradient(name), NotFoundError, "no op is named"),
    ],
)
def test_a_bad_registration_is_refused_and_leaves_nothing_behind(name, register, error, complaint):
    with pytest.raises(error, match=complaint):
        register(name)
    assert not hasattr(eg.raw_ops, name)


def test_an_uploaded_op_runs_and_is_differentiated_on_workers(ctx, write):
    power = ctx.upload_module(write(3)).power
    for device in (T0, T1):
        value, slope = eg.value_and_grad(power)(eg.asarray(X, device=device))
        assert (str(value.device), str(slope.device)) == (device, device)
        assert (value.numpy().tolist(), slope.numpy().tolist()) == ([1, 8, 27], [3, 12, 27])


def test_float_attrs_keep_every_digit_on_workers_in_traces_and_in_saved_graphs(ctx, write, name):
    scaled = f"""
@eg.register_op("{name}Scaled", shape=lambda x: x)
def scaled(x, *, by: float, plus=0.3, more=(1.0, 2.0)):
    return x * by + plus + more[1]
"""
    op = ctx.upload_module(write(2, scaled)).scaled
    for device, by in itertools.product(("/job:localhost", T0), (0.1, 1e300)):
        x = eg.ones(1, dtype=eg.float64, device=device)
        eager = functools.partial(op, by=by, more=(0.5, 0.7))
        traced = eg.function(lambda x, eager=eager: eager(x))
        saved = eg.graph.Function.parse(traced.graph(x).serialize())
        for call in (eager, traced, saved):
            assert call(x).item() == by + 0.3 + 0.7


def test_uploading_again_changes_nothing_unless_the_module_was_edited(ctx, write, tmp_path, name):
    runs, x = tmp_path / "runs", eg.asarray(X, device=T0)
    count = f"with open({str(runs)!r}, 'a') as file: file.write('.')\n"
    for _ in range(2):
        power = ctx.upload_module(write(2, count)).power
    assert len(runs.read_text()) == 1 + len(ctx.tasks())
    before = power(x)
    ctx.upload_module(write(3))
    assert before.numpy().tolist() == [1, 4, 9]
    assert power(x).numpy().tolist() == getattr(eg.raw_ops, name)(x).numpy().tolist() == [1, 8, 27]
    with pytest.raises(InvalidArgumentError, match="failed to load at line 7: ZeroDivisionError"):
        ctx.upload_module(write(4, "1 / 0\n"))
    assert power(x).numpy().tolist() == power(X).numpy().tolist() == [1, 8, 27]


def test_a_worker_that_joins_later_gets_the_module_as_it_was_uploaded(write):
    with eg.LocalCluster(workers=1) as cluster, eg.connect(cluster) as ctx:
        power = ctx.upload_module(write(2)).power
        write(3)
        cluster.add_worker()
        ctx.update_server_def(cluster.server_def)
        assert power(eg.asarray(X, device=T1)).numpy().tolist() == [1, 4, 9]


def test_a_module_that_was_imported_first_is_not_run_twice(ctx, write, monkeypatch):
    path = write(2)
    monkeypatch.syspath_prepend(path.parent)
    module = __import__(path.stem)
    power = module.power
    assert ctx.upload_module(path).power is power
    assert power(eg.asarray(X, device=T0)).numpy().tolist() == [1, 4, 9]


@pytest.mark.parametrize(
    "file, source, error, complaint",
    [
        ("missing.py", None, NotFoundError, "cannot read"),
        ("notes.txt", "", InvalidArgumentError, ".py file"),
        ("unfinished.py", "def f(", InvalidArgumentError, "SyntaxError"),
        ("quits.py", "raise SystemExit", InvalidArgumentError, "SystemExit"),
        ("numpy.py", "", AlreadyExistsError, "rename"),
        ("turtle.py", "", AlreadyExistsError, "rename"),
    ],
)
def test_a_bad_module_is_refused(ctx, tmp_path, file, source, error, complaint):
    if source is not None:
        (tmp_path / file).write_text(source)
    with pytest.raises(error, match=complaint):
        ctx.upload_module(tmp_path / file)


def importable(x):
    return x


def test_a_worker_without_the_op_says_how_to_send_it(ctx, name):
    only_here = eg.register_op(name)(importable)
    with pytest.raises(NotFoundError, match=f"{name}.*upload_module"):
        only_here(eg.asarray(X, device=T0)).numpy()


def test_a_worker_takes_plugins_but_refuses_uploads_unless_told_otherwise(write, tmp_path):
    path, marker = write(2), tmp_path / "ran"
    other = tmp_path / "refused_upload.py"
    other.write_text(f"import os\nwith open({str(marker)!r}, 'a') as file: print(os.getpid(), file=file)\n")
    with (
        serving("worker", "--listen", "127.0.0.1:0", "--plugin", path) as worker,
        eg.connect({"worker": [worker.address]}) as ctx,
    ):
        with pytest.raises(PermissionDeniedError, match="--allow-code"):
            ctx.upload_module(other)
        assert load_plugin(path).power(eg.asarray(X, device=T0)).numpy().tolist() == [1, 4, 9]
    assert str(worker.pid) not in marker.read_text().split()


def test_a_plugin_is_found_by_name_or_said_to_be_missing(write, monkeypatch):
    path = write(2)
    monkeypatch.syspath_prepend(path.parent)
    assert load_plugin(path.stem) is load_plugin(path)
    with pytest.raises(NotFoundError, match=r"no module is named 'no_such\.plugin'"):
        load_plugin("no_such.plugin")
    (path.parent / "needs_more.py").write_text("import not_installed_anywhere")
    with pytest.raises(InvalidArgumentError, match="not_installed_anywhere"):
        load_plugin("needs_more")

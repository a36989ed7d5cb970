"""What an imported module tells PyTorch's autograd is either honoured or refused."""

import random
import re
import types
import warnings

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import EagerlyError, UnimplementedError


@pytest.fixture(scope="module", autouse=True)
def _torch():
    """Imported here, so that collecting the other tests does not wait for it."""
    global torch, checkpoint, Calls, Pair, assert_same, assert_trains_alike
    import torch
    from torch.utils.checkpoint import checkpoint

    from torch_models import Calls, assert_same, assert_trains_alike

    class Pair(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.a, self.b, self.function = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), function

        def forward(self, x):
            return self.function(self.a, self.b, x)

    torch.manual_seed(0)


def write_to_detached(a, b, x):
    h = a(x)
    d = h.detach()
    d[:, 0] = 0
    d += b(x)
    return d.sin() + h.cos()


def write_after_detach(a, b, x):
    h = a(x)
    d = h.detach()
    h += 1
    return h * b(d)


def write_under_no_grad(a, b, x):
    h = a(x)
    with torch.no_grad():
        h.clamp_(-0.5, 0.5)
        h[0] = b(x)[1]
    return b(h)


def write_to_a_weight(a, b, x):
    with torch.no_grad():
        a.weight.mul_(0.5)
    b.weight.detach().clamp_(-0.2, 0.2)
    return b(a(x))


def write_after_no_grad(a, b, x):
    with torch.no_grad():
        target = a(x)
    target += 1
    return target * b(x)


def no_grad_in_autocast(a, b, x):
    with torch.autocast("cpu", enabled=False):
        with torch.no_grad():
            target = a(x)
        return target * b(x)


def views_under_no_grad(a, b, x):
    h = a(x)
    with torch.no_grad():
        h[:, :2].mul_(2)
        scaled = b(h).T
        scaled[0] += 1
        mean = h.mean(0)
    return h * scaled.T - mean


def autocast_in_no_grad(a, b, x):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        target = a(x)
    return target * b(x)


def inference_mode(a, b, x):
    with torch.inference_mode():
        target = a(x)
    return target.clone() * b(x)


def data(a, b, x):
    a.weight.data.clamp_(-0.2, 0.2)
    h = a(x)
    h.data *= 2
    return h.data * b(h)


def reentrant_checkpoint(a, b, x):
    return checkpoint(b, a(x), use_reentrant=True)


@pytest.mark.parametrize(
    "forward",
    [
        *(write_to_detached, write_after_detach, write_under_no_grad, write_to_a_weight, write_after_no_grad),
        *(views_under_no_grad, no_grad_in_autocast, autocast_in_no_grad, inference_mode, data, reentrant_checkpoint),
    ],
)
def test_gradients_stop_where_pytorchs_do(forward):
    module, x = Pair(forward), torch.randn(5, 4)
    model = eg.from_torch(module, (x,))
    assert_trains_alike(module, model, (x,))
    assert_trains_alike(module, model, (x,), wrap=eg.function)
    assert_same(model.state_dict(), module.state_dict())


def test_replacing_a_tensors_data_is_refused():
    def forward(a, b, x):
        h = a(x)
        h.data = h.sign()
        return b(h)

    with pytest.raises(UnimplementedError, match=r"x\.data\.copy_"):
        eg.from_torch(Pair(forward), (torch.randn(5, 4),))


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_the_callers_grad_mode_does_not_reach_the_model(mode):
    module, x = Pair(write_after_no_grad), torch.randn(5, 4)
    with getattr(torch, mode)():
        model = eg.from_torch(module, (x.clone(),))
    assert_trains_alike(module, model, (x,))


def double(gradient):
    return 2 * gradient


def with_own_backward(kind):
    """A module whose layer `a` is behind Python code in the backward pass, and what the error calls that code."""

    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if kind == "function in place":
                ctx.mark_dirty(x.round_())
            return x

        @staticmethod
        def backward(ctx, dy):
            return -dy

    def hooking(x):
        x.register_hook(double)
        return x

    def in_place(x):
        Reverse.apply(x)
        return x

    module = Pair(lambda a, b, x: b(a(x)))
    if kind == "module hook":
        module.a.register_full_backward_hook(lambda *_: None)
        return module, r"backward hook .*lambda.* in a \(Linear\)"
    if kind == "parameter hook":
        module.a.weight.register_hook(double)
        return module, "hook double of the parameter a.weight"
    inner = {"function": Reverse.apply, "function in place": in_place, "tensor hook": hooking}[kind]
    module.a = torch.nn.Sequential(module.a, Calls(inner))
    return module, r"(Function Reverse|tensor hook double) in a.1 \(Calls\)"


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("kind", ["function", "function in place", "module hook", "parameter hook", "tensor hook"])
def test_a_gradient_through_a_backward_of_the_modules_own_is_refused(kind, module_ctx):
    (module, name), x = with_own_backward(kind), torch.randn(6, 4)
    mesh = eg.Mesh(module_ctx.tasks("worker"))
    model, given = eg.from_torch(module, (x,), device=mesh), mesh.shard(x.numpy())

    def gradients(call, sources):
        with eg.GradientTape() as tape:
            loss = eg.sum(call(given))
        return tape.gradient(loss, sources)

    expected = module(x)
    assert_same(model(given), expected)
    assert_same(eg.function(model)(given), expected)
    expected.sum().backward()
    assert_same(gradients(model, model.variables["b.weight"]), module.b.weight.grad)
    for step in (gradients, eg.function(gradients)):
        with pytest.raises(UnimplementedError, match=name):
            step(model, model.variables)
    with pytest.raises(EagerlyError, match=name):
        np.asarray(gradients(eg.function(model), list(model.variables.values()))[0])
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_draw_that_the_import_would_freeze_is_refused(draw):
    with pytest.raises(UnimplementedError, match=r"Pair draws from .*random"):
        eg.from_torch(Pair(lambda a, b, x: a(x) if draw() < 0.5 else b(x)), (torch.ones(2, 4),))


def test_state_outside_a_buffer_is_refused_but_a_result_that_is_only_kept_is_not():
    def step(a, b, x):
        a.last = a(x) + (a.last if carries else 0)
        return b(a.last)

    module, x = Pair(step), torch.ones(2, 4)
    module.a.last, carries = torch.zeros(2, 4), True
    with pytest.raises(UnimplementedError, match=r"a\.last.*register_buffer"):
        eg.from_torch(module, (x,))
    module.a.last, carries = torch.zeros(2, 4), False
    with warnings.catch_warnings(action="ignore"):
        assert_same(eg.from_torch(module, (x,))(x), module(x))


calls = 0


def counts(a, b, x):
    a.count += 1
    return a(x) if a.count < 100 else b(x)


def counts_in_a_global(a, b, x):
    global calls
    calls += 1
    return a(x) * calls


def counts_in_its_class(a, b, x):
    Pair.count += 1
    return a(x) * Pair.count


def counts_in_an_object(a, b, x):
    a.notes.seen["rows"] += len(x)
    return a(x) / a.notes.seen["rows"]


def counts_in_an_array(a, b, x):
    a.array += 1
    return a(x) * float(a.array[0])


def draws_from_its_own_generator(a, b, x):
    return a(x) * a.generator.random()


def carries_from_none(a, b, x):
    a.kept = a(x) if a.kept is None else a(x) + a.kept
    return a.kept


def carries_in_a_new_attribute(a, b, x):
    before, a.new = getattr(a, "new", x), x
    return a(x - before)


def keeps_its_first_input(a, b, x):
    if a.kept is None:
        a.kept = x.detach().mean(0)
    return a(x - a.kept)


def keeps_a_draw(a, b, x):
    if a.kept is None:
        a.kept = torch.rand(4)
    return a(x) * a.kept


def keeps_a_history(a, b, x):
    a.history.append(x)
    return a(sum(a.history))


def differs_at_first(a, b, x):
    layer, a.count = (b if a.count else a), 1
    return layer(x)


def fills_a_cache(a, b, x):
    if a.count < len(x):
        a.count, a.kept = len(x), (x.new_ones(len(x), 4).tril() + torch.arange(4)).to(x)
    return a(x) * a.kept


def keeps_a_result(a, b, x):
    a.kept = a.notes.seen["last"] = a(x)
    return b(a.kept)


def with_state(function):
    module, Pair.count = Pair(function), 0
    vars(module.a).update(count=0, kept=None, history=[], notes=types.SimpleNamespace(seen={"rows": 0}))
    vars(module.a).update(array=np.zeros(1), generator=np.random.default_rng(0))
    return module


def assert_as_it_was(a):
    assert (a.count, a.kept, a.history, a.notes.seen, a.array, calls) == (0, None, [], {"rows": 0}, 0, 0)
    assert not hasattr(a, "new") and Pair.count == 0


@pytest.mark.filterwarnings("ignore:.*assigned during export")
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (counts, "a.count"),
        (counts_in_a_global, "calls"),
        (counts_in_its_class, "Pair.count"),
        (counts_in_an_object, "a.notes.seen['rows']"),
        (counts_in_an_array, "a.array"),
        (draws_from_its_own_generator, "a.generator"),
        (carries_from_none, "a.kept"),
        (carries_in_a_new_attribute, "a.new"),
        (keeps_its_first_input, "a.kept"),
        (keeps_a_draw, "a.kept"),
        (keeps_a_history, "a.history"),
        (differs_at_first, "a.count"),
    ],
)
def test_python_state_that_the_import_would_freeze_is_refused_by_name(function, name):
    module = with_state(function)
    with pytest.raises(UnimplementedError, match=rf"Pair .* {re.escape(name)}.*register_buffer"):
        eg.from_torch(module, (torch.randn(3, 4),))
    assert_as_it_was(module.a)


@pytest.mark.filterwarnings("ignore:.*assigned during export")
@pytest.mark.parametrize("function", [fills_a_cache, keeps_a_result])
def test_python_state_that_changes_no_result_is_allowed(function):
    module = with_state(function)
    model = eg.from_torch(module, (torch.randn(3, 4),))
    assert_as_it_was(module.a)
    for _ in range(2):
        assert_trains_alike(module, model, (torch.randn(3, 4),))


def test_a_hook_behind_a_test_of_requires_grad_is_not_dropped():
    def forward(a, b, x):
        x = x.sin()
        if x.requires_grad:
            x.register_hook(double)
        return a(x) + b(x)

    module, x = Pair(forward), torch.randn(3, 4)
    model = eg.from_torch(module, (x,))
    assert_trains_alike(module, model, (x,))
    with pytest.raises(UnimplementedError, match="tensor hook double"):
        eg.grad(lambda x: eg.sum(model(x)))(eg.asarray(x.numpy()))
    assert "requires_grad" not in vars(torch.Tensor)

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import InvalidArgumentError
from support import T0, T1

RANDOM = np.random.default_rng(0)
START = RANDOM.standard_normal((4, 3))
GRADIENTS = RANDOM.standard_normal((5, 4, 3))


def sgd_by_hand(gradients, learning_rate, momentum=0.0, nesterov=False):
    w, velocity = START, 0
    for g in gradients:
        velocity = momentum * velocity + g
        w = w - learning_rate * (g + momentum * velocity if nesterov else velocity)
    return w


def adam_by_hand(gradients, learning_rate, beta1=0.9, beta2=0.999, epsilon=1e-8, weight_decay=0.0):
    w, m, v = START, 0, 0
    for t, g in enumerate(gradients, 1):
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
        w = w - learning_rate * (m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + epsilon) + weight_decay * w)
    return w


every_optimizer = pytest.mark.parametrize(
    "kind, by_hand, settings",
    [
        (eg.optim.SGD, sgd_by_hand, {}),
        (eg.optim.SGD, sgd_by_hand, {"momentum": 0.9}),
        (eg.optim.SGD, sgd_by_hand, {"momentum": 0.9, "nesterov": True}),
        (eg.optim.Adam, adam_by_hand, {}),
        (eg.optim.Adam, adam_by_hand, {"beta1": 0.5, "beta2": 0.9, "epsilon": 0.1, "weight_decay": 0.2}),
    ],
)


def sparse(rows, values):
    return eg.IndexedSlices(values, rows, START.shape)


@every_optimizer
@pytest.mark.parametrize("traced", [False, True])
def test_steps_follow_the_textbook_formula(device, kind, by_hand, settings, traced):
    w = eg.Variable(START)
    optimizer = kind([w], 0.1, **settings)
    apply = eg.function(optimizer.apply) if traced else optimizer.apply
    for g in GRADIENTS:
        apply([eg.asarray(g)])
    np.testing.assert_allclose(w, by_hand(GRADIENTS, 0.1, **settings), rtol=1e-12)


@every_optimizer
def test_a_sparse_gradient_gives_what_its_dense_form_gives(device, kind, by_hand, settings):
    w, dense = eg.Variable(START), np.zeros((3, 4, 3))
    optimizer = kind(w, 0.1, **settings)
    for step, rows in enumerate([[0, 2, 0], [1, -1, 3], [2, 1, 0]]):
        optimizer.apply(sparse(rows, GRADIENTS[step, :3]))
        np.add.at(dense[step], rows, GRADIENTS[step, :3])
    np.testing.assert_allclose(w, by_hand(dense, 0.1, **settings), rtol=1e-12)


def test_lazy_adam_touches_only_the_rows_of_the_gradient(device):
    w = eg.Variable(START)
    optimizer = eg.optim.Adam(w, 0.1, lazy=True)
    optimizer.apply(sparse([0, 1, 2, 3], GRADIENTS[0]))
    optimizer.apply(sparse([3, -1], GRADIENTS[1, :2]))
    np.testing.assert_allclose(w[:3], adam_by_hand(GRADIENTS[:1], 0.1)[:3])
    np.testing.assert_allclose(w[3], adam_by_hand([GRADIENTS[0], GRADIENTS[1, :2].sum(axis=0)], 0.1)[3])


def test_a_traced_step_sees_a_new_learning_rate(device):
    w = eg.Variable(0.0)
    optimizer = eg.optim.SGD([w], 1.0)
    step = eg.function(lambda: optimizer.apply([eg.asarray(1.0)]))
    step()
    optimizer.learning_rate /= 4
    step()
    assert (w.item(), optimizer.learning_rate) == (-1.25, 0.25)


@every_optimizer
def test_training_resumes_exactly_from_a_checkpoint_of_the_state(tmp_path, kind, by_hand, settings):
    for first, last in ((0, 2), (2, 5)):
        model = {"layers": [eg.Variable(START)]}
        optimizer = kind(model, 0.1, **settings)
        state = {"model": model, "optimizer": optimizer.state}
        if first:
            eg.checkpoint.restore(tmp_path / "state", state)
        for g in GRADIENTS[first:last]:
            optimizer.apply({"layers": [g]})
        eg.checkpoint.save(tmp_path / "state", state)
    np.testing.assert_allclose(model["layers"][0], by_hand(GRADIENTS, 0.1, **settings), rtol=1e-12)


def test_state_lives_with_each_variable(ctx):
    model = {"a": eg.Variable(START, device=T0), "b": eg.Variable(1.0, device=T1)}
    optimizer = eg.optim.Adam(model)
    with eg.transfer_guard("disallow"):
        optimizer.apply({"b": model["b"].read(), "a": None})
    assert optimizer.state.keys() == {"m", "v", "step"}
    for slots in optimizer.state.values():
        assert {key: str(slot.device) for key, slot in slots.items()} == {"a": T0, "b": T1}
    assert [step.item() for step in optimizer.state["step"].values()] == [0, 1]
    assert model["b"].item() == pytest.approx(0.999)


@every_optimizer
def test_a_mirrored_variable_has_state_on_each_member(ctx, kind, by_hand, settings):
    replicas = eg.ParallelDevice([T0, T1])
    w = eg.Variable(START, device=replicas)
    optimizer = kind([w], 0.1, **settings)
    for g in GRADIENTS:
        optimizer.apply([replicas.pack([eg.asarray(g, device=T0), eg.asarray(-g, device=T1)])])
    for part, sign in zip(replicas.unpack(w.read()), (1, -1), strict=True):
        np.testing.assert_allclose(part, by_hand(sign * GRADIENTS, 0.1, **settings), rtol=1e-12)


@pytest.mark.parametrize("dtype", [eg.float16, eg.bfloat16], ids=str)
def test_adam_works_on_16_bit_variables(dtype):
    w = eg.Variable(1.0, dtype=dtype)
    eg.optim.Adam(w, 0.25).apply(eg.asarray(1e-4, dtype=dtype))
    assert (w.dtype, w.item()) == (dtype, 0.75)


def test_a_gradient_that_failed_changes_neither_the_variable_nor_its_state(ctx):
    w = eg.Variable([1.0], device=T0)
    optimizer = eg.optim.Adam([w])
    optimizer.apply([eg.raw_ops.CheckNumerics(w * np.nan, message="gradient")])
    with pytest.raises(InvalidArgumentError, match="gradient"):
        w.numpy()
    assert (w.item(), [slots["0"].item() for slots in optimizer.state.values()]) == (1, [0, 0, 0])


@pytest.mark.parametrize(
    "gradients, complaint",
    [
        (lambda g: [g], "list or tuple of 2"),
        (lambda g: {"a": g, "b": g}, "list or tuple of 2"),
        (lambda g: [g, g[0]], r"gradient of b is float64\[3\], but must be float64\[4, 3\]"),
        (lambda g: [g, "g"], "cannot make a tensor"),
        (lambda g: [None, None], "every gradient is None"),
    ],
)
def test_gradients_that_do_not_fit_change_nothing(gradients, complaint):
    a, b = eg.Variable(START, "a"), eg.Variable(START, "b")
    with pytest.raises(InvalidArgumentError, match=complaint):
        eg.optim.SGD([a, b]).apply(gradients(eg.asarray(START)))
    np.testing.assert_array_equal(a, START)


@pytest.mark.parametrize(
    "make, complaint",
    [
        (lambda w: eg.optim.SGD(0.1), "takes variables"),
        (lambda w: eg.optim.SGD([]), "at least one"),
        (lambda w: eg.optim.SGD([w, w]), "only once"),
        (lambda w: eg.optim.SGD([eg.Variable(1)]), "floating-point"),
        (lambda w: eg.optim.SGD([w], float("nan")), "learning_rate"),
        (lambda w: eg.optim.Adam([w], beta2=1), "beta2 must be a number, at least 0 and below 1"),
    ],
)
def test_bad_settings_are_refused(make, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        make(eg.Variable(1.0))


def test_the_learning_rate_cannot_be_set_while_tracing():
    optimizer = eg.optim.SGD(eg.Variable(1.0), 1.0)

    @eg.function
    def decay():
        optimizer.learning_rate *= 0.5

    with pytest.raises(eg.errors.FailedPreconditionError, match="set it between calls"):
        decay()
    assert optimizer.learning_rate == 1


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    "kind, by_hand, start, settings",
    [
        (eg.optim.SGD, sgd_by_hand, {"momentum": 0.5}, {"momentum": 0.9}),
        (eg.optim.Adam, adam_by_hand, {}, {"beta1": 0.5, "beta2": 0.9, "epsilon": 0.1, "weight_decay": 0.2}),
    ],
)
def test_every_setting_may_be_changed_between_steps(device, kind, by_hand, start, settings, traced):
    w = eg.Variable(START)
    optimizer = kind([w], 1.0, **start)
    apply = eg.function(optimizer.apply) if traced else optimizer.apply
    apply([eg.asarray(START * 0)])
    for step in optimizer.state.get("step", {}).values():
        step.assign(0)
    for name, value in {"learning_rate": 0.1, **settings}.items():
        setattr(optimizer, name, value)
        assert getattr(optimizer, name) == value
    for g in GRADIENTS:
        apply([eg.asarray(g)])
    np.testing.assert_allclose(w, by_hand(GRADIENTS, 0.1, **settings), rtol=1e-12)


def test_a_setting_that_the_optimizer_lacks_or_cannot_take_is_refused():
    optimizer = eg.optim.Adam(eg.Variable(1.0))
    with pytest.raises(AttributeError, match="'lr'"):
        optimizer.lr = 0.1
    with pytest.raises(InvalidArgumentError, match="beta1 must be"):
        optimizer.beta1 = 1


@every_optimizer
@pytest.mark.parametrize("part", [lambda optimizer: optimizer, lambda optimizer: optimizer.state], ids=["all", "state"])
def test_a_checkpoint_restores_the_settings_into_a_traced_step(device, tmp_path, kind, by_hand, settings, part):
    first, second = eg.Variable(START), eg.Variable(START)
    saved, restored = kind([first]), kind([second])
    states = {"w": first, "optimizer": part(saved)}, {"w": second, "optimizer": part(restored)}
    for name, value in {"learning_rate": 0.1, **settings}.items():
        setattr(saved, name, value)
    eg.checkpoint.save(tmp_path / "m", states[0])
    apply = eg.function(restored.apply)
    if kind is eg.optim.Adam:
        apply([eg.asarray(START)])
    eg.checkpoint.restore(tmp_path / "m", states[1])
    for g in GRADIENTS:
        apply([eg.asarray(g)])
    assert restored.learning_rate == 0.1
    np.testing.assert_allclose(second, by_hand(GRADIENTS, 0.1, **settings), rtol=1e-12)


def test_a_checkpoint_without_settings_leaves_them_as_they_are(tmp_path):
    optimizer = eg.optim.SGD([eg.Variable(1.0)], 0.25, momentum=0.5)
    eg.checkpoint.save(tmp_path / "m", {"optimizer": {"momentum": {"0": 2.0}}})
    eg.checkpoint.restore(tmp_path / "m", {"optimizer": optimizer})
    assert (optimizer.learning_rate, optimizer.momentum, optimizer.state["momentum"]["0"].item()) == (0.25, 0.5, 2)


@pytest.mark.parametrize("settings", [{"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}])
def test_a_traced_step_follows_settings_that_change_its_ops(device, settings):
    w = eg.Variable(START)
    optimizer = eg.optim.SGD([w], 0.1)
    apply = eg.function(lambda g: optimizer.apply([g]))
    for name, value in settings.items():
        apply(eg.asarray(START * 0))
        setattr(optimizer, name, value)
    for g in GRADIENTS:
        apply(eg.asarray(g))
    np.testing.assert_allclose(w, sgd_by_hand(GRADIENTS, 0.1, **settings), rtol=1e-12)


def test_clipping_scales_all_gradients_by_their_joint_norm(device):
    sparse = eg.IndexedSlices(np.array([[1.0], [3.0]], np.float32), [1, 1], (2, 1))
    gradients = {"a": eg.asarray([3.0], dtype=eg.float16), "b": sparse, "c": None}
    for limit, factor in ((1.0, 0.2), (9.0, 1)):
        clipped = eg.optim.clip_by_global_norm(gradients, limit)
        np.testing.assert_allclose(clipped["a"].numpy(), [3 * factor], rtol=1e-3)
        np.testing.assert_allclose(clipped["b"].numpy(), [[0], [4 * factor]], rtol=1e-6)
        assert (clipped["a"].dtype, type(clipped["b"]), clipped["c"]) == (eg.float16, eg.IndexedSlices, None)


def test_accumulated_gradients_in_bfloat16_are_those_of_the_whole_batch(device):
    w, x = eg.Variable(np.ones(2, np.float32)), np.arange(8, dtype=np.float32).reshape(4, 2)
    accumulator = eg.optim.Accumulator({"w": w})

    @eg.function
    def add(batch):
        accumulator.add(
            eg.grad(lambda p: eg.mean(eg.astype(batch, eg.bfloat16) @ eg.nn.cast_floats(p, eg.bfloat16)["w"]))({"w": w})
        )

    for _ in range(2):
        for batch in (x[:2], x[2:]):
            add(batch)
        np.testing.assert_array_equal(accumulator.take()["w"].numpy(), x.mean(0), strict=True)


def test_schedules_warm_up_and_fall():
    linear, cosine = (make(1.0, 6, warmup=2, end=0.2) for make in (eg.optim.linear_schedule, eg.optim.cosine_schedule))
    assert [linear(step) for step in range(8)] == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2])
    assert [cosine(step) for step in (2, 3, 4, 9)] == pytest.approx([1, 0.6 + 0.4 * 0.5**0.5, 0.6, 0.2])

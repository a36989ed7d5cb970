"""A loop that reads the rows which it has written. Its gradient copies the whole array for no turn."""

import tracemalloc

import numpy as np
import pytest

import eagerly as eg
from support import T1

TURNS, BATCH, WIDTH = 40, 32, 32
# Each takes the array module, the array and the turn. The loop writes along the second axis if the name says so.
READS = {
    "the last": lambda xp, ys, i: ys[i - 1],
    "two": lambda xp, ys, i: ys[i - 1] * ys[i // 2],
    "repeated": lambda xp, ys, i: ys[xp.stack([i - 1, i // 2, i - 1])].sum(0),
    "a part": lambda xp, ys, i: ys[i - 1, :, :1] * ys[i - 2, 0],
    "fixed": lambda xp, ys, i: ys[0] * ys[1:3].sum(0),
    "second axis": lambda xp, ys, i: ys[:, i - 1] * ys[..., i // 2, :],
}


def arrays(name):
    rng = np.random.default_rng(0)
    start = rng.normal(size=(BATCH, TURNS, WIDTH) if name == "second axis" else (TURNS, BATCH, WIDTH))
    return start, rng.normal(size=(WIDTH, WIDTH)) / 8


def turn(xp, name, i, ys, w):
    ys[(slice(None), i) if name == "second axis" else i] = xp.tanh(READS[name](xp, ys, i) @ w + 0.5)
    return i + 1, ys


def loss_of(name):
    def loss(start, w):
        ys = eg.while_loop(lambda i, _: i < TURNS, lambda i, ys: turn(eg, name, i, ys, w), (3, start * 1))[1]
        return eg.sum(eg.sin(ys))

    return loss


def by_torch(name, order=1):
    import torch  # Here, so that collecting the other tests does not wait for it.

    given = [torch.tensor(each, requires_grad=True) for each in arrays(name)]
    ys = given[0]
    for i in torch.arange(3, TURNS):
        old, ys = ys, ys.clone()
        ys[(slice(None), i) if name == "second axis" else i] = torch.tanh(READS[name](torch, old, i) @ given[1] + 0.5)
    found = torch.autograd.grad(ys.sin().sum(), given, create_graph=True)
    if order == 2:
        found = torch.autograd.grad(found[1].square().sum(), given)
    return [each.detach().numpy() for each in found]


def assert_close(found, expected):
    for each, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(each.numpy(), wanted, atol=1e-10 * abs(wanted).max())


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("where", ["worker", "mesh"])
def test_the_gradient_is_torchs(module_ctx, name, where):
    mesh, (start, w) = eg.Mesh(module_ctx.tasks("worker")), arrays(name)
    given = [eg.asarray(each, device=T1) for each in (start, w)]
    if where == "mesh":
        given = [mesh.shard(start, int(name != "second axis")), mesh.replicate(w)]
    gradient, expected = eg.grad(loss_of(name), (0, 1)), by_torch(name)
    assert_close(eg.function(gradient)(*given), expected)
    assert_close(gradient(*given), expected)


def signature(shape):
    return [eg.TensorSpec(shape, eg.float64), eg.TensorSpec((WIDTH, WIDTH), eg.float64)]


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("shape", [(None, None, WIDTH), (None, None, None)], ids=str)
def test_the_gradient_is_torchs_with_unknown_sizes(device, name, shape):
    gradient = eg.function(eg.grad(loss_of(name), (0, 1)), input_signature=signature(shape))
    assert_close(gradient(*arrays(name)), by_torch(name))


def test_a_write_with_unknown_sizes_is_checked_and_spares_the_values_that_others_hold(device):
    @eg.function(input_signature=[eg.TensorSpec((None, None), eg.float64)] * 2)
    def write(x, rows):
        first, second = eg.asarray(x, copy=True), x * 2
        first[:1] = rows
        second[1:] = rows
        return first, second

    x = eg.asarray(np.ones((2, 2)))
    assert [each.numpy().tolist() for each in (*write(x, np.zeros((1, 2))), x)] == [
        [[0, 0], [1, 1]],
        [[2, 2], [0, 0]],
        [[1, 1], [1, 1]],
    ]
    with pytest.raises(eg.errors.InvalidArgumentError, match="broadcast"):
        write(x, np.zeros((1, 3)))[1].numpy()


@pytest.mark.parametrize("name", ["two", "second axis"])
def test_second_derivatives_and_vmap(device, name):
    start, w = map(eg.asarray, arrays(name))
    curvature = eg.grad(lambda start, w: eg.sum(eg.grad(loss_of(name), 1)(start, w) ** 2), (0, 1))
    assert_close(curvature(start, w), by_torch(name, order=2))
    both = eg.vmap(lambda start: eg.grad(loss_of(name), (0, 1))(start, w))(eg.stack([start, start]))
    assert_close([each[1] for each in both], by_torch(name))


addresses = []


@eg.register_op("NoteRowsAddress", shape=(), dtype=eg.bool, stateful=True)
def note_address(x):
    addresses.append(x.ctypes.data)
    return np.True_


@eg.custom_gradient
def noting_its_gradient(x):
    return x, lambda dy: (note_address(dy), dy)[1]


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("shape", [None, (None, None, WIDTH), (None, None, None)], ids=str)
def test_no_turn_keeps_or_makes_a_whole_array(name, shape):
    """A new sum would be made while the old one lives, and so at another address."""

    def loss(start, w):
        def step(i, ys, _):
            return turn(eg, name, i, noting_its_gradient(ys), w), None

        return eg.sum(eg.scan(lambda carry, x: step(*carry, x), (3, start * 1), eg.zeros(TURNS - 3))[0][1] ** 2)

    gradient, given = (
        eg.function(eg.grad(loss, (0, 1)), input_signature=shape and signature(shape)),
        list(map(eg.asarray, arrays(name))),
    )
    gradient(*given)
    addresses.clear()
    tracemalloc.start()
    try:
        gradient(*given)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < TURNS / 4 * arrays(name)[0].nbytes
    assert len(addresses) == TURNS - 3 and len(set(addresses)) == 1

"""A loss that a collective gave to every member counts once in a gradient."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import eagerly as eg
from eagerly.collectives import Group, all_gather, all_reduce
from support import T0, T1, T2

X, W = np.random.default_rng(0).normal(size=(7, 2)), np.array([0.5, -1.0])
# The gradient of `mean((X @ w) ** 2) + sum(w ** 2)`.
EXPECTED = 2 * X.T @ X @ W / 7 + 2 * W


def summed(x, w, **how):
    return all_reduce(eg.sum((x @ w) ** 2), **how) / 7 + eg.sum(w**2)


def gathered(x, w, **how):
    return eg.mean(all_gather(x @ w, **how) ** 2) + eg.sum(w**2)


def own_share(x, w, **how):
    """It passes through a collective too, but differs between members."""
    return eg.sum((x @ all_reduce(w, "mean", **how)) ** 2) / 7 + eg.sum(w**2) / 3


def gradient_of(loss):
    def gradient(x, w, **how):
        with eg.GradientTape() as tape:
            value = loss(x, w, **how)
        return all_reduce(tape.gradient(value, w), **how)

    return gradient


WAYS = {
    "eager": gradient_of,
    "traced step": lambda loss: eg.function(gradient_of(loss)),
    "traced loss": lambda loss: gradient_of(eg.function(loss)),
}


@pytest.mark.parametrize("loss", [summed, gathered, own_share])
@pytest.mark.parametrize("way", WAYS)
def test_on_a_parallel_device(ctx, loss, way):
    replicas = eg.ParallelDevice([T0, T1, T2])
    x, w = replicas.shard(X), eg.Variable(W, device=replicas)
    with eg.device(replicas):
        found = WAYS[way](loss)(x, w)
    for part in replicas.unpack(found):
        np.testing.assert_allclose(part, EXPECTED)


def test_the_gradient_for_a_replicated_tensor_is_that_on_one_device(ctx):
    replicas = eg.ParallelDevice([T0, T1, T2])
    x, w = replicas.shard(X), eg.asarray(W)
    with eg.GradientTape() as tape:
        tape.watch(w)
        copies = replicas.replicate(w)
        with eg.device(replicas):
            loss = summed(x, copies)
    np.testing.assert_allclose(tape.gradient(loss, w), EXPECTED)


@pytest.mark.parametrize("loss", [summed, gathered, own_share])
@pytest.mark.parametrize("way", WAYS)
def test_among_clients(cluster, loss, way, request):
    def client(rank):
        with eg.connect(cluster), eg.device((T0, T1, T2)[rank]):
            group = Group(request.node.name, size=3, rank=rank)
            x, w = eg.asarray(np.array_split(X, 3)[rank]), eg.Variable(W)
            return WAYS[way](loss)(x, w, group=group).numpy()

    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(client, range(3)):
            np.testing.assert_allclose(found, EXPECTED)

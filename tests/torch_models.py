"""Comparing imported models with PyTorch."""

import numpy as np
import torch
from torch.utils import _pytree as pytree

import eagerly as eg


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def assert_same(found, expected, name=""):
    """Dtypes and shapes are equal, and values differ by no more than float32's rounding in long sums."""
    for got, want in zip(pytree.tree_leaves(found), pytree.tree_leaves(expected), strict=True):
        got, want = np.asarray(got), want.numpy(force=True)
        scale = max(float(np.abs(want[np.isfinite(want)]).max(initial=0)), 0.1) if want.dtype.kind in "fc" else 0
        np.testing.assert_allclose(got, want, rtol=1e-4 * bool(scale), atol=2e-5 * scale, strict=True, err_msg=name)


def assert_trains_alike(module, model, args=(), kwargs=None, place=lambda x: x, wrap=lambda step: step):
    """The outputs, and the gradient of every parameter for a loss that uses all of them."""
    kwargs = kwargs or {}
    expected = module(*args, **kwargs)
    outputs = dict(enumerate(pytree.tree_leaves(expected)))
    weights = {n: torch.randn_like(y) / y.numel() ** 0.5 for n, y in outputs.items() if y.requires_grad}
    module.zero_grad()
    sum((outputs[n] * weight).sum() for n, weight in weights.items()).backward()
    arrays = {n: weight.numpy() for n, weight in weights.items()}

    def step(args, kwargs):
        with eg.GradientTape() as tape:
            found = pytree.tree_leaves(model(*args, **kwargs))
            loss = sum(eg.sum(found[n] * array) for n, array in arrays.items())
        return found, tape.gradient(loss, model.variables)

    found, gradients = wrap(step)(*pytree.tree_map_only(torch.Tensor, lambda x: place(x.numpy()), (args, kwargs)))
    assert_same(found, expected)
    for name, got in gradients.items():
        want = module.get_parameter(name).grad
        if want is None or got is None:
            assert all(each is None or not np.asarray(each).any() for each in (got, want)), name
        else:
            assert_same(got, want.to_dense(), name)

"""Imported ops against PyTorch, on PyTorch's own samples. Set ATEN_SAMPLES to try more of each."""

import os

import numpy as np
import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import eagerly as eg
from torch_models import Calls, assert_same

SAMPLES = int(os.environ.get("ATEN_SAMPLES", "16"))
aten = torch.ops.aten


def core_ops():
    names = (name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    overloads = (getattr(getattr(aten, name), overload or "default") for name, _, overload in names)
    return {op.overloadpacket.__name__ for op in overloads if torch.Tag.core in op.tags}


def functional(*names):
    return [f"nn.functional.{name}" for name in names]


# The entries that reach an op whose name no entry has.
THROUGH = {
    "_adaptive_avg_pool2d": functional("adaptive_avg_pool2d"),
    "_adaptive_avg_pool3d": functional("adaptive_avg_pool3d"),
    "_cdist_forward": ["cdist"],
    "_embedding_bag": functional("embedding_bag"),
    "_fft_c2r": ["fft.irfftn"],
    "_fft_r2c": ["fft.rfftn", "fft.fft"],
    "_log_softmax": ["log_softmax"],
    "_native_batch_norm_legit_no_training": functional("batch_norm"),
    "_pdist_forward": functional("pdist"),
    "_softmax": ["softmax"],
    "_to_copy": ["double", "long"],
    "convolution": functional("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    "index": ["__getitem__"],
    "max_pool2d_with_indices": functional("max_pool1d", "max_pool2d"),
    "max_pool3d_with_indices": functional("max_pool3d"),
    "native_group_norm": functional("group_norm"),
    "upsample_bilinear2d": functional("interpolate"),
    "upsample_nearest2d": functional("interpolate"),
    **dict.fromkeys((f"reflection_pad{rank}d" for rank in (1, 2, 3)), functional("pad")),
    **dict.fromkeys((f"replication_pad{rank}d" for rank in (2, 3)), functional("pad")),
}
FUSED = functional("linear", "layer_norm", "rms_norm", "silu", "cross_entropy", "scaled_dot_product_attention")
# Their values are arbitrary. tests/client/test_from_torch.py checks the distributions of the random ones.
ARBITRARY = {"empty", "empty_strided", "rand", "randn", "randperm", "native_dropout"}

x, image, w = torch.randn(3, 4), torch.randn(2, 4, 5, 5), torch.randn(4, 2, 3, 3)
ALL = [True] * 3
# Calls for the ops that have no samples of their own.
BY_HAND = {
    "_adaptive_avg_pool2d_backward": (aten._adaptive_avg_pool2d_backward, torch.randn(2, 4, 2, 3), image),
    "_local_scalar_dense": (lambda x, n: x * n.item(), x, torch.tensor(3)),
    "alias": (aten.alias, x),
    "avg_pool2d_backward": (aten.avg_pool2d_backward, image[..., :3, :3], image, [2], [2], [1], False, False, None),
    "col2im": (aten.col2im, torch.randn(2, 8, 9), [4, 4], [2, 2], [1, 1], [0, 0], [1, 1]),
    "convolution_backward": (aten.convolution_backward, image, image, w, [4], *[[1, 1]] * 3, False, [0, 0], 2, ALL),
    "copy": (aten.copy, x, torch.arange(4)),
    "embedding_dense_backward": (aten.embedding_dense_backward, x, torch.tensor([1, 0, 1]), 5, 0, True),
    "native_group_norm_backward": (
        lambda dy, x, w: aten.native_group_norm_backward(
            dy, x, *aten.native_group_norm(x, w, w, 2, 4, 25, 2, 1e-5)[1:], w, 2, 4, 25, 2, ALL
        ),
        *(image.cos(), image, x[0]),
    ),
    "native_layer_norm_backward": (
        lambda dy, x, w: aten.native_layer_norm_backward(
            dy, x, [4], *aten.native_layer_norm(x, [4], w, w, 1e-5)[1:], w, w, ALL
        ),
        *(x.cos(), x, x[0]),
    ),
    "resize_": (lambda x: x.clone().resize_(2, 5), x),
    "sym_is_contiguous": (lambda x: x + int(aten.sym_is_contiguous(x.T)), x),
    "sym_numel": (lambda x: x * aten.sym_numel(x), x),
    "sym_size": (lambda x: x * aten.sym_size(x, 1), x),
    "sym_storage_offset": (lambda x: x * aten.sym_storage_offset(x[1]), x),
    "sym_stride": (lambda x: x * aten.sym_stride(x, 0), x),
}  # fmt: skip
CORE = core_ops() - ARBITRARY - BY_HAND.keys()
NAMES = {*CORE, *functional(*CORE), *FUSED, *(name for names in THROUGH.values() for name in names)}
# "partial_views" reads memory that lies outside its input.
ENTRIES = [entry for entry in op_db if entry.name in NAMES and entry.variant_test_name != "partial_views"]


def test_every_core_op_is_tried():
    tried = {entry.name.removeprefix("nn.functional.") for entry in ENTRIES}
    assert CORE - tried - THROUGH.keys() == set()


def check(function, args, kwargs, device, gradients):
    """The tensors among the arguments become the module's inputs."""
    leaves, structure = pytree.tree_flatten((args, kwargs), is_leaf=lambda each: isinstance(each, torch.Size))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def call(*tensors):
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = pytree.tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
        return pytree.tree_leaves(function(*args, **kwargs))

    inputs = [leaves[i].detach().contiguous().clone() for i in places]
    model = eg.from_torch(Calls(call), tuple(inputs), device=device)
    ours = [eg.asarray(each.numpy(), device=device) for each in inputs]
    wanted = [n for n, i in enumerate(places) if gradients and leaves[i].requires_grad]
    expected = call(*(each.requires_grad_(n in wanted) for n, each in enumerate(inputs)))
    with eg.GradientTape() as tape:
        tape.watch([ours[n] for n in wanted])
        found = model(*ours)
        weights = {n: torch.randn_like(y) for n, y in enumerate(expected) if y.requires_grad}
        total = sum(eg.sum(eg.real(found[n] * weight.numpy())) for n, weight in weights.items())
    assert_same(found, expected)
    if weights:
        loss = sum((expected[n] * weight).real.sum() for n, weight in weights.items())
        theirs = torch.autograd.grad(loss, [inputs[n] for n in wanted], materialize_grads=True)
        for got, want in zip(tape.gradient(total, [ours[n] for n in wanted]), theirs, strict=True):
            assert_same(np.zeros_like(want.numpy()) if got is None else got, want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool], ids=str)
@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.full_name)
def test_an_op_on_its_own_samples(entry, dtype, module_ctx):
    if not entry.supports_dtype(dtype, "cpu"):
        pytest.skip("PyTorch does not have it for this dtype")
    if entry.name == "native_layer_norm":  # In float32, PyTorch's own gradient for rows of one element is noise.
        dtype = torch.float64
    gradients = entry.supports_autograd and dtype.is_floating_point
    samples = list(entry.sample_inputs("cpu", dtype, requires_grad=gradients))
    samples = [each for each in samples if not each.kwargs.get("dropout_p")]
    count = SAMPLES if dtype.is_floating_point else max(SAMPLES // 4, 1)
    chosen = [samples[index] for index in sorted(set(np.linspace(len(samples) - 1, 0, count).astype(int)))]
    calls = [((each.input, *each.args), each.kwargs) for each in chosen]

    def all_of(*calls):  # One export for all, since that is the slow part.
        results = [entry.op(*args, **kwargs) for args, kwargs in calls]
        has_ties = entry.name in ("sort", "topk") and not dtype.is_floating_point  # PyTorch leaves their order open.
        return [each.values for each in results] if has_ties else results

    check(all_of, calls, {}, module_ctx.tasks("worker")[0], gradients)


@pytest.mark.parametrize("name", BY_HAND)
def test_an_op_that_has_no_samples(name, module_ctx):
    function, *args = BY_HAND[name]
    check(function, args, {}, module_ctx.tasks("worker")[0], False)

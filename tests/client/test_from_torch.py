"""Models imported from PyTorch, against PyTorch. tests/integration has each op, and many architectures."""

import copy
import subprocess
import sys
import tracemalloc
import types

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import InvalidArgumentError, UnimplementedError


@pytest.fixture(scope="module", autouse=True)
def _torch():
    """Imported here, so that collecting the other tests does not wait for it."""
    global torch, nn, Calls, assert_same, assert_trains_alike
    import torch
    from torch import nn

    from torch_models import Calls, assert_same, assert_trains_alike

    torch.manual_seed(0)


@pytest.fixture(scope="module")
def mesh(module_ctx):
    return eg.Mesh(module_ctx.tasks("worker"))


@pytest.fixture(scope="module")
def worker(module_ctx):
    return module_ctx.tasks("worker")[0]


@pytest.fixture(scope="module")
def language(worker):
    class Language(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(12, 8, padding_idx=0), nn.Linear(8, 12)
            self.head.weight = self.words.weight
            self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
            self.norm = nn.RMSNorm(8).requires_grad_(False)
            self.register_buffer("places", torch.randn(9, 8), persistent=False)
            self.gain = torch.tensor(0.5)

        def forward(self, ids, *, labels, scale=1):
            x = self.layer(self.words(ids) + self.places[: ids.shape[1]], src_key_padding_mask=ids == 0)
            logits = self.head(self.norm(x)) * self.gain * scale
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
            return {"loss": loss, "more": (logits, [logits.argmax(-1)])}

    module, (args, kwargs) = Language(), text(2, 4)
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=8)}
    model = eg.from_torch(module, args, kwargs, {"ids": sizes, "labels": sizes, "scale": None}, device=worker)
    return types.SimpleNamespace(module=module, model=model)


def text(batch, length):
    ids, labels = torch.randint(1, 12, (2, batch, length))
    ids[0, -1], labels[0, 0] = 0, -100
    return (ids,), {"labels": labels, "scale": 2}


@pytest.mark.parametrize("shape", [(2, 4), (1, 3), (5, 8)])
@pytest.mark.parametrize("wrap", [lambda step: step, eg.function], ids=["eager", "traced"])
def test_outputs_and_gradients_at_any_size(language, shape, wrap):
    assert_trains_alike(language.module, language.model, *text(*shape), place=eg.asarray, wrap=wrap)


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("wrap", [lambda step: step, eg.function], ids=["eager", "traced"])
def test_on_a_mesh_with_whole_and_split_weights(language, mesh, axis, wrap):
    model = language.model.placed(mesh, split=lambda name, shape: axis if len(shape) == 2 else None)
    assert model.variables["words.weight"].sharding.axis == (axis and axis % 2)
    assert_trains_alike(language.module, model, *text(5, 6), place=mesh.shard, wrap=wrap)


def test_trained_weights_go_back_and_stay_tied(language, worker):
    model, module, (args, kwargs) = language.model.placed(worker), copy.deepcopy(language.module), text(3, 5)
    assert list(model.variables) == [name for name, each in module.named_parameters() if each.requires_grad]
    assert model.state.keys() - model.variables.keys() == {"norm.weight", "places"}
    with eg.GradientTape() as tape:
        before = model(*args, **kwargs)["loss"]
    eg.optim.SGD(model.variables, 0.05).apply(tape.gradient(before, model.variables))
    module.load_state_dict(model.state_dict())
    after = model(ids=args[0], **kwargs)
    assert after["loss"] < before and isinstance(after["more"][1], list)
    assert_same(after, module(*args, **kwargs))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"ids": np.ones((2, 9), int), "labels": np.ones((2, 9), int)}, "axis 1 of ids is 9, .* at most 8"),
        ({"labels": np.ones((3, 4), int)}, "axis 0 of labels is 3, but must be 2"),
        ({"ids": np.ones((2, 4), np.float32)}, "ids is float32.* imported for int64"),
        ({"ids": np.ones(4, int)}, "with 2 axes"),
        ({"scale": 3}, "scale was fixed at 2"),
        ({"mask": 3}, "imported with the arguments.*mask"),
    ],
)
def test_arguments_that_do_not_fit(language, change, complaint):
    (ids,), kwargs = text(2, 4)
    with pytest.raises(InvalidArgumentError, match=complaint):
        language.model(**{"ids": ids, **kwargs, **change})


def test_sizes_that_the_export_fixed_or_assumed(worker):
    pairs = Calls(lambda x: x.view(-1, 2, 3) if x.shape[0] % 2 == 0 else x)
    model = eg.from_torch(pairs, (torch.ones(6, 3),), dynamic_shapes=(({0: torch.export.Dim.AUTO},),), device=worker)
    assert model(torch.ones(8, 3)).shape == (4, 2, 3)
    with pytest.raises(InvalidArgumentError, match=r"imported for sizes with .*axis 0 of inputs_0, 7"):
        model(torch.ones(7, 3))
    with pytest.raises(InvalidArgumentError, match=r"is 4, but the model was imported for 3; .*dynamic_shapes"):
        model(torch.ones(6, 4))


def test_batch_statistics_are_those_of_the_whole_mesh(mesh):
    module = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(4), nn.MaxPool2d(3, 2, 1))
    x = torch.randn(5, 2, 6, 6)
    model = eg.from_torch(module, (x,), device=mesh)
    assert_trains_alike(module, model, (x,), place=mesh.shard, wrap=eg.function)
    assert model.state["2.num_batches_tracked"].item() == 1
    assert_same(model.state_dict(), module.state_dict())
    inference = model.for_inference()
    assert module.training
    assert_same(inference(mesh.shard(x.numpy())), module.eval()(x))


@pytest.mark.parametrize(("dtype", "top"), [("float16", 600), ("float32", 4e19)])
@pytest.mark.parametrize("where", ["worker", "mesh"])
def test_no_batch_spoils_the_running_statistics(request, where, dtype, top):
    module, x = nn.BatchNorm1d(2).to(getattr(torch, dtype)), np.array([[0, 0], [top, 1]], dtype)
    sizes, device = [{0: torch.export.Dim.DYNAMIC}], request.getfixturevalue(where)
    model = eg.from_torch(module, (torch.tensor(x),), dynamic_shapes=sizes, device=device)
    with pytest.raises(InvalidArgumentError, match="more than one value for each channel"):
        model(x[:1])
    assert_same(model.state_dict(), module.state_dict())
    module.double()
    for batch in (x[:0], x):
        model(batch)
        module(torch.tensor(batch).double())
        for name, expected in module.state_dict().items():
            np.testing.assert_allclose(model.state[name].numpy(), expected, np.finfo(dtype).eps)


def test_dropout_and_random_ops_draw_anew(worker):
    def draw(x):
        kept = torch.native_dropout(x, 0.25, True)
        return nn.functional.dropout(x, 0.25), *kept, torch.rand(4000), torch.randn(4000), torch.randperm(9)

    model = eg.function(eg.from_torch(Calls(draw), (torch.ones(4000),), device=worker))
    first, second = ([each.numpy() for each in model(eg.ones(4000))] for _ in range(2))
    dropped, scaled, mask, uniform, normal, order = first
    assert not any(map(np.array_equal, first, second))
    np.testing.assert_allclose(np.unique(dropped), [0, 4 / 3])
    np.testing.assert_allclose(scaled, mask * 4 / 3)
    np.testing.assert_allclose([dropped.mean(), mask.mean(), uniform.mean(), normal.std()], [1, 0.75, 0.5, 1], 0.07)
    assert sorted(order) == list(range(9))


def test_detach_and_no_grad_stop_gradients(worker):
    class Stopped(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                size = self.weight.abs().sum()
            y = super().forward(x)
            return y * y.detach() / size

    module, x = Stopped(3, 2), torch.randn(4, 3)
    assert_trains_alike(module, eg.from_torch(module, (x,), device=worker), (x,))


@pytest.mark.parametrize("sparse", [False, True])
def test_an_embedding_has_a_sparse_gradient_only_if_pytorchs_has(worker, sparse):
    module, ids = nn.Embedding(9, 2, sparse=sparse), torch.tensor([[1, 4, 1]])
    model = eg.from_torch(module, (ids,), device=worker)
    assert_trains_alike(module, model, (ids,))
    with eg.GradientTape() as tape:
        total = eg.sum(model(ids))
    assert isinstance(tape.gradient(total, model.variables)["weight"], eg.IndexedSlices) == sparse
    with pytest.raises(InvalidArgumentError):
        model(-ids).numpy()


def test_bfloat16_and_writes_to_an_input(worker):
    module, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 2)).bfloat16(), torch.randn(4, 3).bfloat16()
    model = eg.from_torch(module, (x,), device=worker)
    given = eg.asarray(x.float().numpy(), dtype=eg.bfloat16, device=worker)
    found, expected = model(given), module(x)
    assert found.dtype == eg.bfloat16 and given.tolist() == x.tolist()
    np.testing.assert_allclose(found.tolist(), expected.tolist(), atol=2**-6)
    assert torch.equal(model.state_dict()["1.weight"], module[1].weight)


def test_all_missing_ops_are_named_with_their_modules_and_lines():
    first, second = (lambda x: torch.special.airy_ai(x)), (lambda x: torch.histc(x))
    with pytest.raises(UnimplementedError) as raised:
        eg.from_torch(nn.Sequential(Calls(first), Calls(second)), (torch.ones(3),))
    assert raised.match(r"airy_ai.* in 0 \(Calls\), at .*\.py:\d+") and raised.match(r"histc.* in 1 \(Calls\)")


def test_the_client_holds_no_second_copy_of_the_weights(worker):
    module = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(12)))
    model = eg.from_torch(module, (torch.ones(1, 1024),), device=worker)
    tracemalloc.start()
    try:
        model.placed(worker)
        assert tracemalloc.get_traced_memory()[1] < 3 * module[0].weight.nbytes
    finally:
        tracemalloc.stop()


def test_bad_arguments(worker):
    module, x = nn.Linear(2, 2), torch.ones(2)
    with pytest.raises(InvalidArgumentError, match=r"torch\.nn\.Module, not a function"):
        eg.from_torch(lambda x: x, (x,))
    with pytest.raises(InvalidArgumentError, match="are a tuple"):
        eg.from_torch(module, x)
    with pytest.raises(InvalidArgumentError, match="needs a mesh"):
        eg.from_torch(module, (x,), device=worker, split=lambda name, shape: 0)


def test_importing_eagerly_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, eagerly; assert 'torch' not in sys.modules"], check=True)


def test_attention_with_dropout_is_right_on_average(mesh):
    (q, k, v), mask = torch.randn(3, 1, 2, 3, 4), torch.tensor([[True, False, True], [False] * 3, [True] * 3])
    attend = nn.functional.scaled_dot_product_attention
    many = [x.repeat(3000, 1, 1, 1) for x in (q, k, v)]
    model = eg.from_torch(Calls(lambda *inputs: attend(*inputs, dropout_p=0.3)), (*many, mask), device=mesh)
    found = model(*(mesh.shard(x.numpy()) for x in many), mask).numpy()
    np.testing.assert_allclose(found.mean(0), attend(q, k, v, mask)[0], atol=0.1)
    assert found.std(0).max() > 0.2


def test_shapes_that_depend_on_data(mesh):
    module, x = Calls(lambda x: (x[x > 0].view(-1, 1) * 2, x.nonzero(), torch.empty(2, 3).fill_(1))), torch.ones(3)
    model = eg.from_torch(module, (x,), device=mesh)
    x[1] = 0
    assert_same(model(mesh.shard(x.numpy())), module(x))
    with pytest.raises(UnimplementedError, match="depends on data"):
        eg.function(model)(mesh.shard(x.numpy()))

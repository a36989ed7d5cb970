"""The comparisons that a worker passes, on a mesh that splits even tiny tensors."""

import operator

import pytest

import eagerly as eg
from array_api_cases import CASES, OPERATORS, STANDARD, compare, elementwise
from meshes import lower_thresholds


@pytest.fixture
def device(module_ctx, monkeypatch):
    lower_thresholds(monkeypatch)
    with eg.device(eg.Mesh(module_ctx.tasks("worker"))):
        assert eg.asarray([1, 2, 3]).sharding.bounds == (0, 1, 2, 3)
        yield str(eg.zeros(()).device)
    module_ctx.sync()


@pytest.mark.parametrize("name", [name for name in STANDARD if name != "from_dlpack"])
def test_function_agrees_with_the_reference(name, device):
    compare(name, CASES.get(name) or elementwise(name), device, seed=name)


@pytest.mark.parametrize("name", OPERATORS)
def test_operator_agrees_with_the_reference(name, device):
    function = OPERATORS[name]
    compare(getattr(operator, f"__{name}__"), CASES.get(function) or elementwise(function), device, seed=name)

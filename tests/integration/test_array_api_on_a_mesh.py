"""The comparisons that a worker passes, on a mesh that splits even tiny tensors."""

import pytest

import eagerly as eg
from array_api_cases import COMPARED, OPERATORS, compare_function, compare_operator
from meshes import lower_thresholds


@pytest.fixture
def device(module_ctx, monkeypatch):
    lower_thresholds(monkeypatch)
    with eg.device(eg.Mesh(module_ctx.tasks("worker"))):
        assert eg.asarray([1, 2, 3]).sharding.bounds == (0, 1, 2, 3)
        yield str(eg.zeros(()).device)
    module_ctx.sync()


@pytest.mark.parametrize("name", COMPARED)
def test_function_agrees_with_the_reference(name, device):
    compare_function(name, device)


@pytest.mark.parametrize("name", OPERATORS)
def test_operator_agrees_with_the_reference(name, device):
    compare_operator(name, device)

"""Every function of the array API standard, against array-api-strict on seeded random arguments."""

import inspect
import math

import array_api_strict as strict
import numpy as np
import pytest

import eagerly as eg
from array_api_cases import (
    COMPARED,
    DTYPES,
    OPERATORS,
    STANDARD,
    UNDEFINED,
    apply,
    attempt,
    compare_function,
    compare_operator,
    translated,
)


@pytest.mark.parametrize("name", COMPARED)
def test_function_agrees_with_the_reference(name, device):
    compare_function(name, device)


@pytest.mark.parametrize("name", OPERATORS)
def test_operator_agrees_with_the_reference(name, device):
    compare_operator(name, device)


@pytest.mark.parametrize("name", STANDARD)
def test_signature_is_the_standard_one(name):
    ours, theirs = (inspect.signature(getattr(xp, name)).parameters.values() for xp in (eg, strict))
    assert [(each.name, each.kind) for each in ours] == [(each.name, each.kind) for each in theirs]
    for mine, standard in zip(ours, theirs, strict=True):
        if standard.default is not standard.empty:
            assert mine.default == (None if "Undef" in repr(standard.default) else standard.default)


def test_namespace_has_every_name_of_the_newest_revision():
    own_to_the_reference = {"Device", "ArrayAPIStrictFlags", "__version__"}
    missing = {name for name in strict.__all__ if "strict" not in name} - set(dir(eg))
    assert missing <= own_to_the_reference
    assert eg.__array_api_version__ == strict.__array_api_version__
    assert (eg.e, eg.pi, eg.inf, eg.newaxis, math.isnan(eg.nan)) == (math.e, math.pi, math.inf, None, True)


def test_tensor_has_every_method_of_the_standard():
    public = {name for name in vars(type(strict.asarray(0))) if name[0] != "_" or name.endswith("__")}
    assert public - set(dir(eg.Tensor)) <= {"__annotations__", "__dict__", "__buffer__", "__release_buffer__"}


@pytest.mark.parametrize("first", DTYPES)
def test_promotion_follows_the_standard_wherever_that_is_defined(first):
    for second in DTYPES:
        args = (np.dtype(first), np.dtype(second))
        assert eg.can_cast(*args) == apply(strict, "can_cast", args, {})
        expected = attempt(strict, "result_type", args, {})
        assert expected is UNDEFINED or translated(strict, eg.result_type(*args)) == expected

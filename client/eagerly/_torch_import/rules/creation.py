"""New tensors, constant and random."""

from typing import Any

from eagerly import _math as xp
from eagerly import random
from eagerly._tensor import Tensor
from eagerly._torch_import.rules.table import Ints, rule
from eagerly_core import dtypes


def number(value: Any, dtype: Any) -> Any:
    """A Python number as PyTorch stores it in `dtype`."""
    return value if dtype in dtypes.INEXACT else bool(value) if dtype == dtypes.bool_ else int(value)


@rule("full.default", "creates")
def full(shape: Ints, value: Any, *, dtype: Any, device: Any) -> Tensor:
    return xp.full(tuple(shape), number(value, dtype), dtype=dtype, device=device)


@rule("full_like fill.Scalar", "creates")
def _(x: Tensor, value: Any, *, dtype: Any, device: Any) -> Tensor:
    return xp.full_like(x, number(value, dtype), dtype=dtype)


@rule("arange.start_step", "creates")
def _(start: Any, end: Any, step: Any, *, dtype: Any, device: Any) -> Tensor:
    bounds = [int(each) if dtype == dtypes.int64 or isinstance(each, bool) else each for each in (start, end, step)]
    return xp.arange(*bounds, dtype=dtype, device=device)


rule("scalar_tensor", "creates")(lambda value, **where: full((), value, **where))
rule("empty.memory_format empty_strided empty_permuted", "creates")(lambda shape, *_, **where: full(shape, 0, **where))
rule("rand.default", "creates")(lambda shape, **where: random.uniform(tuple(shape), **where))
rule("randn.default", "creates")(lambda shape, **where: random.normal(tuple(shape), **where))
rule("rand_like.default", "creates")(lambda x, **where: random.uniform(x.shape, **where))
rule("randn_like.default", "creates")(lambda x, **where: random.normal(x.shape, **where))
rule("randperm.default", "creates")(lambda count, dtype, device: random.permutation(count, device=device))
rule("randint.low", "creates")(lambda low, high, shape, dtype, device: random.randint(low, high, shape, device=device))
rule("randint.default", "creates")(lambda high, shape, dtype, device: random.randint(0, high, shape, device=device))
rule("bernoulli.default")(lambda p: random.uniform(p.shape, device=p.device) < p)
rule("bernoulli.p")(lambda x, p, generator: random.uniform(x.shape, device=x.device) < p)
rule("uniform.default")(lambda x, low, high, generator: random.uniform(x.shape, low, high, device=x.device))
rule("normal_functional")(lambda x, mean, std, generator: random.normal(x.shape, mean, std, device=x.device))

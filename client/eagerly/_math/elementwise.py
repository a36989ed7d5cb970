"""Elementwise functions. Operands broadcast, and are promoted to one dtype."""

import numpy as np

from eagerly._math.arguments import ArrayLike, cast, public, require_dtype, run, tensor, tensors
from eagerly._operands import assignable, real_dtype
from eagerly._tensor import Tensor, binary_function, unary_function, unchanged
from eagerly_core import dtypes

acos = unary_function("acos", "Acos")
acosh = unary_function("acosh", "Acosh")
asin = unary_function("asin", "Asin")
asinh = unary_function("asinh", "Asinh")
atan = unary_function("atan", "Atan")
atanh = unary_function("atanh", "Atanh")
bitwise_invert = unary_function("bitwise_invert", "Invert")
ceil = unary_function("ceil", "Ceil")
conj = unary_function("conj", "Conj")
cos = unary_function("cos", "Cos")
cosh = unary_function("cosh", "Cosh")
exp = unary_function("exp", "Exp")
expm1 = unary_function("expm1", "Expm1")
floor = unary_function("floor", "Floor")
isfinite = unary_function("isfinite", "IsFinite")
isinf = unary_function("isinf", "IsInf")
isnan = unary_function("isnan", "IsNan")
log = unary_function("log", "Log")
log10 = unary_function("log10", "Log10")
log1p = unary_function("log1p", "Log1p")
log2 = unary_function("log2", "Log2")
logical_not = unary_function("logical_not", "LogicalNot")
negative = unary_function("negative", "Neg")
reciprocal = unary_function("reciprocal", "Reciprocal")
signbit = unary_function("signbit", "SignBit")
sin = unary_function("sin", "Sin")
sinh = unary_function("sinh", "Sinh")
sqrt = unary_function("sqrt", "Sqrt")
square = unary_function("square", "Square")
tan = unary_function("tan", "Tan")
tanh = unary_function("tanh", "Tanh")
trunc = unary_function("trunc", "Trunc")

add = binary_function("add", "AddV2")
atan2 = binary_function("atan2", "Atan2")
bitwise_and = binary_function("bitwise_and", "BitwiseAnd")
bitwise_left_shift = binary_function("bitwise_left_shift", "LeftShift")
bitwise_or = binary_function("bitwise_or", "BitwiseOr")
bitwise_right_shift = binary_function("bitwise_right_shift", "RightShift")
bitwise_xor = binary_function("bitwise_xor", "BitwiseXor")
copysign = binary_function("copysign", "CopySign")
divide = binary_function("divide", "RealDiv")
equal = binary_function("equal", "Equal")
floor_divide = binary_function("floor_divide", "FloorDiv")
greater = binary_function("greater", "Greater")
greater_equal = binary_function("greater_equal", "GreaterEqual")
hypot = binary_function("hypot", "Hypot")
less = binary_function("less", "Less")
less_equal = binary_function("less_equal", "LessEqual")
logaddexp = binary_function("logaddexp", "LogAddExp")
logical_and = binary_function("logical_and", "LogicalAnd")
logical_or = binary_function("logical_or", "LogicalOr")
logical_xor = binary_function("logical_xor", "LogicalXor")
maximum = binary_function("maximum", "Maximum")
minimum = binary_function("minimum", "Minimum")
multiply = binary_function("multiply", "Mul")
nextafter = binary_function("nextafter", "NextAfter")
not_equal = binary_function("not_equal", "NotEqual")
pow = binary_function("pow", "Pow")
remainder = binary_function("remainder", "FloorMod")
subtract = binary_function("subtract", "Sub")


@public
def abs(x: ArrayLike, /) -> Tensor:
    return tensor(x).__abs__()


@public
def positive(x: ArrayLike, /) -> Tensor:
    return +tensor(x)


@public
def sign(x: ArrayLike, /) -> Tensor:
    x = tensor(x)
    return run("DivNoNan", x, cast(abs(x), x.dtype)) if x.dtype in dtypes.COMPLEX else run("Sign", x)


@public
def round(x: ArrayLike, /) -> Tensor:
    x = tensor(x)
    return unchanged(x) if x.dtype in dtypes.INTEGER else run("Round", x)


@public
def real(x: ArrayLike, /) -> Tensor:
    x = require_dtype(tensor(x), dtypes.NUMERIC, "numbers")
    return run("Real", x, Tout=real_dtype(x.dtype)) if x.dtype in dtypes.COMPLEX else unchanged(x)


@public
def imag(x: ArrayLike, /) -> Tensor:
    x = require_dtype(tensor(x), dtypes.COMPLEX, "complex numbers")
    return run("Imag", x, Tout=real_dtype(x.dtype))


@public
def clip(x: ArrayLike, /, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Tensor:
    """The result has the dtype of `x`."""
    clipped = require_dtype(tensor(x), dtypes.REAL | dtypes.TIME, "real numbers or times")
    for op_name, bound in (("Maximum", min), ("Minimum", max)):
        if bound is not None:
            clipped = run(op_name, clipped, Tensor(assignable(_within(bound, clipped.dtype), clipped.dtype)))
    return unchanged(clipped) if min is None and max is None else clipped


def _within(bound: ArrayLike, dtype: dtypes.DType) -> ArrayLike:
    """An int beyond the range of an integer dtype clips like the end of that range."""
    if type(bound) is not int or dtype not in dtypes.INTEGER:
        return bound
    return sorted((np.iinfo(dtype).min, bound, np.iinfo(dtype).max))[1]


@public
def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    return run("SelectV2", tensor(condition), *tensors((x1, x2)))

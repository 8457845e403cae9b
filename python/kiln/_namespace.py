"""The language's public names. Each function works both inside a trace and on real arrays."""

from math import e, inf, nan, pi

from kiln._jit.standalone import standalone, standalone_with_body
from kiln._language.core.spec import Spec
from kiln._language.dtypes import (
    bfloat16,
    bool,
    finfo,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    iinfo,
    int8,
    int16,
    int32,
    int64,
    isdtype,
    uint8,
    uint16,
    uint32,
    uint64,
)
from kiln._language.ops import (
    arrange,
    calls,
    creation,
    elementwise,
    notation,
    products,
    reductions,
    scans,
    sorting,
    views,
)
from kiln._language.ops import attention as _attention

concat = standalone(arrange.concat)
diff = standalone(arrange.diff)
pad = standalone(arrange.pad)
repeat = standalone(arrange.repeat)
roll = standalone(arrange.roll)
stack = standalone(arrange.stack)
take = standalone(arrange.take)
take_along_axis = standalone(arrange.take_along_axis)
tile = standalone(arrange.tile)
tril = standalone(arrange.tril)
triu = standalone(arrange.triu)

call = standalone(calls.call)

cumulative_prod = standalone(scans.cumulative_prod)
cumulative_sum = standalone(scans.cumulative_sum)

arange = standalone(creation.arange)
empty = standalone(creation.empty)
empty_like = standalone(creation.empty_like)
eye = standalone(creation.eye)
full = standalone(creation.full)
full_like = standalone(creation.full_like)
linspace = standalone(creation.linspace)
meshgrid = standalone(creation.meshgrid)
ones = standalone(creation.ones)
ones_like = standalone(creation.ones_like)
result_type = creation.result_type
zeros = standalone(creation.zeros)
zeros_like = standalone(creation.zeros_like)

abs = standalone(elementwise.abs)
acos = standalone(elementwise.acos)
acosh = standalone(elementwise.acosh)
add = standalone(elementwise.add)
asin = standalone(elementwise.asin)
asinh = standalone(elementwise.asinh)
astype = standalone(elementwise.astype)
atan = standalone(elementwise.atan)
atan2 = standalone(elementwise.atan2)
atanh = standalone(elementwise.atanh)
bitwise_and = standalone(elementwise.bitwise_and)
bitwise_invert = standalone(elementwise.bitwise_invert)
bitwise_left_shift = standalone(elementwise.bitwise_left_shift)
bitwise_or = standalone(elementwise.bitwise_or)
bitwise_right_shift = standalone(elementwise.bitwise_right_shift)
bitwise_xor = standalone(elementwise.bitwise_xor)
ceil = standalone(elementwise.ceil)
clip = standalone(elementwise.clip)
conj = standalone(elementwise.conj)
copysign = standalone(elementwise.copysign)
cos = standalone(elementwise.cos)
cosh = standalone(elementwise.cosh)
digamma = standalone(elementwise.digamma)
divide = standalone(elementwise.divide)
equal = standalone(elementwise.equal)
erf = standalone(elementwise.erf)
erfc = standalone(elementwise.erfc)
erfcx = standalone(elementwise.erfcx)
erfinv = standalone(elementwise.erfinv)
exp = standalone(elementwise.exp)
expm1 = standalone(elementwise.expm1)
floor = standalone(elementwise.floor)
floor_divide = standalone(elementwise.floor_divide)
gelu = standalone(elementwise.gelu)
greater = standalone(elementwise.greater)
greater_equal = standalone(elementwise.greater_equal)
hypot = standalone(elementwise.hypot)
i0 = standalone(elementwise.i0)
i0e = standalone(elementwise.i0e)
i1 = standalone(elementwise.i1)
i1e = standalone(elementwise.i1e)
isfinite = standalone(elementwise.isfinite)
isinf = standalone(elementwise.isinf)
isnan = standalone(elementwise.isnan)
less = standalone(elementwise.less)
less_equal = standalone(elementwise.less_equal)
lgamma = standalone(elementwise.lgamma)
log = standalone(elementwise.log)
log1p = standalone(elementwise.log1p)
log2 = standalone(elementwise.log2)
log_ndtr = standalone(elementwise.log_ndtr)
log10 = standalone(elementwise.log10)
logaddexp = standalone(elementwise.logaddexp)
logical_and = standalone(elementwise.logical_and)
logical_not = standalone(elementwise.logical_not)
logical_or = standalone(elementwise.logical_or)
logical_xor = standalone(elementwise.logical_xor)
maximum = standalone(elementwise.maximum)
minimum = standalone(elementwise.minimum)
multiply = standalone(elementwise.multiply)
ndtr = standalone(elementwise.ndtr)
ndtri = standalone(elementwise.ndtri)
negative = standalone(elementwise.negative)
nextafter = standalone(elementwise.nextafter)
not_equal = standalone(elementwise.not_equal)
positive = standalone(elementwise.positive)
pow = standalone(elementwise.pow)
real = standalone(elementwise.real)
reciprocal = standalone(elementwise.reciprocal)
relu = standalone(elementwise.relu)
remainder = standalone(elementwise.remainder)
round = standalone(elementwise.round)
rsqrt = standalone(elementwise.rsqrt)
sigmoid = standalone(elementwise.sigmoid)
sign = standalone(elementwise.sign)
signbit = standalone(elementwise.signbit)
silu = standalone(elementwise.silu)
sin = standalone(elementwise.sin)
sinh = standalone(elementwise.sinh)
sqrt = standalone(elementwise.sqrt)
square = standalone(elementwise.square)
subtract = standalone(elementwise.subtract)
tan = standalone(elementwise.tan)
tanh = standalone(elementwise.tanh)
trunc = standalone(elementwise.trunc)
where = standalone(elementwise.where)

compute = standalone_with_body(notation.compute)
reduce = standalone_with_body(notation.reduce)

argsort = standalone(sorting.argsort)
sort = standalone(sorting.sort)
top_k = standalone(sorting.top_k)

attention = standalone_with_body(_attention.attention)
matmul = standalone(products.matmul)
tensordot = standalone(products.tensordot)
vecdot = standalone(products.vecdot)

all = standalone(reductions.all)
any = standalone(reductions.any)
argmax = standalone(reductions.argmax)
argmin = standalone(reductions.argmin)
count_nonzero = standalone(reductions.count_nonzero)
group_norm = standalone(reductions.group_norm)
layer_norm = standalone(reductions.layer_norm)
log_softmax = standalone(reductions.log_softmax)
logsumexp = standalone(reductions.logsumexp)
max = standalone(reductions.max)
mean = standalone(reductions.mean)
min = standalone(reductions.min)
prod = standalone(reductions.prod)
rms_norm = standalone(reductions.rms_norm)
softmax = standalone(reductions.softmax)
std = standalone(reductions.std)
sum = standalone(reductions.sum)
var = standalone(reductions.var)

broadcast_arrays = standalone(views.broadcast_arrays)
broadcast_to = standalone(views.broadcast_to)
expand_dims = standalone(views.expand_dims)
flip = standalone(views.flip)
matrix_transpose = standalone(views.matrix_transpose)
moveaxis = standalone(views.moveaxis)
permute_dims = standalone(views.permute_dims)
reshape = standalone(views.reshape)
split = standalone(views.split)
squeeze = standalone(views.squeeze)
unstack = standalone(views.unstack)

newaxis = None

__all__ = [
    "Spec",
    "abs",
    "acos",
    "acosh",
    "add",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "attention",
    "bfloat16",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bool",
    "broadcast_arrays",
    "broadcast_to",
    "call",
    "ceil",
    "clip",
    "compute",
    "concat",
    "conj",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cumulative_prod",
    "cumulative_sum",
    "diff",
    "digamma",
    "divide",
    "e",
    "empty",
    "empty_like",
    "equal",
    "erf",
    "erfc",
    "erfcx",
    "erfinv",
    "exp",
    "expand_dims",
    "expm1",
    "eye",
    "finfo",
    "flip",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "full",
    "full_like",
    "gelu",
    "greater",
    "greater_equal",
    "group_norm",
    "hypot",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "iinfo",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "isdtype",
    "isfinite",
    "isinf",
    "isnan",
    "layer_norm",
    "less",
    "less_equal",
    "lgamma",
    "linspace",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_ndtr",
    "log_softmax",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "matmul",
    "matrix_transpose",
    "max",
    "maximum",
    "mean",
    "meshgrid",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "nan",
    "ndtr",
    "ndtri",
    "negative",
    "newaxis",
    "nextafter",
    "not_equal",
    "ones",
    "ones_like",
    "pad",
    "permute_dims",
    "pi",
    "positive",
    "pow",
    "prod",
    "real",
    "reciprocal",
    "reduce",
    "relu",
    "remainder",
    "repeat",
    "reshape",
    "result_type",
    "rms_norm",
    "roll",
    "round",
    "rsqrt",
    "sigmoid",
    "sign",
    "signbit",
    "silu",
    "sin",
    "sinh",
    "softmax",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "subtract",
    "sum",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensordot",
    "tile",
    "top_k",
    "tril",
    "triu",
    "trunc",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unstack",
    "var",
    "vecdot",
    "where",
    "zeros",
    "zeros_like",
]

"""Converts tensors between types as eager does on each device."""

from __future__ import annotations

import torch

from kiln import _core
from kiln._base import libraries
from kiln._torch.fx.values import DTYPES, FLOAT8, HALVES, UnsupportedError, limits_of

_TYPES = {name: dtype for dtype, name in DTYPES.items()}


def convert(builder: _core.TorchBuilder, x: int, dtype: torch.dtype, device: torch.device) -> int:
    source = _TYPES[builder.dtype(x)]
    if dtype in FLOAT8 and source != dtype:
        x = builder.astype(x, "float32")  # eager rounds twice
        if dtype == torch.float8_e4m3fn and libraries.torch_saturates_e4m3():
            for name, bound in zip(("maximum", "minimum"), limits_of(dtype), strict=True):
                x = builder.apply(name, [x, builder.cast(builder.constant(bound), "float32")])
    elif dtype in HALVES and source.itemsize > 2 and source != torch.float32:
        x = builder.astype(x, "float32")  # eager rounds twice
    elif source.is_floating_point and not dtype.is_floating_point and dtype != torch.bool:
        x = _truncated(builder, x, source, dtype, device)
    return builder.astype(x, DTYPES[dtype])


def _truncated(
    builder: _core.TorchBuilder,
    x: int,
    source: torch.dtype,
    dtype: torch.dtype,
    device: torch.device,
) -> int:
    """A tensor whose conversion to `dtype` is eager's, also of values that do not fit.

    C++ leaves those undefined, so they get what the device's instruction gives.
    """
    is_cpu = device.type == "cpu"
    if (not dtype.is_signed and dtype != torch.uint8) or (torch.version.hip and not is_cpu):
        raise UnsupportedError("a conversion whose overflow depends on how PyTorch was built")
    via = torch.int64 if dtype in (torch.int64, torch.uint8) else torch.int32
    if is_cpu:
        # Kiln follows x86, but reaches uint8 through int32. Only a float64 can tell.
        return builder.astype(x, DTYPES[via]) if source == torch.float64 else x
    # Kiln gives the least integer for all that does not fit. NVIDIA's GPUs saturate, and give 0 for
    # NaN unless either type has 64 bits.
    limits = torch.iinfo(via)
    working = "float64" if source == torch.float64 else "float32"
    wide = builder.astype(x, working)
    limit = builder.cast(builder.constant(-float(limits.min)), working)
    greatest, zero = (builder.cast(builder.constant(n), DTYPES[via]) for n in (limits.max, 0))
    whole = builder.astype(wide, DTYPES[via])
    whole = builder.where(builder.apply("greater_equal", [wide, limit]), greatest, whole)
    if source == torch.float64 or via == torch.int64:
        return whole
    return builder.where(builder.apply("isnan", [wide]), zero, whole)

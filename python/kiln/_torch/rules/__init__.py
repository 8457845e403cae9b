"""How each of ATen's operations is built from Kiln's."""

from kiln._torch.rules import (
    arrange,
    attention,
    attention_steps,
    composites,
    convolutions,
    counting,
    overlap_add,
    pointwise,
    pooling,
    products,
    random,
    reductions,
    resampling,
    scans,
    scatters,
    softmax_statistics,
    sorting,
    views,
)

# Importing them fills the table.
__all__ = [
    "arrange",
    "attention",
    "attention_steps",
    "composites",
    "convolutions",
    "counting",
    "overlap_add",
    "pointwise",
    "pooling",
    "products",
    "random",
    "reductions",
    "resampling",
    "scans",
    "scatters",
    "softmax_statistics",
    "sorting",
    "views",
]

"""How numbers are stored. Each format is one file, and these tables give it its name in the options."""

from collections.abc import Callable

from fusestep.formats.base import FP32, FP64, Format
from fusestep.formats.corrected import Corrected, ErrorBits, KahanTerm
from fusestep.formats.halves import Half
from fusestep.formats.int8 import Int8
from fusestep.formats.rounded import Rounded
from fusestep.formats.split import Split

WEIGHT_FORMATS: dict[str, Callable[[Half], Format]] = {
    "master": lambda half: Split(half, 16),
    "master24": lambda half: Split(half, 8),
    "stochastic": lambda half: Rounded(half, stochastic=True),
    "nearest": Rounded,
}

LOADED_WEIGHT_FORMATS: tuple[Callable[[Half], Format], ...] = (
    *WEIGHT_FORMATS.values(),
    lambda half: Corrected(half, KahanTerm()),
    lambda half: Corrected(half, ErrorBits(8)),
    lambda half: Corrected(half, ErrorBits(16)),
)
"""The weight formats that a checkpoint may have: ours, and those of other packages."""

STATE_FORMATS: dict[str, Callable[[bool], tuple[Format, ...]]] = {
    "fp32": lambda nonnegative: (FP32,),
    "bf16": lambda nonnegative: (Rounded(Half.BF16, stochastic=True),),
    "int8": lambda nonnegative: (Int8(nonnegative), Rounded(Half.BF16, stochastic=True)),
}
"""A parameter gets the first that its shape allows."""

DTYPE_FORMATS: dict[str, Format] = {
    "float32": FP32,
    "float64": FP64,
    "complex64": FP32,
    "complex128": FP64,
    "bfloat16": Rounded(Half.BF16),
    "float16": Rounded(Half.FP16),
}
"""How an ordinary tensor of each dtype holds its numbers. A complex number is two real ones."""

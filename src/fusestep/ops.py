"""The functions that a rule may call, beside arithmetic and comparisons."""

from fusestep.language.ops import abs, clamp, lerp, maximum, minimum, rsqrt, sign, sqrt, where

__all__ = ["abs", "clamp", "lerp", "maximum", "minimum", "rsqrt", "sign", "sqrt", "where"]

"""Sums of float32 values with float64's range, but none of its instructions: GeForce cards run those at 1/64 speed.

Terms are scaled by a power of two that comes from the largest. A sum is then two float32 values: a high part, whose
terms are rounded to a grid so coarse that adding them is exact, and a low part, which has what that rounding left.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _exponent(x):
    """Returns e such that |x| < 2 ** (e + 1), from -127 for zero to 128 for inf and NaN."""
    return (x.to(tl.int32, bitcast=True) >> 23 & 255) - 127


@triton.jit
def _power_of_two(exponent):
    """Returns 2 ** exponent, or 0 below float32's normal range."""
    return (tl.maximum(exponent + 127, 0) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _own_sum(terms):
    return tl.sum(tl.sum(terms, 2), 0)


@triton.jit
def _plus_squares(totals, terms):
    """Adds the squares along the last axis, with one fused multiply-add for each."""
    if terms.shape[2] == 1:
        totals = tl.fma(terms, terms, totals)
    else:
        even, odd = tl.split(tl.reshape(terms, [terms.shape[0], terms.shape[1], terms.shape[2] // 2, 2]))
        totals = _plus_squares(_plus_squares(totals, even), odd)
    return totals


@triton.jit
def no_squares(THREADS: tl.constexpr):
    """Returns each thread's sum of no squares. (scale, high, low) stands for (high + low) / scale²."""
    zero = tl.full([THREADS], 0, tl.float32)
    return tl.full([THREADS], 2.0**127, tl.float32), zero, zero


@triton.jit
def add_squares(scale, high, low, terms, RUN: tl.constexpr, MOST: tl.constexpr, PRECISE: tl.constexpr):
    """Adds a tile, of the MOST terms that a thread will get. Unless PRECISE, the sum rounds as float32 does.

    Triton deals out RUN neighbours to each thread in turn. If that is wrong, threads exchange terms, which is slower.
    """
    terms = tl.reshape(terms, [terms.numel // (scale.numel * RUN), scale.numel, RUN])
    largest = tl.minimum(tl.max(tl.max(tl.abs(terms), 2), 0), 2.0**127)
    # Inverting the exponent's bits gives the factor that takes the largest to between 2 and 4.
    inverse = (largest.to(tl.int32, bitcast=True) & 0x7F800000) ^ 0x7F800000
    old = scale.to(tl.int32, bitcast=True)
    new = tl.minimum(old, inverse)
    scale = new.to(tl.float32, bitcast=True)
    ratio = tl.maximum(new - old + 0x3F800000, 0).to(tl.float32, bitcast=True)
    shrink = ratio * ratio
    shrink = tl.maximum(shrink, 2.0**-126)  # so that inf stays inf
    x = terms * scale[None, :, None]
    if PRECISE:
        grid: tl.constexpr = 16.0 * MOST
        kept = tl.fma(high, shrink, grid) - grid
        rounded = tl.fma(x, x, grid) - grid
        low = tl.fma(low, shrink, tl.fma(high, shrink, -kept)) + _own_sum(tl.fma(x, x, -rounded))
        high = kept + _own_sum(rounded)
    else:
        high = tl.fma(high, shrink, _own_sum(_plus_squares(tl.full([x.shape[0], x.shape[1], 1], 0, tl.float32), x)))
    return scale, high, low


@triton.jit
def _pack(high, low, exponent):
    """Returns (high + low) · 2 ** exponent in 64 bits. The exponent takes the place of the low part's last 10."""
    total = tl.where(tl.abs(high) < float("inf"), high + low, high)
    rest = tl.where(tl.abs(high) < float("inf"), low - (total - high), 0.0)
    second = (rest.to(tl.uint32, bitcast=True) + 512) >> 10 << 10 | (exponent & 1023).to(tl.uint32)
    return total.to(tl.int32, bitcast=True).to(tl.int64) << 32 | second.to(tl.int64)


@triton.jit
def unpack(partial):
    """Returns a partial sum as float64."""
    second = partial.to(tl.int32)
    high = (partial >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    low = (second >> 10 << 10).to(tl.float32, bitcast=True)
    factor = (((second << 22 >> 22) + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)
    return (high.to(tl.float64) + low.to(tl.float64)) * factor


@triton.jit
def partial_of_squares(scale, high, low):
    """Adds up the threads' sums of squares."""
    own = -2 * _exponent(scale)
    exponent = tl.max(own + tl.maximum(_exponent(high + low), -64))
    factor = _power_of_two(tl.maximum(own - exponent, -126))
    x = high * factor
    grid: tl.constexpr = 2.0 * scale.numel
    rounded = (x + grid) - grid
    return _pack(tl.sum(rounded), tl.sum(tl.fma(low, factor, x - rounded)), exponent)


@triton.jit
def partial_of_sum(terms):
    exponent = tl.minimum(_exponent(tl.max(tl.abs(terms))), 126)
    x = terms * _power_of_two(-exponent)
    grid: tl.constexpr = 6.0 * terms.numel
    rounded = (x + grid) - grid
    return _pack(tl.sum(rounded), tl.sum(x - rounded), exponent)


@triton.jit
def partial_of_max(terms):
    return tl.max(terms).to(tl.int32, bitcast=True).to(tl.int64) << 32

"""CRC-32 as zip defines it: from ISA-L's SIMD code where it has a wheel, else from zlib."""

import functools
import zlib
from collections.abc import Callable

_POLYNOMIAL = 0xEDB88320
# Polynomials over GF(2) are stored bit-reversed: the top bit is the coefficient of x^0.
_ONE = 1 << 31


def _multiply(left: int, right: int) -> int:
    product = 0
    for power in range(32):
        if left & (_ONE >> power):
            product ^= right
        right = (right >> 1) ^ (_POLYNOMIAL if right & 1 else 0)
    return product


@functools.lru_cache(maxsize=1024)
def _shift(nbytes: int) -> int:
    """Return x^(8 * nbytes), by squaring."""
    if nbytes == 0:
        return _ONE
    half = _shift(nbytes // 2)
    return _multiply(_multiply(half, half), _ONE >> (8 * (nbytes % 2)))


def portable_combine(first: int, second: int, second_nbytes: int) -> int:
    """Return the CRC of two runs of bytes joined, given the CRC of each."""
    return _multiply(first, _shift(second_nbytes)) ^ second


crc32: Callable[..., int]
combine: Callable[[int, int, int], int]
try:
    from isal import isal_zlib

    crc32 = isal_zlib.crc32
    combine = isal_zlib.crc32_combine
except ImportError:
    crc32 = zlib.crc32
    combine = portable_combine

"""Random numbers from the Philox 4x32-10 counter generator, as TensorFlow draws them.

NumPy has only the 4x64 variant, and does not promise the same numbers from one release to the next.
"""

import math
from typing import NamedTuple

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType

_MULTIPLIERS = np.array([[0xD2511F53], [0xCD9E8D57]], np.uint64)
_KEY_STEPS = np.arange(10, dtype=np.uint64)[:, None, None] * np.array([[0x9E3779B9], [0xBB67AE85]], np.uint64)
_LOW, _HALF = np.uint64(0xFFFFFFFF), np.uint64(32)
_CACHED_BLOCKS = 1 << 13  # How many blocks go through the rounds together, so that they stay in cache.
SEEDING_KEY = 0x02461E29_3EC8F720


class Stream(NamedTuple):
    """A 64-bit key and a 128-bit counter. Each value of the counter gives a block of four 32-bit words."""

    key: int
    counter: int

    @classmethod
    def from_seeds(cls, first: int, second: int) -> "Stream":
        mixing = cls(SEEDING_KEY, first % 2**64 | second % 2**64 << 64)
        key, high = mixing.words(4).view("<u8").tolist()
        return cls(key, high << 64)

    def blocks(self, positions: Array) -> Array:
        """A row of four words for each of these uint64 distances from the counter."""
        high, low = map(np.uint64, divmod(self.counter % 2**128, 2**64))
        keys = _KEY_STEPS + np.array([[self.key % 2**32], [self.key >> 32]], np.uint64)
        words = np.empty((len(positions), 4), "<u4")
        for start in range(0, len(positions), _CACHED_BLOCKS):
            lows = positions[start : start + _CACHED_BLOCKS] + low
            counters = np.stack([lows, (lows < low) + high])
            # Words 0 and 2, then words 1 and 3. The upper halves of `odd` hold leftovers, which are masked off.
            even, odd = counters & _LOW, counters >> _HALF
            for key in keys:
                product = (even * _MULTIPLIERS)[::-1]
                np.right_shift(product, _HALF, even)
                even ^= odd
                even ^= key
                even &= _LOW
                odd = product
            for column, values in enumerate((even[0], odd[0], even[1], odd[1])):
                words[start : start + _CACHED_BLOCKS, column] = values
        return words

    def words(self, count: int) -> Array:
        return self.blocks(np.arange(-(-count // 4), dtype=np.uint64)).ravel()[:count]

    def skipping(self, count: int, dtype: DType, truncated: bool) -> "Stream":
        """The stream that starts `count` values later, which is a multiple of 4."""
        return self._replace(counter=self.counter + (64 * count if truncated else count * _width(dtype) // 4))


def _width(dtype: DType) -> int:
    """How many words one value takes."""
    return 2 if dtype.itemsize == 8 else 1


def to_unit(words: Array, dtype: DType) -> Array:
    """Random bits under the sign and exponent of 1.0 give [1, 2)."""
    unsigned = np.dtype(f"u{dtype.itemsize}")
    if _width(dtype) == 2:
        words = words[..., ::2].astype(unsigned) << _HALF | words[..., 1::2]
    one, two = np.array([1, 2], dtype).view(unsigned)
    values: Array = (words.astype(unsigned, copy=False) & (two - one - 1) | one).view(dtype)
    values -= dtype.type(1)
    return values


def _to_normal(words: Array, dtype: DType) -> Array:
    """The Box-Muller transform of each pair along the last axis, in float32 or float64."""
    units = to_unit(words, dtypes.float64 if _width(dtype) == 2 else dtypes.float32)
    radius = np.sqrt(-2 * np.log(np.maximum(units[..., ::2], 1e-7)))
    angle = (units[..., 1::2] * np.float64(2 * math.pi)).astype(units.dtype, copy=False)
    np.multiply(np.sin(angle), radius, units[..., ::2])
    np.multiply(np.cos(angle), radius, units[..., 1::2])
    return units


def uniform(stream: Stream, count: int, dtype: DType) -> Array:
    return to_unit(stream.words(count * _width(dtype)), dtype)


def normal(stream: Stream, count: int, dtype: DType) -> Array:
    return _to_normal(stream.words((count + count % 2) * _width(dtype)), dtype)[:count].astype(dtype, copy=False)


def truncated_normal(stream: Stream, count: int, dtype: DType) -> Array:
    """Normal values of size below 2. Each group of outputs draws from its own range of blocks until it is full."""
    group = 4 // _width(dtype)
    values = np.empty((-(-count // group), group), dtype)
    unfilled, blocks = np.arange(len(values)), 2
    while len(unfilled):
        positions = unfilled[:, None] * 64 * group + np.arange(blocks)
        drawn = _to_normal(stream.blocks(positions.ravel().astype(np.uint64)).reshape(len(unfilled), -1), dtype)
        accepted = np.abs(drawn) < 2
        places = accepted.cumsum(1)
        full = places[:, -1] >= group
        values[unfilled[full]] = drawn[accepted & (places <= group) & full[:, None]].reshape(-1, group)
        unfilled, blocks = unfilled[~full], 2 * blocks
    return values.ravel()[:count]


def _uneven(bits: Array, span: int) -> Array:
    """The positions of bits in the last, incomplete run through a range. They would favour its low end.

    The 32-bit dtypes are drawn only by TensorFlow's ops, which must give TensorFlow's numbers, and so have none.
    """
    return np.flatnonzero(bits > 2**64 - 1 - 2**64 % span if bits.itemsize == 8 else [])


def integers(stream: Stream, count: int, dtype: DType, low: int, high: int) -> Array:
    bits = stream.words(count * _width(dtype)).view(f"<u{dtype.itemsize}")
    while len(uneven := _uneven(bits, high - low)):
        stream = stream._replace(counter=stream.counter + count)
        bits[uneven] = stream.words(2 * len(uneven)).view("<u8")
    values: Array = (bits % (high - low)).astype(dtype) + low
    return values


def integers_at_once(stream: Stream, count: int, dtype: DType, low: int, high: int) -> Array | None:
    """What `integers` gives, or None if it would have to draw some again."""
    bits = stream.words(count * _width(dtype)).view(f"<u{dtype.itemsize}")
    return None if len(_uneven(bits, high - low)) else (bits % (high - low)).astype(dtype) + low


def permutation(stream: Stream, count: int) -> Array:
    """The Fisher-Yates shuffle of 0 to `count` - 1."""
    order = list(range(count))
    partners = np.arange(count) + stream.words(count) % np.arange(count, 0, -1)
    for position, partner in enumerate(partners.tolist()):
        order[position], order[partner] = order[partner], order[position]
    return np.array(order, np.intp)

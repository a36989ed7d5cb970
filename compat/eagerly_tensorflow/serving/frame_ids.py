"""The number by which all tasks know one run of a loop. It is part of the key of each transfer inside it."""

import functools

_MASK = 2**64 - 1
_SEED = 0xDECAFCAFFE
_MULTIPLIER, _SHIFT = 0xC6A4A7935BD1E995, 47


def frame_id(outer_id: int, outer_iteration: int, name: bytes) -> int:
    return _combine(outer_id, _combine(outer_iteration, _murmur64a(name)))


def _combine(a: int, b: int) -> int:
    return (a ^ (b + 0x9E3779B97F4A7800 + (a << 10) + (a >> 4))) & _MASK


@functools.lru_cache(maxsize=256)
def _murmur64a(data: bytes) -> int:
    def scrambled(word: int) -> int:
        word = word * _MULTIPLIER & _MASK
        return word ^ word >> _SHIFT

    state = _SEED ^ len(data) * _MULTIPLIER & _MASK
    for start in range(0, len(data), 8):
        word = int.from_bytes(data[start : start + 8], "little")
        if start + 8 <= len(data):
            word = scrambled(word) * _MULTIPLIER
        state = (state ^ word) * _MULTIPLIER & _MASK
    return scrambled(state ^ state >> _SHIFT)

"""Why the components of a parallel tensor may differ, or are known to be equal."""

from collections.abc import Sequence

from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Tensor

# An origin is a set of these bits, and an op's outputs have those of all its inputs. Components may differ if they
# were DRAWN at random or PACKED from different data. COMBINED marks the result of a collective that was recorded.
COPIED, DRAWN, PACKED, COMBINED = 0, 1, 2, 4


class Parallel:
    """What a tensor on a parallel device holds."""

    __slots__ = ("components", "origin", "unassigned")

    def __init__(self, components: Sequence[Tensor], origin: int) -> None:
        self.components = components
        self.origin = origin
        # For a variable's handle: its first value is yet to come.
        self.unassigned = False

    @property
    def differences(self) -> int:
        return self.origin & (DRAWN | PACKED)

    @property
    def is_uniform(self) -> bool:
        return not self.differences

    def first(self) -> Tensor:
        """The first member's draw. If that member is a parallel device, it is the draw of its own first member."""
        inner = self.components[0]._value.data
        return inner.first() if type(inner) is Parallel and inner.differences == DRAWN else self.components[0]


def known_equal(tensor: Tensor, combined: bool = False) -> Tensor:
    """Notes that a tensor which has just been packed has the same value on every member."""
    tensor._value.data.origin = COMBINED if combined and SCOPE.get().recorders else COPIED
    return tensor

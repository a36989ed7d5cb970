"""The gradient tape."""

from typing import Any, Self

from eagerly._autodiff.recording import Recording
from eagerly._autodiff.shared_loss import shared_seed
from eagerly._runtime import nests
from eagerly._runtime.backend import Value
from eagerly._runtime.scope import SCOPE, scoped
from eagerly._tensor import Operand, Tensor, from_host
from eagerly._variable import Variable, fitting, separated
from eagerly_core import dtypes
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError


class GradientTape:
    """Records the ops of a `with` block, in this thread or asyncio task, so that they can be differentiated.

    It watches every variable, and the tensors that `watch` is given. A tape around a call of `gradient`
    records that too, which gives derivatives of any order. Unless the tape is `persistent`, `gradient`
    may be called once, and releases all that the tape held.
    """

    def __init__(self, persistent: bool = False) -> None:
        self._persistent = persistent
        self._recording = Recording()
        self._spent = False
        # What each tensor held when it was watched, by its id. The gradient is for that, whatever is written later.
        self._as_watched: dict[int, tuple[Operand, Value]] = {}

    def __enter__(self) -> Self:
        scope = SCOPE.get()
        if self._recording in scope.recorders:
            raise FailedPreconditionError("this tape is already recording; to nest tapes, make another")
        self._check_unspent()
        SCOPE.set(scope._replace(recorders=(*scope.recorders, self._recording)))
        return self

    def __exit__(self, *exception: object) -> None:
        scope = SCOPE.get()
        if self._recording in scope.recorders:
            SCOPE.set(scope._replace(recorders=tuple(each for each in scope.recorders if each is not self._recording)))

    def watch(self, tensors: Any) -> None:
        """From now on, records what is computed from a tensor, or from those in nested lists, tuples and dicts."""
        for tensor in nests.flatten(separated(tensors)):
            value = _identity_of(tensor)
            if tensor.dtype not in dtypes.INEXACT and tensor.dtype is not dtypes.resource:
                raise InvalidArgumentError(
                    f"cannot watch {tensor._spec}: only floating-point and complex tensors have gradients"
                )
            self._recording.watch(value)
            self._as_watched[id(tensor)] = tensor, value

    def gradient(self, target: Any, sources: Any, output_gradients: Any = None) -> Any:
        """The gradient of the sum of `target`'s elements, for each of `sources` and nested as they are.

        It is None for a source that was not watched or that the target does not depend on.
        `output_gradients`, nested as `target` is, weights the target's elements in place of ones.

        An op that has no gradient raises NotFoundError, but only if it lies between a source and the target. The
        gradient of `to_device` is the opposite copy; after an automatic copy, the gradient stays where it was
        computed.
        """
        self._check_unspent()
        leaves = nests.flatten(target)
        targets = list(map(self._target, leaves))
        given = [None] * len(targets) if output_gradients is None else nests.flatten(output_gradients, target)
        seeds = list(map(_seed, leaves, given))
        seeds = [shared_seed(*pair, self._recording) for pair in zip(targets, seeds, strict=True)]
        sources = separated(sources)
        known = self._as_watched
        wanted = [known[id(each)][1] if id(each) in known else _identity_of(each) for each in nests.flatten(sources)]
        if not self._persistent:
            self._spent, self._as_watched = True, {}
            self.__exit__()
        found = self._recording.gradients(targets, seeds, wanted, consume=not self._persistent)
        # Two sources may have one gradient, and `+=` on one handle must not change the other.
        return nests.pack(sources, [Tensor(each._value) if type(each) is Tensor else each for each in found])

    def _target(self, operand: Any) -> Value:
        if not isinstance(operand, Operand):
            raise InvalidArgumentError(
                f"what is differentiated must be a tensor, not a {type(operand).__name__}; compute it from tensors, "
                "since no gradient passes through numpy(), item() or float()"
            )
        if isinstance(operand, Tensor):
            return operand._value
        # Reading a variable or densifying slices takes ops, which the tape must see although its block has ended.
        with scoped(recorders=tuple(dict.fromkeys((*SCOPE.get().recorders, self._recording)))):
            return operand._value

    def _check_unspent(self) -> None:
        if self._spent:
            raise FailedPreconditionError(
                "this tape has already given its gradients; use GradientTape(persistent=True) to ask more than once"
            )


def _identity_of(operand: Any) -> Value:
    """What a recording knows a tensor or a variable by."""
    if isinstance(operand, Variable):
        return operand._handle
    if isinstance(operand, Operand):
        return operand._value
    raise InvalidArgumentError(
        f"a tape works on tensors and variables, not on a {type(operand).__name__}; convert host data with eg.asarray"
    )


def _seed(target: Operand, given: Any) -> Value | None:
    if given is None:
        return None
    if not isinstance(given, Operand):
        given = from_host(dtypes.to_array(given, target.dtype), target.device)
    return fitting(given, target._spec, "an output gradient")

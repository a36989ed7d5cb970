"""One exception class for each gRPC status code."""

from typing import ClassVar, TypeVar

from grpc import StatusCode

from eagerly_protos.v1.worker_pb2 import Status

_BY_NUMBER: dict[int, type["EagerlyError"]] = {}
_LONGEST_MESSAGE = 20_000


class EagerlyError(Exception):
    """The base of every error that eagerly raises.

    `code` is a `grpc.StatusCode`. Where they are known, `task`, `op`, `device` and `source` say
    where the failure started; otherwise they are None.
    """

    code: ClassVar[StatusCode] = StatusCode.UNKNOWN

    def __init__(
        self,
        message: str,
        *,
        task: str | None = None,
        op: str | None = None,
        device: str | None = None,
        source: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.task = task
        self.op = op
        self.device = device
        self.source = source
        self._op_id = 0

    def __init_subclass__(cls) -> None:
        _BY_NUMBER.setdefault(cls.code.value[0], cls)

    def __str__(self) -> str:
        lines = [self.message]
        if self.op:
            lines.append(f"  in {self.op}" + (f" on {self.device}" if self.device else ""))
        if self.source:
            lines.append(f"  {self.source}")
        return "\n".join(lines)


class CancelledError(EagerlyError):
    """The work was cancelled."""

    code = StatusCode.CANCELLED


class UnknownError(EagerlyError):
    """A failure with no better code."""

    code = StatusCode.UNKNOWN


class InvalidArgumentError(EagerlyError, ValueError):
    """A wrong shape, dtype, name or value."""

    code = StatusCode.INVALID_ARGUMENT


_Invalid = TypeVar("_Invalid", bound=type[InvalidArgumentError])
# The errors that are also a type that NumPy code catches, by that type and by its name.
_KINDS: dict[type, type[InvalidArgumentError]] = {}
_BY_KIND: dict[str, type[InvalidArgumentError]] = {}


def stands_for_base(kind: _Invalid) -> _Invalid:
    """A kernel's error of this class's second base is raised as this class, on whichever task reads it."""
    _KINDS[kind.__bases__[1]] = _BY_KIND[kind.__bases__[1].__name__] = kind
    return kind


@stands_for_base
class BadIndexError(InvalidArgumentError, IndexError):
    """An index that is out of range or of the wrong kind. Python code expects an IndexError for those."""


class DeadlineExceededError(EagerlyError):
    """A wait reached its timeout."""

    code = StatusCode.DEADLINE_EXCEEDED


class NotFoundError(EagerlyError):
    """No op, file, key or variable has that name."""

    code = StatusCode.NOT_FOUND


class AlreadyExistsError(EagerlyError):
    """The name is taken."""

    code = StatusCode.ALREADY_EXISTS


class PermissionDeniedError(EagerlyError):
    """The server was not started with the right to do this."""

    code = StatusCode.PERMISSION_DENIED


class ResourceExhaustedError(EagerlyError):
    """Memory, disk or a stated limit ran out."""

    code = StatusCode.RESOURCE_EXHAUSTED


class FailedPreconditionError(EagerlyError):
    """The object is not in a state that allows this."""

    code = StatusCode.FAILED_PRECONDITION


class AbortedError(EagerlyError):
    """The state is gone: its worker restarted or left, or its lease ended."""

    code = StatusCode.ABORTED


class OutOfRangeError(EagerlyError):
    """A position lies past the end."""

    code = StatusCode.OUT_OF_RANGE


class UnimplementedError(EagerlyError):
    """This is not supported."""

    code = StatusCode.UNIMPLEMENTED


class InternalError(EagerlyError):
    """An invariant was broken."""

    code = StatusCode.INTERNAL


class UnavailableError(EagerlyError):
    """A task cannot be reached."""

    code = StatusCode.UNAVAILABLE


class DataLossError(EagerlyError):
    """Stored data is truncated or altered."""

    code = StatusCode.DATA_LOSS


class UnauthenticatedError(EagerlyError):
    """The token is missing or wrong."""

    code = StatusCode.UNAUTHENTICATED


def error_class(code: int) -> type[EagerlyError]:
    return _BY_NUMBER.get(code, UnknownError)


def as_error(exception: BaseException) -> EagerlyError:
    """Gives a code to whatever a kernel raised. NumPy reports bad operands with built-in exceptions."""
    if isinstance(exception, EagerlyError):
        return exception
    if isinstance(exception, MemoryError):
        return ResourceExhaustedError(str(exception) or "out of memory")
    if isinstance(exception, ValueError | TypeError | IndexError | ArithmeticError):
        return _KINDS.get(type(exception), InvalidArgumentError)(str(exception))
    return UnknownError(f"{type(exception).__name__}: {exception}")


def to_status(error: EagerlyError) -> Status:
    return Status(
        code=error.code.value[0],
        message=error.message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode(),
        task=error.task or "",
        op_id=error._op_id,
        op=error.op or "",
        device=error.device or "",
        source=error.source or "",
        kind=next((name for name, kind in _BY_KIND.items() if type(error) is kind), ""),
    )


def from_status(status: Status) -> EagerlyError:
    """A new exception each time, so that no stored error gathers tracebacks and the tensors in them."""
    error = (_BY_KIND.get(status.kind) or error_class(status.code))(
        status.message,
        task=status.task or None,
        op=status.op or None,
        device=status.device or None,
        source=status.source or None,
    )
    error._op_id = status.op_id
    return error

"""Finding out what Python code reads while it is traced.

`sys.settrace` reports each instruction of the user's code before it runs, but not the interpreter's stack. So the
loads are repeated here on a stack of our own, which is enough to follow `self.layers[i].scale`. Any other instruction
counts as using everything on that stack, which errs on the side of tracing again.
"""

import contextlib
import dis
import functools
import gc
import operator
import os
import sys
import types
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from eagerly._tracing.guards import MISSING, UNKNOWN, Guard, Guards, cell_contents, item_of
from eagerly._tracing.reads import Getter, Reads
from eagerly_core.graph.frames import in_library

T = TypeVar("T")

# These and Python's own modules keep caches and counters, which say nothing about a trace.
_NOT_THE_USERS = {"eagerly", "eagerly_core", "eagerly_server", "ml_dtypes", "numpy"}
# These few of Python's modules read the user's objects.
_READ_FOR_THEIR_CALLER = {"collections", "_collections_abc", "configparser", "copy", "dataclasses", "os"}
_STANDARD_LIBRARY = (os.path.dirname(os.__file__), "<frozen ")
_SKIPPED = {"NOP", "RESUME", "PUSH_NULL", "NOT_TAKEN", "COPY_FREE_VARS", "MAKE_CELL"}
_BY_NAME = (getattr, hasattr, vars)


class _Instruction(NamedTuple):
    name: str
    argument: Any
    # It loads the target of an augmented assignment, such as `count += 1`.
    update: bool
    offset: int


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType, filename: str) -> dict[int, _Instruction]:
    """The instructions that matter, by offset. Equal code objects may come from different files."""
    listed = list(dis.get_instructions(code))
    stored = {each.positions for each in listed if each.opname.startswith("STORE_")}
    found: dict[int, _Instruction] = {}
    following = None
    for each in reversed(listed):
        name = "BINARY_SUBSCR" if each.opname == "BINARY_OP" and each.argrepr == "[]" else each.opname
        if name == "EXTENDED_ARG":
            if following is not None:
                found[each.offset] = following
        elif name in _SKIPPED or (name == "COPY" and following is not None and following.update):
            following = following if name == "COPY" else None
        else:
            update = each.positions in stored and name in ("LOAD_ATTR", "LOAD_DEREF", "LOAD_GLOBAL", "BINARY_SUBSCR")
            following = found[each.offset] = _Instruction(name, each.argval, update, each.offset)
    return found


def unobserved(function: Callable[..., T], *arguments: Any) -> T:
    """Calls library code that cannot lead back to the user's. Python 3.11 runs it twice as fast without the hook."""
    hook = sys.gettrace()
    if sys.version_info >= (3, 12) or getattr(getattr(hook, "__self__", None), "previous", True) is not None:
        return function(*arguments)
    sys.settrace(None)
    try:
        return function(*arguments)
    finally:
        sys.settrace(hook)


@contextlib.contextmanager
def observing(guards: Guards) -> Iterator[None]:
    """Adds guards for what the user's code reads inside the block, in this thread."""
    observer = _Observer(sys.gettrace())
    hook = observer.hook
    # Python 3.12 reports instructions only if some frame has asked for them before the hook is set.
    sys._getframe().f_trace_opcodes = True
    sys.settrace(hook)
    try:
        yield
    finally:
        if sys.gettrace() is hook:
            sys.settrace(observer.previous)
        else:
            guards.add(Guard("a debugger's hook", object, None))
        observer.hook = None
    observer.finish(guards)


class _Observer:
    def __init__(self, previous: Any) -> None:
        # A debugger or a coverage tool, which still gets its events.
        self.previous = previous
        self.hook: Any = self._called
        self.reads = Reads()
        self.running = 0
        # Frames that have closure variables, each with what it did to them. Cells can be found only after a return.
        self.closures: dict[FrameType, list[tuple[str, str, Any]]] = {}
        self._nested: set[CodeType] = set()
        self._seen: set[CodeType] = set()

    def _called(self, frame: FrameType, event: str, argument: Any) -> Any:
        theirs = None
        if self.previous is not None:
            theirs = self.previous(frame, event, argument)
            sys.settrace(self.hook)
        code = frame.f_code
        if in_library[code.co_filename] or not _is_users(frame):
            return theirs
        if code not in self._seen:
            self._seen.add(code)
            self._nested.update(each for each in code.co_consts if isinstance(each, CodeType))
        self.reads.from_outside([frame.f_globals, *(() if self.running else frame.f_locals.values())])
        if code.co_freevars:
            self.closures.setdefault(frame, [])
        self.running += 1
        frame.f_trace = step = _Frame(self, code, theirs)
        frame.f_trace_opcodes = True
        return step

    def finish(self, guards: Guards) -> None:
        while self.closures:
            self._note_cells(*self._oldest())
        self.reads.finish(guards)

    def _oldest(self) -> tuple[FrameType, list[tuple[str, str, Any]]]:
        frame = next(iter(self.closures))
        return frame, self.closures.pop(frame)

    def _note_cells(self, frame: FrameType, events: list[tuple[str, str, Any]]) -> None:
        code = frame.f_code
        for function in gc.get_referents(frame):
            if isinstance(function, types.FunctionType) and function.__code__ is code:
                cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
                if code not in self._nested:
                    self.reads.from_outside(cells.values())
                for kind, name, value in events:
                    if kind == "assigned":
                        self.reads.assigned(cells[name], cell_contents, None)
                    else:
                        self.reads.note(cells[name], cell_contents, None, name, value, kind == "updated")
                return


def _is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in _READ_FOR_THEIR_CALLER:
        return frame.f_back is not None and isinstance(frame.f_back.f_trace, _Frame)
    is_standard = package in sys.stdlib_module_names and frame.f_code.co_filename.startswith(_STANDARD_LIBRARY)
    # A named tuple's constructor is generated code, in a module of its own.
    return not (is_standard or package in _NOT_THE_USERS or package.startswith("namedtuple_"))


class _Frame:
    """The trace function of one frame of the user's code."""

    def __init__(self, observer: _Observer, code: CodeType, theirs: Callable[..., Any] | None) -> None:
        self._observer, self._reads, self._theirs = observer, observer.reads, theirs
        self._instructions = _instructions(code, code.co_filename)
        self._stack: list[Any] = []
        self._last: _Instruction | None = None

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "opcode":
            instruction = self._instructions.get(frame.f_lasti)
            # An instruction with a long argument may be reported at its prefix and again at its own offset.
            if instruction is not None and instruction is not self._last:
                self._last = instruction
                self._follow(frame, *instruction[:3])
            return self
        if event == "return":
            self._observer.running -= 1
            self._use_all()
            frame.f_trace = None
        if self._theirs is not None:
            self._theirs = self._theirs(frame, event, argument)
        return None if event == "return" else self

    def _pop(self) -> Any:
        return self._stack.pop() if self._stack else UNKNOWN

    def _follow(self, frame: FrameType, name: str, argument: Any, update: bool) -> None:
        reads, push = self._reads, self._stack.append
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            push(argument)
        elif name.startswith("LOAD_FAST"):
            for local in argument if isinstance(argument, tuple) else (argument,):
                push(frame.f_locals.get(local, UNKNOWN))
        elif name == "LOAD_GLOBAL":
            value = frame.f_globals.get(argument, MISSING)
            found = reads.note(frame.f_globals, dict.get, argument, argument, value, update)
            push(frame.f_builtins.get(argument, UNKNOWN) if value is MISSING else found)
        elif name in ("LOAD_DEREF", "STORE_DEREF"):
            self._follow_cell(frame, name, argument, update)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            push(reads.attribute(self._pop(), argument, update))
        elif name == "BINARY_SUBSCR":
            key = self._pop()
            push(reads.item(self._pop(), key, update))
        elif (name == "BUILD_SLICE" and argument == 2) or name == "BINARY_SLICE":
            bounds = self._pop(), self._pop()
            for bound in bounds:
                reads.use(bound)
            push(slice(*bounds[::-1]) if name == "BUILD_SLICE" else reads.item(self._pop(), slice(*bounds[::-1])))
        elif name == "IMPORT_NAME":
            self._use_all()
            self._stack.append(sys.modules.get(argument, UNKNOWN))
            reads.from_outside(self._stack)
        elif name == "IMPORT_FROM" and self._stack:
            push(reads.attribute(self._stack[-1], argument))
        elif name == "CONTAINS_OP" and self._stack and type(self._stack[-1]) is dict:
            owner = self._pop()
            reads.item(owner, self._pop())
        elif name == "MATCH_CLASS":
            named, kind = self._pop(), self._pop()
            self._use_all()
            for attribute in (
                *getattr(kind, "__match_args__", ())[:argument],
                *(named if type(named) is tuple else ()),
            ):
                reads.attribute(UNKNOWN, attribute)
        elif name == "STORE_FAST":
            if type(value := self._pop()) is Getter:
                reads.use(value.owner)
        else:
            if name == "STORE_ATTR":
                reads.assigned(self._pop(), getattr, argument)
            elif name == "STORE_GLOBAL":
                reads.assigned(frame.f_globals, dict.get, argument)
            elif name == "STORE_SUBSCR":
                key, owner = self._pop(), self._pop()
                reads.assigned(owner, item_of, key)
                self._stack += [key] if isinstance(owner, dict | list) else [key, owner]
            self._use_all()

    def _follow_cell(self, frame: FrameType, name: str, variable: str, update: bool) -> None:
        value = frame.f_locals.get(variable, MISSING)
        if variable in frame.f_code.co_freevars:
            kind = "assigned" if name == "STORE_DEREF" else "updated" if update else "read"
            self._observer.closures[frame].append((kind, variable, value))
        if name == "STORE_DEREF":
            self._pop()
        else:
            self._stack.append(UNKNOWN if value is MISSING or (update and isinstance(value, list)) else value)

    def _use_all(self) -> None:
        """A few calls are known to read less than all that they are given, or to read attributes by name."""
        reads, stack, self._stack = self._reads, self._stack, []
        is_call = self._last is not None and "CALL" in self._last.name
        while stack:
            value = stack.pop(0)
            first, second = [*stack, UNKNOWN, UNKNOWN][:2]
            if value is len and is_call and len(stack) == 1 and reads.length(first):
                return
            if type(value) is Getter:
                reads.use(reads.item(value.owner, first) if is_call else value.owner)
                continue
            reads.use(value)
            if any(value is each for each in _BY_NAME) or type(value) is operator.attrgetter:
                if type(second) is str and is_call:
                    reads.use(reads.attribute(first, second))
                else:
                    reads.all_attributes(first)

"""A traced function is traced again when something that it read has changed, and only then."""

import array
import collections
import contextvars
import copy
import dataclasses
import functools
import operator
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import eagerly as eg

SCALE = 2.0


class Plain:
    shared = 2.0

    def __init__(self):
        self.scale = 2.0

    @property
    def doubled(self):
        return self.scale * 2

    def apply(self, x):
        return x * self.scale

    __call__ = apply


class Slotted:
    __slots__ = ("scale",)

    def __init__(self):
        self.scale = 2.0


@dataclasses.dataclass
class Settings:
    scale: float = 2.0


class Registry:
    def __init__(self):
        self._items = {"scale": 2.0}

    def __getattr__(self, name):
        return self._items[name]


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


def scale_attribute(owner):
    owner.scale = 3.0


def scale_item(owner):
    owner["scale"] = 3.0


def cached_dict():
    return functools.lru_cache(maxsize=2)(lambda: {"scale": 2.0})


def matched(owner, x):
    match owner:
        case Plain():
            return x
        case Settings(scale):
            return x * scale


def local():
    made = threading.local()
    made.scale = 2.0
    return made


def proxied():
    return (items := {"scale": 2.0}), types.MappingProxyType(items)


def ordered():
    return collections.OrderedDict(a=2.0, b=3.0)


GET_SCALE = operator.attrgetter("scale")

# What is read from, how the traced code reads it, and a change to it.
CASES = {
    "attribute": (Plain, lambda o, x: x * o.scale, scale_attribute),
    "slot": (Slotted, lambda o, x: x * o.scale, scale_attribute),
    "property": (Plain, lambda o, x: x * o.doubled, scale_attribute),
    "method": (Plain, lambda o, x: o.apply(x), scale_attribute),
    "replaced method": (Plain, lambda o, x: o.apply(x), lambda o: setattr(o, "apply", eg.negative)),
    "shadowed class attribute": (Plain, lambda o, x: x * o.shared, lambda o: setattr(o, "shared", 3.0)),
    "getattr": (Plain, lambda o, x: x * getattr(o, "extra", 2.0), lambda o: setattr(o, "extra", 3.0)),
    "computed name": (Plain, lambda o, x: x * getattr(o, "".join(["sc", "ale"])), scale_attribute),
    "vars": (Plain, lambda o, x: x * vars(o)["scale"], scale_attribute),
    "__getattr__": (Registry, lambda o, x: x * o.scale, lambda o: scale_item(o._items)),
    "dict with attributes": (lambda: AttributeDict(scale=2.0), lambda o, x: x * o.scale, scale_item),
    "asdict": (Settings, lambda o, x: x * dataclasses.asdict(o)["scale"], scale_attribute),
    "result of a call": (Plain, lambda o, x: x * (lambda: o)().scale, scale_attribute),
    "module": (lambda: types.SimpleNamespace(scale=2.0), lambda o, x: x * o.scale, scale_attribute),
    "item": (lambda: {"scale": 2.0}, lambda o, x: x * o["scale"], scale_item),
    "get": (dict, lambda o, x: x * o.get("scale", 2.0), scale_item),
    "keywords": (lambda: {"scale": 2.0}, lambda o, x: x * Settings(**o).scale, scale_item),
    "chain map": (lambda: collections.ChainMap({"scale": 2.0}), lambda o, x: x * o["scale"], scale_item),
    "layer of a list": (lambda: [Plain(), Plain()], lambda o, x: sum(f(x) for f in o), lambda o: scale_attribute(o[1])),
    "computed index": (lambda: [Plain()], lambda o, x: x * o[len(o) - 1].scale, lambda o: scale_attribute(o[0])),
    "longer list": (lambda: [2.0], lambda o, x: x * sum(o), lambda o: o.append(1.0)),
    "last of a list": (lambda: [2.0], lambda o, x: x * o[-1], lambda o: o.append(1.0)),
    "array": (lambda: np.ones(2), lambda o, x: x * o, lambda o: o.fill(3)),
    "rows of an array": (lambda: np.ones(4), lambda o, x: x * o[1:3] * o[-1], lambda o: o.fill(3)),
    "rebound tensor": (lambda: [eg.ones(2)], lambda o, x: x * o[0], lambda o: o.__setitem__(0, eg.zeros(2))),
    "rebound variable": (lambda: [eg.Variable(2.0)], lambda o, x: x * o[0], lambda o: o.insert(0, eg.Variable(3.0))),
    "written tensor": (lambda: eg.ones(2), lambda o, x: x * o, lambda o: o.__iadd__(1)),
    "base of a view": (lambda: [t := eg.ones(3), t[1:]], lambda o, x: x * o[1], lambda o: o[0].__iadd__(1)),
    "cached object": (lambda: functools.cache(Plain), lambda o, x: x * o().scale, lambda o: scale_attribute(o())),
    "cached dict": (cached_dict, lambda o, x: x * o()["scale"], lambda o: scale_item(o())),
    "match": (Settings, matched, scale_attribute),
    "thread local": (local, lambda o, x: x * o.scale, scale_attribute),
    "context": (lambda: contextvars.ContextVar("scale", default=2), lambda o, x: x * o.get(), lambda o: o.set(3)),
    "weak": (lambda: (p := Plain(), weakref.ref(p)), lambda o, x: x * o[1]().scale, lambda o: scale_attribute(o[0])),
    "attrgetter": (Plain, lambda o, x: x * GET_SCALE(o), scale_attribute),
    "proxy": (proxied, lambda o, x: x * o[1]["scale"], lambda o: scale_item(o[0])),
    "array.array": (lambda: array.array("d", [2]), lambda o, x: x * o[0], lambda o: o.insert(0, 3)),
    "order": (ordered, lambda o, x: x * next(iter(o.values())), lambda o: o.move_to_end("a")),
    "length": (lambda: {1: 1}, lambda o, x: x * len(o), scale_item),
    "membership": (dict, lambda o, x: x * (1 + ("scale" in o)), scale_item),
    "element of an array": (lambda: np.ones((2, 2)), lambda o, x: x * o[1, 0], lambda o: o.fill(3)),
    "in a branch": (Plain, lambda o, x: eg.cond(x[0] > 0, lambda: x * o.scale, lambda: x), scale_attribute),
    "under grad": (Plain, lambda o, x: eg.grad(o.apply)(x), scale_attribute),
    "traced callee": (Plain, lambda o, x: eg.function(o.apply)(x), scale_attribute),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_a_change_is_seen_and_no_change_needs_no_trace(case, device):
    make, read, change = CASES[case]
    owner, traces, x = make(), [], eg.ones(2)

    @eg.function
    def f(x):
        traces.append(None)
        return read(owner, x)

    before = read(owner, x).numpy().tolist()
    assert [f(x).numpy().tolist() for _ in range(3)] == [before] * 3
    assert len(traces) == 1
    change(owner)
    after = read(owner, x).numpy().tolist()
    assert after != before
    assert [f(x).numpy().tolist() for _ in range(3)] == [after] * 3
    assert len(traces) == 2


def test_globals_closures_imports_and_arguments_are_guarded(monkeypatch):
    offset, settings = 1.0, Plain()
    monkeypatch.setitem(sys.modules, "guarded_settings", types.ModuleType("guarded_settings"))
    sys.modules["guarded_settings"].power = 1

    def helper(x):
        from guarded_settings import power

        return (x * SCALE + offset) ** power

    f = eg.function(lambda x, settings: helper(x) * settings.scale)
    x = eg.ones(())
    found = [f(x, settings).item()]
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    found.append(f(x, settings).item())
    offset = 2.0
    found.append(f(x, settings).item())
    sys.modules["guarded_settings"].power = 2
    found.append(f(x, settings).item())
    settings.scale = 1.0
    with pytest.warns(RuntimeWarning, match="it reads Plain.scale, which keeps changing"):
        found.append(f(x, settings).item())
    assert found == [6, 8, 10, 50, 25]


def test_what_the_code_did_not_read_and_equal_values_need_no_trace():
    settings, state, runs = Plain(), {"rate": 0.5, "step": 0}, 0
    settings.runs = 0

    @eg.function
    def f(x):
        nonlocal runs
        runs += 1
        settings.runs += 1
        terms = [x]
        terms.append(terms[-1] * len(terms))
        local = state
        return sum(terms) * settings.scale * local["rate"] * state.get("gain", 1) * ("rate" in state) * len(state) / 2

    for step in range(1, 6):
        state["step"] = settings.step = step
        settings.scale = 2.0 * step / step
        assert f(eg.ones(1 + step % 2))[0].item() == 2
    assert (runs, settings.runs) == (2, 2)


def test_a_setting_that_goes_back_and_forth_keeps_both_traces():
    settings, traces = Plain(), []
    f = eg.function(lambda x: traces.append(None) or x * settings.scale)
    for settings.scale in (2.0, 3.0) * 4:
        assert f(eg.ones(())).item() == settings.scale
    assert len(traces) == 2


def counted(state):
    state.scale += 1
    return state.scale


@pytest.mark.parametrize(
    ("make", "advance"),
    [
        (Plain, counted),
        (lambda: iter(range(9)), next),
        (lambda: random.Random(0), lambda source: source.randint(0, 99)),
        (lambda: np.random.default_rng(0), lambda source: int(source.integers(99))),
    ],
    ids=["counter", "iterator", "random", "numpy"],
)
def test_state_that_the_code_advances_is_not_frozen(make, advance):
    ours, theirs = make(), make()
    f = eg.function(lambda x: x * advance(ours))
    with pytest.warns(RuntimeWarning, match="keeps changing"):
        assert [f(eg.ones(())).item() for _ in range(6)] == [advance(theirs) for _ in range(6)]


def test_a_custom_gradient_that_a_tape_outside_asks_for_is_guarded():
    settings = Plain()
    f = eg.grad(eg.function(eg.custom_gradient(lambda x: (x, lambda dy: dy * settings.scale))))
    assert f(1.0).item() == 2
    settings.scale = 3.0
    assert f(1.0).item() == 3


class Model:
    def __init__(self):
        self.w = eg.Variable(2.0)
        self.bound = eg.function(self.forward)
        self.partial = eg.function(functools.partial(Model.forward, self))

    def forward(self, x):
        return x * self.w

    decorated = eg.function(forward)


def test_a_deep_copy_of_a_model_uses_its_own_weights(device):
    def results(model):
        return [method(eg.ones(())).item() for method in (model.bound, model.partial, model.decorated)]

    model = Model()
    assert results(model) == [2] * 3
    other = copy.deepcopy(model)
    other.w.assign(5.0)
    assert (results(model), results(other)) == ([2] * 3, [5] * 3)


def test_a_debugger_or_coverage_tool_still_gets_its_events():
    lines, previous = [], sys.gettrace()

    def code(x):
        return x + 1

    def hook(frame, event, argument):
        if frame.f_code is code.__code__:
            lines.append(event)
            return hook

    sys.settrace(hook)
    try:
        eg.function(code)(eg.ones(1))
        assert sys.gettrace() is hook
    finally:
        sys.settrace(previous)
    assert lines == ["call", "line", "return"]


class Lazy:
    mask = None

    def __init__(self):
        self.tables, self.base = {}, eg.ones(2)

    @functools.cached_property
    def ramp(self):
        return eg.arange(2.0) + self.base

    def constant(self, x):
        if self.mask is None:
            self.mask = eg.arange(2.0)
        if x.shape not in self.tables:
            self.tables[x.shape] = eg.full(x.shape, 3.0)
        return x * self.mask * self.ramp * self.tables[x.shape]

    def running(self, x):
        self.mask = x if self.mask is None else self.mask + x
        return self.mask


def test_a_constant_may_be_made_on_first_use_but_state_is_not_frozen(device):
    constant, running = eg.function(Lazy().constant), eg.function(Lazy().running)
    assert [constant(eg.ones(2) * at).tolist() for at in (1, 2)] == [[0, 6], [0, 12]]
    running(eg.ones(2))
    with pytest.raises(eg.errors.InvalidArgumentError, match="belongs to the trace"):
        running(eg.ones(2))


def test_endless_recursion_is_named():
    @eg.function
    def again(x):
        return again(x) + 1

    with pytest.raises(eg.errors.InvalidArgumentError, match="tracing again passed Python's recursion limit"):
        again(eg.ones(1))

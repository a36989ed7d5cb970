"""What a module tells PyTorch's autograd, as ops of its graph.

An export drops hooks and the `backward` of a Function, and decomposing drops `detach` and `no_grad`. But an op that
PyTorch does not know is kept.
"""

import collections
import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._export.passes import replace_set_grad_with_hop_pass as grad_modes
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.modules import module as modules
from torch.nn.modules._functions import BackwardHookFunction
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction

from eagerly_core.errors import UnimplementedError

for _name, _more in {
    "stop_gradient": "",
    "with_gradient_of": ", Tensor other",
    "own_backward": ", Tensor[] inputs, str name",
    "hooked": ", str name",
}.items():
    torch.library.define(f"eagerly::{_name}", f"(Tensor x{_more}) -> Tensor")
    torch.library.register_fake(f"eagerly::{_name}", lambda x, *_: torch.empty_like(x))
aten, ours = torch.ops.aten, torch.ops.eagerly
_DATA = vars(torch._C.TensorBase)["data"]
_REQUIRES_GRAD = vars(torch._C.TensorBase)["requires_grad"]
_EXPORTING = threading.RLock()


def _is_inexact(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def _name_of(hook: Any) -> str:
    hook = getattr(hook, "hook", hook)
    return getattr(hook, "__qualname__", type(hook).__name__)


@contextlib.contextmanager
def watching(module: Any) -> Iterator[None]:
    """While this thread exports the module, marks each place where its backward pass runs code of its own."""
    thread = threading.get_ident()

    def replaced(owner: Any, name: str, new: Callable[..., Any], wrap: Any = lambda f: f) -> Any:
        old = next(vars(each)[name] for each in owner.__mro__ if name in vars(each))

        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            usual = old.__get__(None, self) if isinstance(self, type) else old.__get__(self)
            return new(usual, self, *args, **kwargs) if threading.get_ident() == thread else usual(*args, **kwargs)

        return mock.patch.object(owner, name, wrap(method))

    with _EXPORTING, contextlib.ExitStack() as stack:
        # Below `Function.apply`, which code often binds early, as in `reverse = Reverse.apply`.
        stack.enter_context(replaced(torch.autograd.function._SingleLevelFunction, "apply", _apply, classmethod))
        stack.enter_context(replaced(torch.Tensor, "register_hook", _register_hook))
        stack.enter_context(replaced(torch.inference_mode, "__enter__", _enter_inference_mode))
        stack.enter_context(replaced(torch.inference_mode, "__exit__", lambda _, mode, *e: mode.region.__exit__(*e)))
        stack.enter_context(mock.patch.object(torch.Tensor, "data", property(_get_data, _set_data)))
        # This pass makes a region of each `no_grad` block, and loses those inside `autocast`.
        usual = grad_modes.replace_set_grad_with_hop_pass

        def skipped(*given: Any) -> Any:
            return given if threading.get_ident() == thread else usual(*given)

        stack.enter_context(mock.patch.object(grad_modes, "replace_set_grad_with_hop_pass", skipped))
        everywhere = [*modules._global_backward_pre_hooks.values(), *modules._global_backward_hooks.values()]
        for each in module.modules():
            if hooks := [*each._backward_pre_hooks.values(), *each._backward_hooks.values(), *everywhere]:
                stack.enter_context(each.register_forward_hook(functools.partial(_mark_outputs, hooks[0])))
        yield


@contextlib.contextmanager
def answering_requires_grad(answer: bool) -> Iterator[list[None]]:
    """Gives the module's own code this answer for floats that require no gradient. The list grows each time."""
    thread, asked = threading.get_ident(), list[None]()

    def get(x: Any) -> Any:
        truth, asker = _REQUIRES_GRAD.__get__(x), str(sys._getframe(1).f_globals.get("__name__"))
        if truth or threading.get_ident() != thread or asker.partition(".")[0] in ("torch", "eagerly"):
            return truth
        if not (torch.is_grad_enabled() and _is_inexact(x)):
            return truth
        asked.append(None)
        return answer

    with mock.patch.object(torch.Tensor, "requires_grad", property(get, _REQUIRES_GRAD.__set__)):
        yield asked


def count_marks(exported: Any) -> int:
    """How many places in the backward pass run the module's own code."""
    graphs = [each.graph for each in exported.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]
    return sum(
        node.target in (ours.hooked.default, ours.own_backward.default) for each in graphs for node in each.nodes
    )


def _apply(usual: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function is CheckpointFunction:  # Its gradient is that of the code it runs.
        return args[0](*args[2:])
    if function is BackwardHookFunction:  # Its module is marked.
        return usual(*args, **kwargs)
    inputs = list(filter(_is_inexact, args))
    before = [x.clone() for x in inputs]  # It may write to them.
    tracked = any(x.requires_grad for x in inputs)

    def marked(y: Any) -> Any:
        if not _is_inexact(y):
            return y
        if tracked and not y.requires_grad:  # As after `ctx.mark_non_differentiable`.
            return y.detach()
        result = ours.own_backward(y, before, f"the backward of the torch.autograd.Function {function.__name__}")
        return y.copy_(result) if any(y is x for x in inputs) else result  # As after `ctx.mark_dirty`.

    results = usual(*args, **kwargs)
    return tuple(map(marked, results)) if isinstance(results, tuple) else marked(results)


def _register_hook(usual: Any, x: Any, /, hook: Any) -> Any:
    ours.hooked(x, f"the tensor hook {_name_of(hook)}")
    return usual(hook) if x.requires_grad else torch.utils.hooks.RemovableHandle(collections.OrderedDict())


def _get_data(x: Any) -> Any:
    """An export records `detach()`, but not `data`. Only the thread that exports has a proxy mode."""
    return x.detach() if get_proxy_mode() else _DATA.__get__(x)


def _set_data(x: Any, value: Any) -> None:
    if not get_proxy_mode():
        _DATA.__set__(x, value)
    elif value.untyped_storage()._cdata != x.untyped_storage()._cdata or not _is_alike(x, value):  # Not `x.data += y`.
        raise UnimplementedError("from_torch cannot import `x.data = y`; write `x.data.copy_(y)`")


def _is_alike(x: Any, y: Any) -> bool:
    return bool((x.shape, x.stride(), x.storage_offset()) == (y.shape, y.stride(), y.storage_offset()))


def _enter_inference_mode(usual: Any, mode: Any) -> None:
    """An export records `no_grad`, but not `inference_mode`."""
    mode.region = torch.no_grad() if mode.mode else contextlib.nullcontext()
    mode.region.__enter__()


def _mark_outputs(hook: Any, module: Any, args: Any, outputs: Any) -> Any:
    name = f"the backward hook {_name_of(hook)}"
    return pytree.tree_map_only(_is_inexact, lambda y: ours.own_backward(y, [y], name), outputs)


def mark_parameter_hooks(module: Any, exported: Any) -> None:
    for node in exported.graph.find_nodes(op="placeholder"):
        if name := exported.graph_signature.inputs_to_parameters.get(node.name):
            weight = module.get_parameter(name)
            for hook in (
                *(weight._backward_hooks or {}).values(),
                *(weight._post_accumulate_grad_hooks or {}).values(),
            ):
                with exported.graph.inserting_before(next(x for x in exported.graph.nodes if x.op != "placeholder")):
                    _call(ours.hooked, node, f"the hook {_name_of(hook)} of the parameter {name}")


def mark_gradients(module: Any, enabled: bool = True) -> bool:
    """Rewrites an exported graph and its regions. It takes the grad mode at their start, and gives that at the end."""
    written = set[int]().union(*map(_written, module.graph.nodes))
    for node in list(module.graph.nodes):
        if node.target is torch._C._set_grad_enabled:
            enabled = node.args[0]
            module.graph.erase_node(node)
        elif region := _region(node):
            enabled = mark_gradients(region, enabled)
        elif node.target is ours.hooked.default:
            _reroute(node.args[0], node)
        elif node.op != "call_function" or not _is_inexact(node.meta.get("val")):
            continue
        elif not enabled and _is_write(node):
            _hide_write(node)
        elif not enabled or node.target in (aten.detach.default, aten.detach_.default):
            _detach(node, _memory(node) & written)
    module.recompile()
    return enabled


def _region(node: Any) -> Any:
    """The graph of an `autocast` block."""
    if node.target is not torch.ops.higher_order.wrap_with_autocast:
        return None
    return getattr(node.graph.owning_module, node.all_input_nodes[0].target)


def _call(op: Any, like: Any, *rest: Any) -> Any:
    node = like.graph.call_function(op.default, (like, *rest))
    node.meta.update(like.meta)
    return node


def _reroute(old: Any, new: Any) -> None:
    for user in [user for user in old.users if user > new]:
        user.replace_input_with(old, new)


def _memory(node: Any) -> set[int]:
    tensors = [x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]
    return {x.untyped_storage()._cdata for x in tensors if x.layout is torch.strided}


def _is_write(node: Any) -> bool:
    """To the elements of its first argument."""
    if not isinstance(node.target, torch._ops.OpOverload) or torch.Tag.inplace_view in node.target.tags:
        return False
    first = node.target._schema.arguments[:1]
    return any(x.alias_info and x.alias_info.is_write for x in first) and isinstance(node.args[0], torch.fx.Node)


def _written(node: Any) -> set[int]:
    if region := _region(node):
        return set[int]().union(*map(_written, region.graph.nodes))
    return _memory(node.args[0]) if _is_write(node) else set()


def _detach(node: Any, memory: set[int]) -> None:
    """Its readers get a copy with no gradient. A write to the copy or the original gives the other its values.

    `memory` is that of the node, if anything writes to it.
    """
    graph = node.graph
    with graph.inserting_after(node):
        copy = _call(ours.stop_gradient, node)
    _reroute(node, copy)
    if not any(_memory(each) & memory for each in node.all_input_nodes):
        return
    views = {copy}
    for later in [each for each in graph.nodes if each > copy]:
        of_copy = not views.isdisjoint(later.all_input_nodes[:1] if _is_write(later) else later.all_input_nodes)
        if of_copy and _memory(later) & memory:
            views.add(later)
        if _written(later) & memory:
            target, source = (node, copy) if of_copy else (copy, node)
            with graph.inserting_before(later.next):
                _call(aten.copy_, target, _call(ours.with_gradient_of, source, target))


def _hide_write(node: Any) -> None:
    """Under `no_grad` a write changes a tensor's values, and its gradient still goes where it did."""
    with node.graph.inserting_before(node):
        before = _call(aten.clone, node.args[0])
    with node.graph.inserting_before(node.next):
        _call(aten.copy_, node, _call(ours.with_gradient_of, node, before))

"""An imported model, as users see it."""

from typing import Any, NamedTuple

import torch

from eagerly._runtime.backend import Device
from eagerly._runtime.devices import DeviceLike
from eagerly._torch_import.autograd import answering_requires_grad, count_marks, mark_parameter_hooks, watching
from eagerly._torch_import.conversions import to_torch
from eagerly._torch_import.hidden_state import refusing_hidden_state
from eagerly._torch_import.program import Program
from eagerly._torch_import.weights import Split, place
from eagerly._tracing.observer import unobserved
from eagerly._variable import Variable
from eagerly_core.errors import InvalidArgumentError


class Source(NamedTuple):
    """What `torch.export.export` is given."""

    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any

    def program(self) -> Program:
        if not isinstance(self.module, torch.nn.Module):
            raise InvalidArgumentError(f"from_torch takes a torch.nn.Module, not a {type(self.module).__name__}")
        if not isinstance(self.args, tuple):
            raise InvalidArgumentError(
                f"the example arguments are a tuple, as in (x,), not a {type(self.args).__name__}"
            )
        with torch.inference_mode(False), torch.enable_grad():
            exported, asked = self._exported(as_if_tracked=False)
            # A tape may ask for the gradient of an input, so a hook behind `if x.requires_grad` counts.
            if asked and count_marks(tracked := self._exported(as_if_tracked=True)[0]) > count_marks(exported):
                exported = tracked
            mark_parameter_hooks(self.module, exported)
            return Program(self.module, exported)

    def _exported(self, as_if_tracked: bool) -> tuple[Any, bool]:
        """Also whether the module asked if a tensor requires a gradient, and it did not."""
        # PyTorch would take a tensor that is given twice to be one input.
        args, kwargs = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda x: x.detach().clone(memory_format=torch.contiguous_format), (self.args, self.kwargs)
        )
        with (
            refusing_hidden_state(self.module, args, kwargs),
            watching(self.module),
            answering_requires_grad(as_if_tracked) as asked,
        ):
            exported = torch.export.export(self.module, args, kwargs, dynamic_shapes=self.dynamic_shapes)
        return exported, bool(asked)


class Model:
    """Call it as the module was called for the import, with eagerly's tensors, NumPy's or PyTorch's.

    `variables` has the trainable parameters by name, with a tied one under its first name. `state` has the frozen ones
    and the buffers too, which is what a checkpoint needs.
    """

    def __init__(self, source: Source, program: Program, device: Device, weights: dict[str, Variable]) -> None:
        self._source, self._program, self._weights, self.device = source, program, weights, device
        parameters = dict(source.module.named_parameters())
        self.variables = {name: weights[name] for name, each in parameters.items() if each.requires_grad}
        self.state = {name: weights[name] for name in parameters | dict(source.module.named_buffers())}
        # Tensors that the module holds as plain attributes, or makes from literals.
        constants = {
            name: Variable(x, name, device=device) for name, x in program.constants.items() if name not in weights
        }
        self._held = constants | weights

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return unobserved(self._program.run, args, kwargs, self._held, self.device)

    def __repr__(self) -> str:
        return f"Model({type(self._source.module).__name__}, {len(self.variables)} variables, device={self.device})"

    def state_dict(self) -> dict[str, Any]:
        """The weights and buffers as PyTorch's tensors, for `module.load_state_dict`."""
        state, fetched = self._source.module.state_dict(), dict[int, Any]()
        for name in state.keys() & self._weights.keys():
            variable = self._weights[name]
            if id(variable) not in fetched:
                fetched[id(variable)] = to_torch(variable.numpy())
            state[name] = fetched[id(variable)]
        return state  # type: ignore[no-any-return]

    def placed(self, device: DeviceLike, *, split: Split = None) -> "Model":
        """A model on another device, with new variables that start from the module's weights. Nothing is exported."""
        return Model(self._source, self._program, *place(self._source.module, device, split))

    def for_inference(self) -> "Model":
        """A model on the same variables, exported after `module.eval()`: no dropout, and stored batch statistics."""
        modes = {each: each.training for each in self._source.module.modules()}
        self._source.module.eval()
        try:
            return Model(self._source, self._source.program(), self.device, self._weights)
        finally:
            for each, training in modes.items():
                each.training = training

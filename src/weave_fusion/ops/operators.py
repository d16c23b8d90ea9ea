"""Makes a PyTorch operator of kernels and the definition that they stand in for."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from weave_fusion.ops import backends
from weave_fusion.ops.tracing import is_transformed

Definition = Callable[[Any], Sequence[Tensor]]

PATIENCE = 2.0  # Seconds. A first call that takes longer is compiling.
_SCHEMA_TYPES = {
    Tensor: "Tensor", Tensor | None: "Tensor?", bool: "bool", int: "SymInt", float: "float", str: "str",
    torch.dtype: "ScalarType", torch.dtype | None: "ScalarType?",
}  # fmt: skip
_PLAIN_TENSORS = frozenset((Tensor, torch.nn.Parameter))
# Not `torch.library.custom_op`: its first call imports Dynamo, which takes seconds.
_library = torch.library.Library("weave_fusion", "FRAGMENT")


def like(x: Tensor, _: Any = None) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.float32)


def is_observed() -> bool:
    """By a compiler or a dispatch mode, which take our operators for functions that change no argument."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def _widened(x: Any) -> Any:
    return x.to(torch.promote_types(x.dtype, torch.float32)) if isinstance(x, Tensor) else x


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextmanager
def _saying_if_slow() -> Iterator[None]:
    message = "weave_fusion is compiling its kernels, which it then keeps on disk"
    timer = threading.Timer(PATIENCE, partial(print, message, file=sys.stderr))
    if sys.stderr and sys.stderr.isatty():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Operator:
    """`weave_fusion::name` and `name_backward`. Their schemas follow from `inputs`, a named tuple.

    The kernels' side of the contract is in `weave_kernels.interface`. The definition "portable" runs in their place
    if they fail, and gives every derivative that they do not have.

    Args:
        kernels: The module of each back end that has kernels.
        check: Refuses inputs that do not fit together, and gives them as the kernels want them.
        allocate: Makes the outputs and then what is saved for the backward pass, for fake tensors too.
        differentiable: The fields of `inputs` that get a gradient, each a tensor or a table.
        allocate_gradient: Makes the gradient for one of those tensors.
    """

    def __init__(
        self,
        name: str,
        inputs: Any,
        kernels: Mapping[str, str],
        check: Callable[[Any], Any],
        allocate: Callable[[Any], tuple[Tensor, ...]],
        differentiable: Sequence[str] = (),
        allocate_gradient: Callable[[Tensor, Any], Tensor] = like,
        outputs: int = 1,
        saved: int = 0,
    ) -> None:
        self.name, self._inputs, self._kernels, self._check, self._allocate = name, inputs, kernels, check, allocate
        self._differentiable, self._allocate_gradient = differentiable, allocate_gradient
        self._outputs, self._saved = outputs, saved
        self.definitions: dict[str, Definition] = {}
        self._loaded: dict[tuple[str, str], Callable[..., None]] = {}

        parameters: list[str] = []
        self._fields: dict[str, tuple[Any, slice]] = {}  # Each one's named tuple, if it is one, and its arguments.
        for field, kind in get_type_hints(inputs).items():
            members = {field: kind} if kind in _SCHEMA_TYPES else get_type_hints(kind)
            span = slice(len(parameters), len(parameters) + len(members))
            self._fields[field] = (None if kind in _SCHEMA_TYPES else kind, span)
            parameters += [f"{_SCHEMA_TYPES[each]} {member}" for member, each in members.items()]
        self._tensors = [index for index, parameter in enumerate(parameters) if parameter.startswith("Tensor ")]
        self._tracked = [i for field in differentiable for i in range(len(parameters))[self._fields[field][1]]]

        self.forward = self._define(name, parameters, outputs + saved, self._forward, self._fake_forward)
        if differentiable:
            given = [f"Tensor given{index}" for index in range(saved + outputs)]
            self.backward = self._define(
                f"{name}_backward", given + parameters, len(differentiable), self._backward, self._fake_backward
            )
            torch.library.register_autograd(
                self.forward, self._differentiate, setup_context=self._remember, lib=_library
            )

    @staticmethod
    def _define(name: str, parameters: list[str], results: int, run: Callable, fake: Callable) -> Any:
        schema = f"{name}(str backend, {', '.join(parameters)}) -> ({', '.join(['Tensor'] * results)})"
        _library.define(schema, tags=[torch.Tag.needs_exact_strides])
        _library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"weave_fusion::{name}", fake, lib=_library)
        return getattr(torch.ops.weave_fusion, name).default

    def __call__(self, inputs: Any) -> Any:
        arguments: list[Any] = []
        for value in inputs:
            arguments += list(value) if isinstance(value, tuple) else [value]
        backend = backends.request.backend
        if self._is_watched(arguments):
            return self.forward(backend, *arguments)
        if torch.is_grad_enabled() and any(arguments[index].requires_grad for index in self._tracked):
            return _Eager.apply(self, backend, *arguments)
        return self._forward(backend, *arguments)

    def _is_watched(self, arguments: Sequence[Any]) -> bool:
        """Whether anything needs to see the operator. Going through the dispatcher takes as long as a small kernel."""
        if is_observed() or arguments[0].is_meta:
            return True
        return not _PLAIN_TENSORS.issuperset([type(arguments[index]) for index in self._tensors])

    def _named(self, arguments: Sequence[Any]) -> Any:
        fields = self._fields.values()
        return self._inputs(*[kind(*arguments[span]) if kind else arguments[span.start] for kind, span in fields])

    def _require_one_device(self, arguments: Sequence[Any]) -> None:
        """A kernel would follow a pointer into another device's memory."""
        if len(devices := {arguments[index].device for index in self._tensors}) > 1:
            found = " and ".join(sorted(map(str, devices)))
            raise ValueError(f"the inputs and the weights must be on one device, not on {found}")

    def _checked(self, arguments: Sequence[Any]) -> Any:
        self._require_one_device(arguments)
        return self._check(self._named(arguments))

    def _fake_forward(self, _: str, *arguments: Any) -> Any:
        self._require_one_device(arguments)
        return _unwrapped(self._allocate(self._named(arguments)))

    def _fake_backward(self, _: str, *arguments: Any) -> Any:
        return _unwrapped(self._allocate_gradients(self._named(arguments[self._saved + self._outputs :])))

    def _allocate_gradients(self, inputs: Any) -> tuple[Tensor, ...]:
        return tuple(
            self._allocate_gradient(value, inputs)
            if isinstance(value := getattr(inputs, field), Tensor)
            else value[0].new_empty(sum(x.numel() for x in value), dtype=torch.float32)
            for field in self._differentiable
        )

    def _forward(self, backend: str, *arguments: Any) -> Any:
        inputs = self._checked(arguments)
        results = self._allocate(inputs)
        if results[0].numel() == 0:
            return _unwrapped(tuple(x.zero_() for x in results))
        if definition := self._try_kernels(backend, "forward", inputs, *results):
            # What else the kernels would save stays unwritten: the backward pass takes the definition too.
            for result, value in zip(results, _evaluate(definition, inputs), strict=False):
                result.copy_(value)
        return _unwrapped(results)

    def _backward(self, backend: str, *arguments: Any) -> Any:
        given, arguments = arguments[: self._saved + self._outputs], arguments[self._saved + self._outputs :]
        inputs, douts = self._checked(arguments), given[self._saved :]
        gradients = self._allocate_gradients(inputs)
        if douts[0].numel() == 0:
            return _unwrapped(tuple(x.zero_() for x in gradients))
        if definition := self._try_kernels(backend, "backward", inputs, *given, gradients):
            for gradient, value in zip(gradients, self._pull_back(definition, inputs, douts), strict=True):
                gradient.copy_(value)
        return _unwrapped(gradients)

    def _try_kernels(self, requested: str, direction: str, inputs: Any, *others: Any) -> Definition | None:
        """Runs the kernels, or else gives the definition that is to run."""
        if (backend := backends.resolve(requested, inputs[0])) in self._kernels:
            try:
                self._launch(backend, direction, inputs, *others)
                return None
            except Exception as error:
                if requested != "auto" or _is_out_of_memory(error):
                    raise
                backends.unusable[backend] = f"{type(error).__name__}: {str(error)[:500]}"
        if requested == "auto":
            backends.report_unusable(inputs[0])
        return self.definitions.get(backend, self.definitions["portable"])

    def _launch(self, backend: str, direction: str, *arguments: Any) -> None:
        if run := self._loaded.get((backend, direction)):
            return run(*arguments)
        run = getattr(import_module(self._kernels[backend]), f"{self.name}_{direction}")
        with _saying_if_slow():
            run(*arguments)
        self._loaded[backend, direction] = run

    def _pull_back(self, definition: Definition, inputs: Any, douts: Sequence[Tensor]) -> list[Tensor]:
        """What the backward kernels would give."""

        def outputs(varied: dict[str, Any]) -> tuple[Tensor, ...]:
            return tuple(_evaluate(definition, inputs._replace(**varied))[: self._outputs])

        varied = {field: tree_map(_widened, getattr(inputs, field)) for field in self._differentiable}
        (gradients,) = torch.func.vjp(outputs, varied)[1](tuple(map(_widened, douts)))
        return [
            each if isinstance(each, Tensor) else torch.cat([x.flatten() for x in each]) for each in gradients.values()
        ]

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        results = (output,) if isinstance(output, Tensor) else output
        ctx.backend, *ctx.arguments = inputs
        ctx.shapes = [x.shape for x in results[: self._outputs]]
        ctx.mark_non_differentiable(*results[self._outputs :])
        ctx.set_materialize_grads(False)  # Or each saved tensor would get a gradient of zeros.
        ctx.save_for_backward(*results[self._outputs :], *(ctx.arguments[index] for index in self._tracked))
        for index in self._tracked:
            ctx.arguments[index] = None

    def _differentiate(self, ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments = list(ctx.arguments)
        found: list[Tensor | None] = [None] * len(arguments)
        if (some := next((x for x in given if x is not None), None)) is None:
            return None, *found
        tensors = ctx.saved_tensors
        for index, x in zip(self._tracked, tensors[self._saved :], strict=True):
            arguments[index] = x
        douts = [some.new_zeros(shape) if x is None else x for shape, x in zip(ctx.shapes, given, strict=False)]
        if torch.is_grad_enabled() or is_transformed():  # This pass is itself being differentiated.
            gradients = self._pull_back(self.definitions["portable"], self._named(arguments), douts)
        else:
            backward = self.backward if self._is_watched(arguments) else self._backward
            gradients = backward(ctx.backend, *tensors[: self._saved], *douts, *arguments)
        for field, gradient in zip(self._differentiable, gradients, strict=True):
            kind, span = self._fields[field]
            found[span] = _split_like(gradient, arguments[span]) if kind else [gradient]
        return None, *found


class _Eager(torch.autograd.Function):
    """An operator's own autograd, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, *arguments: Any) -> Any:
        ctx.operator, output = operator, operator._forward(*arguments)
        operator._remember(ctx, arguments, output)
        return output

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.operator._differentiate(ctx, *given)


def _evaluate(definition: Definition, inputs: Any) -> Sequence[Tensor]:
    """In float32 or wider, as the kernels work."""
    with torch.autocast(inputs[0].device.type, enabled=False):
        return definition(tree_map(_widened, inputs))


def _split_like(joined: Tensor, table: Sequence[Tensor]) -> list[Tensor]:
    parts = joined.split_with_sizes([x.numel() for x in table])
    return [part if x.ndim == 1 else part.view(x.shape) for part, x in zip(parts, table, strict=True)]


def _unwrapped(results: tuple[Tensor, ...]) -> Any:
    return results[0] if len(results) == 1 else results

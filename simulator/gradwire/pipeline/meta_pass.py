"""Running a traced model on the meta device, which computes nothing, to record each operator's call."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

from gradwire.errors import ConfigError
from gradwire.pipeline.tracing import Operator, Traced
from gradwire.timing.flops import FlopCounter

META = torch.device("meta")
_aten = torch.ops.aten


@dataclass(frozen=True)
class Call:
    """An operator's arguments, with meta tensors, and what it did with them."""

    operator: Operator
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    flops: int
    saved: list[Tensor]  # for the backward pass
    written: list[Tensor]  # in place


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in nested tuples, lists and dictionaries."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class DeviceInterpreter(fx.Interpreter):
    """Runs a graph on `device`, whatever device it was traced on."""

    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        super().__init__(module)
        self.device = device

    def fetch_args_kwargs_from_env(self, n: fx.Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
        arguments = super().fetch_args_kwargs_from_env(n)
        return tree_map_only(torch.device, lambda _: self.device, arguments)  # type: ignore[no-any-return]

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Run the body of a `no_grad` or `autocast` block, which is a graph of its own, on the same device."""
        found = super().get_attr(target, args, kwargs)
        return DeviceInterpreter(found, self.device).run if isinstance(found, fx.GraphModule) else found


class MetaPass(DeviceInterpreter):
    """Runs a traced model on meta tensors. Every value stays in `env`, so no storage's address is reused."""

    def __init__(self, traced: Traced) -> None:
        super().__init__(traced.program.graph_module, META)
        self.operators = {each.node: each for each in traced.operators}
        state = traced.program.state_dict | traced.program.constants
        twins: dict[int, Any] = {}
        signature = traced.program.graph_signature
        self.registered = {*signature.parameters, *signature.buffers}
        self.placeholders = self.graph.find_nodes(op="placeholder")
        for node in self.placeholders:
            value = state[traced.state[node]] if node in traced.state else node.meta["val"]
            if isinstance(value, Tensor):
                twin = torch.empty(tuple(value.shape), dtype=value.dtype, device=META)
                value = twins.setdefault(id(value), twin.requires_grad_(value.requires_grad))
            self.env[node] = value

    def calls(self) -> Iterator[Call]:
        for node in self.graph.nodes:
            if node in self.operators:
                yield self._call(self.operators[node])
            elif node.op == "get_attr" or node.target is operator.getitem:
                self.env[node] = self.run_node(node)

    def _call(self, each: Operator) -> Call:
        args, kwargs = self.fetch_args_kwargs_from_env(each.node)
        given = tensors_in((args, kwargs))
        versions = [tensor._version for tensor in given]
        saved: list[Tensor] = []
        # The strides on the meta device may not allow a view that those of the trace did.
        target: Any = _aten.reshape.default if each.node.target is _aten.view.default else each.node.target
        try:
            with (
                torch.enable_grad(),
                torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0)),
                sdpa_kernel(SDPBackend.MATH),
                FlopCounter({}) as counter,
            ):
                result = self.env[each.node] = target(*args, **kwargs)
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0].partition(". ")[0]
            problem = f"{each.name} cannot run on the meta device, where shapes must not depend on values"
            raise ConfigError(f"{problem} ({cause}).", "model") from error
        written = [tensor for tensor, before in zip(given, versions, strict=True) if tensor._version > before]
        # Without dropout, every device has a fused attention, which keeps no matrix of scores.
        # Its result is counted at the projection that follows, which shares it.
        dropout = args[4] if len(args) > 4 else kwargs.get("dropout_p")
        if each.kind == "scaled_dot_product_attention" and saved and not dropout:
            saved = given
        return Call(each, target, args, kwargs, result, counter.flops, saved, written)

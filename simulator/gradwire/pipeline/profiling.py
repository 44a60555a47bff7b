"""What each operator of a traced model costs, from a pass on the meta device that computes nothing."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

from gradwire.errors import ConfigError
from gradwire.pipeline.cutting import Cutter
from gradwire.pipeline.graph import Edge, OperatorGraph, Weight, Work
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


def profile(traced: Traced, model: str = "", seconds_on: torch.device | None = None) -> OperatorGraph:
    """Count FLOPs and bytes. With `seconds_on`, also time each operator there, alone, on random inputs."""
    if not traced.operators:
        raise ConfigError("computes nothing, so there is nothing to split.", "model")
    replay = _Replay(traced)
    calls = list(replay.calls())
    places = {each.node: place for place, each in enumerate(traced.operators)}
    places[traced.program.graph.output_node()] = len(calls)

    def users(node: fx.Node) -> tuple[int, ...]:
        return tuple(sorted(places[user] for user in node.users if user in places))

    edges = []
    for node, value in replay.env.items():
        if node.op != "get_attr" and node not in traced.state and users(node):
            source = node
            while source.target is operator.getitem:
                source = source.all_input_nodes[0]
            edges.append(
                Edge(sum(each.nbytes for each in _tensors(value)), places.get(source, -1), users(node))
            )

    state = {node: replay.env[node] for node in traced.state if isinstance(replay.env[node], Tensor)}
    readers: dict[Tensor, set[int]] = defaultdict(set)  # a tied weight has a placeholder for each name
    for node, tensor in state.items():
        readers[tensor].update(users(node))
    constants = {state[node] for node in state if traced.state[node] not in replay.registered}
    weights = []
    for tensor, (owner, *others) in ((tensor, sorted(own)) for tensor, own in readers.items() if own):
        weights.append(Weight(tensor.nbytes, min(owner, len(calls) - 1), tensor.requires_grad))
        if others and tensor not in constants:  # every stage has its own copy of a constant
            edges.append(Edge(tensor.nbytes, owner, tuple(others), tied=True))

    outputs = _tensors([replay.env[node] for node in traced.program.graph.output_node().all_input_nodes])
    kept = _kept_bytes(calls, state.values(), outputs)
    cutter = Cutter(traced, {name: name for name in replay.registered})
    joined: set[int] = set()
    for place in range(1, len(calls)):
        if place not in joined:
            joined.update(range(place, cutter.sound_place(place)))
    operators = [
        Work(
            call.operator.name,
            forward_flops=call.flops,
            # One product for the gradient of each factor.
            backward_flops=2 * call.flops * any(each.requires_grad for each in _tensors(call.result)),
            activation_bytes=kept[place],
            may_start_stage=place not in joined,
        )
        for place, call in enumerate(calls)
    ]
    inputs = _tensors([replay.env[node] for node in replay.placeholders if node not in traced.state])
    examples = len(inputs[0]) if inputs and inputs[0].ndim else 0
    graph = OperatorGraph(
        model, tuple(operators), tuple(edges), tuple(weights), "", examples, traced.signature
    )
    if seconds_on is None:
        return graph
    from gradwire.pipeline.measuring import describe, measure

    return graph.timed(measure(calls, seconds_on), describe(seconds_on))


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _kept_bytes(calls: list[Call], state: Iterable[Tensor], outputs: list[Tensor]) -> list[int]:
    """The memory that each operator is the first to keep. Views share theirs, and the loss keeps the output."""
    seen, kept = set(map(_storage, state)), []
    for call in calls:
        saved = call.saved + outputs if call is calls[-1] else call.saved
        sizes = {_storage(tensor): tensor.untyped_storage().nbytes() for tensor in saved}
        kept.append(sum(size for storage, size in sizes.items() if storage not in seen))
        seen.update(sizes)
    return kept


class Portable(fx.Interpreter):
    """Runs a graph on `device`, whatever device it was traced on."""

    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        super().__init__(module)
        self.device = device

    def fetch_args_kwargs_from_env(self, n: fx.Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
        arguments = super().fetch_args_kwargs_from_env(n)
        return tree_map_only(torch.device, lambda _: self.device, arguments)  # type: ignore[no-any-return]

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        """The body of a `no_grad` or `autocast` block is a graph of its own."""
        found = super().get_attr(target, args, kwargs)
        return Portable(found, self.device).run if isinstance(found, fx.GraphModule) else found


class _Replay(Portable):
    """Every value stays in `env`, so no storage's address is used twice."""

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
        given = _tensors((args, kwargs))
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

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
from gradwire.pipeline.graph import Edge, OperatorGraph, Weight, Work
from gradwire.pipeline.tracing import Operator, Traced
from gradwire.timing.flops import _Counter

META = torch.device("meta")


@dataclass(frozen=True)
class Call:
    """An operator's arguments, with meta tensors, and what it did with them."""

    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    flops: int
    saved: list[Tensor]  # for the backward pass
    written: list[Tensor]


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

    edges: dict[fx.Node, Edge] = {}
    for node, value in replay.env.items():
        if node.op in ("placeholder", "call_function") and node not in traced.state and users(node):
            source = node
            while source.target is operator.getitem:
                source = source.all_input_nodes[0]
            nbytes = sum(tensor.nbytes for tensor in _tensors(value))
            edges[node] = Edge(nbytes, places.get(source, -1), users(node))

    state = {node: replay.env[node] for node in traced.state if isinstance(replay.env[node], Tensor)}
    holders: dict[int, set[int]] = defaultdict(set)  # tied weights have a placeholder for each name
    for node, tensor in state.items():
        holders[id(tensor)] |= {min(user, len(calls) - 1) for user in users(node)}
    weights = [
        Weight(tensor.nbytes, tuple(sorted(holders[key])), tensor.requires_grad)
        for key, tensor in {id(tensor): tensor for tensor in state.values()}.items()
        if holders[key]
    ]

    outputs = [replay.env[node] for node, edge in edges.items() if edge.consumers[-1] == len(calls)]
    kept = _kept_bytes(calls, state.values(), _tensors(outputs))
    joined = _uncuttable(calls, {node: (edge, replay.env[node]) for node, edge in edges.items()})
    for tensor in (tensor for call in calls for tensor in call.written if holders.get(id(tensor))):
        joined.update(range(min(holders[id(tensor)]) + 1, max(holders[id(tensor)]) + 1))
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
    inputs = _tensors([replay.env[node] for node, edge in edges.items() if edge.producer < 0])
    examples = len(inputs[0]) if inputs and inputs[0].ndim else 0
    graph = OperatorGraph(
        model, tuple(operators), tuple(edges.values()), tuple(weights), "", examples, traced.signature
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


def _uncuttable(calls: list[Call], edges: dict[fx.Node, tuple[Edge, Any]]) -> set[int]:
    """Cuts that something other than a tensor would cross, or two views of memory that is still to be written."""
    last_written = {_storage(tensor): place for place, call in enumerate(calls) for tensor in call.written}
    joined: set[int] = set()
    crossed: dict[int, set[int]] = defaultdict(set)
    for edge, value in edges.values():
        cuts = range(edge.producer + 1, edge.consumers[-1] + 1)
        if not isinstance(value, Tensor):
            joined.update(cuts if value is not None else ())
        elif (storage := _storage(value)) in last_written:
            risky = {cut for cut in cuts if cut <= last_written[storage]}
            joined |= risky & crossed[storage]
            crossed[storage] |= risky
    return joined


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
        for node in self.graph.find_nodes(op="placeholder"):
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
        try:
            with (
                torch.enable_grad(),
                torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0)),
                sdpa_kernel(SDPBackend.MATH),
                _Counter({}) as counter,
            ):
                result = self.env[each.node] = self.run_node(each.node)
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            problem = f"{each.name} cannot run on the meta device, where shapes must not depend on values"
            raise ConfigError(f"{problem} ({cause}).", "model") from error
        written = [tensor for tensor, before in zip(given, versions, strict=True) if tensor._version > before]
        if each.kind in ("batch_norm", "instance_norm") and args[5]:
            written += _tensors(args[3:5])
        # Without dropout, every device has a fused attention, which keeps no matrix of scores.
        dropout = args[4] if len(args) > 4 else kwargs.get("dropout_p")
        if each.kind == "scaled_dot_product_attention" and saved and not dropout:
            saved = [*given, result]
        return Call(each, args, kwargs, result, counter.flops, saved, written)

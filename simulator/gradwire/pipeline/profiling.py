"""What each operator of a traced model costs, from a pass on the meta device that computes nothing."""

import operator
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, fx

from gradwire.errors import ConfigError
from gradwire.pipeline.cutting import Cutter
from gradwire.pipeline.graph import Edge, OperatorCost, OperatorGraph, Weight
from gradwire.pipeline.measuring import describe, measure
from gradwire.pipeline.meta_pass import Call, MetaPass, tensors_in
from gradwire.pipeline.tracing import Traced


def profile(traced: Traced, model: str = "", seconds_on: torch.device | None = None) -> OperatorGraph:
    """Count FLOPs and bytes. With `seconds_on`, also time each operator there, alone, on random inputs."""
    if not traced.operators:
        raise ConfigError("computes nothing, so there is nothing to split.", "model")
    replay = MetaPass(traced)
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
                Edge(sum(each.nbytes for each in tensors_in(value)), places.get(source, -1), users(node))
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

    outputs = tensors_in([replay.env[node] for node in traced.program.graph.output_node().all_input_nodes])
    kept = _kept_bytes(calls, state.values(), outputs)
    cutter = Cutter(traced, {name: name for name in replay.registered})
    joined: set[int] = set()
    for place in range(1, len(calls)):
        if place not in joined:
            joined.update(range(place, cutter.sound_place(place)))
    operators = [
        OperatorCost(
            call.operator.name,
            forward_flops=call.flops,
            # One product for the gradient of each factor.
            backward_flops=2 * call.flops * any(each.requires_grad for each in tensors_in(call.result)),
            activation_bytes=kept[place],
            may_start_stage=place not in joined,
        )
        for place, call in enumerate(calls)
    ]
    inputs = tensors_in([replay.env[node] for node in replay.placeholders if node not in traced.state])
    examples = len(inputs[0]) if inputs and inputs[0].ndim else 0
    graph = OperatorGraph(
        model, tuple(operators), tuple(edges), tuple(weights), "", examples, traced.signature
    )
    if seconds_on is None:
        return graph
    return graph.timed(measure(calls, seconds_on), describe(seconds_on))


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _kept_bytes(calls: list[Call], state: Iterable[Tensor], outputs: list[Tensor]) -> list[int]:
    """Count the bytes that each operator is the first to keep. Views share theirs; the loss keeps the output."""
    seen, kept = set(map(_storage, state)), []
    for call in calls:
        saved = call.saved + outputs if call is calls[-1] else call.saved
        sizes = {_storage(tensor): tensor.untyped_storage().nbytes() for tensor in saved}
        kept.append(sum(size for storage, size in sizes.items() if storage not in seen))
        seen.update(sizes)
    return kept

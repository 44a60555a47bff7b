"""A traced forward pass, cut into a piece for each stage."""

import operator
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind
from torch.utils._pytree import TreeSpec

from gradwire.errors import ConfigError
from gradwire.pipeline.tracing import Traced

_aten = torch.ops.aten
_RUNNING_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class Piece:
    """One stage's operators: `module(rekey, *own tensors, *received)` gives what the stage sends on.

    `rekey` is called with the name of each operator that draws random numbers. `received` and `sent` are
    examples on the meta device; the last stage's `sent` are the leaves of the model's output.
    """

    module: fx.GraphModule
    own: list[str]
    received: list[Tensor]
    sent: list[Tensor]
    form: TreeSpec  # of the model's output


class Cutter:
    """Cuts a traced model into stages. A cut at place p has the first p operators before it.

    `names` gives the one name of each parameter and buffer, since tied ones have several.
    """

    def __init__(self, traced: Traced, names: Mapping[str, str]) -> None:
        self.traced, self._nodes = traced, list(traced.program.graph.nodes)
        self.state = {node: names[name] for node, name in traced.state.items() if name in names}
        self._places = {each.node: place for place, each in enumerate(traced.operators)}
        specs = traced.program.graph_signature.input_specs
        self._inputs = [
            n for n, spec in zip(self._nodes, specs, strict=False) if spec.kind == InputKind.USER_INPUT
        ]
        self._places |= dict.fromkeys(self._inputs, -1)
        for node in self._nodes:
            if node.target is operator.getitem:
                self._places[node] = self._places[node.all_input_nodes[0]]
        self._output = self._nodes[-1]
        self._places[self._output] = len(traced.operators)

    def first_uses(self) -> dict[str, int]:
        """Return the place at which each parameter and buffer is first used, if it is used."""
        uses = [(place, name) for node, name in self.state.items() for place in self._uses(node)]
        return {name: place for place, name in sorted(uses, reverse=True)}

    def sound_place(self, place: int) -> int:
        """Return the first place from this one on where a cut changes no result, or else the end."""
        while place < len(self.traced.operators) and not self._is_sound(place):
            place += 1
        return place

    def piece(
        self, places: Sequence[int], stage: int, owners: Mapping[str, int], device: torch.device
    ) -> Piece:
        """Build a stage's piece. A parameter or buffer that later stages use too is sent on, like any value."""
        last = stage == len(places)

        def crossing(boundary: int) -> list[fx.Node]:
            place = places[boundary]
            held = [node for node, name in self.state.items() if owners[name] <= boundary]
            return self._live(place) + [node for node in held if max(self._uses(node), default=-1) >= place]

        received = crossing(stage - 1) if stage else self._inputs
        sent = self._output.all_input_nodes if last else crossing(stage)
        graph, root = fx.Graph(), dict[str, object]()
        rekey = graph.placeholder("rekey")
        own = [node for node, name in self.state.items() if owners[name] == stage]
        copies = {node: graph.placeholder(f"value_{n}") for n, node in enumerate([*own, *received])}

        def copy_of(node: fx.Node) -> fx.Node:
            if node in self.state and node not in copies:
                problem = f"uses {self.state[node]} earlier in some passes than in others, so it cannot be cut here."
                raise ConfigError(problem, "model")
            if node not in copies:  # a constant or a subgraph, which any stage may have a copy of
                program = self.traced.program
                root[node.name] = (
                    program.constants[self.traced.state[node]].to(device)
                    if node.op == "placeholder"
                    else operator.attrgetter(str(node.target))(program.graph_module)
                )
                copies[node] = graph.get_attr(node.name)
            return copies[node]

        names = {each.node: each.name for each in self.traced.operators}
        calls = (node for node in self._nodes if node.op == "call_function" and node in self._places)
        for node in (node for node in calls if bisect_right(places, self._places[node]) == stage):
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                graph.call_method("__call__", (rekey, names[node]))
            arguments: Any = fx.node.map_aggregate(
                fx.node.map_arg((node.args, node.kwargs), copy_of),
                lambda value: device if isinstance(value, torch.device) else value,
            )
            copies[node] = graph.call_function(self._target(node), *arguments)
        graph.output(fx.node.map_arg(self._output.args[0] if last else tuple(sent), copy_of))
        return Piece(
            fx.GraphModule(root, graph),
            [self.state[node] for node in own],
            [self._example(node) for node in received],
            [self._example(node) for node in sent],
            self.traced.program.call_spec.out_spec,
        )

    def _target(self, node: fx.Node) -> Any:
        """Return a node's function. A view that is not written to may copy, as strides differ between devices."""
        if node.target is not _aten.view.default:
            return node.target
        written = any(base is _base(node) and place > self._places[node] for base, place in self._writes)
        return node.target if written else _aten.reshape.default

    def _uses(self, node: fx.Node) -> list[int]:
        return [self._places[user] for user in node.users if user in self._places]

    def _live(self, place: int) -> list[fx.Node]:
        """The values that are made before a place and used after it."""
        return [node for node, made, needed in self._lives if made < place <= needed]

    @cached_property
    def _lives(self) -> list[tuple[fx.Node, int, int]]:
        made = [node for node in self._nodes if node in self._places]
        return [(node, self._places[node], max(self._uses(node), default=-1)) for node in made]

    @cached_property
    def _shared(self) -> list[tuple[fx.Node, int, int]]:
        """The parameters and buffers that have several uses, with the first and the last."""
        uses = {node: self._uses(node) for node in self.state}
        return [(node, min(places), max(places)) for node, places in uses.items() if len(places) > 1]

    def _is_sound(self, place: int) -> bool:
        """Whether all that crosses a cut here is a tensor of fixed shape, and not written through another name."""
        live = self._live(place)
        values = [node.meta.get("val") for node in live]
        if not all(isinstance(v, Tensor) and all(type(size) is int for size in v.shape) for v in values):
            return False
        shared = [node for node, first, last in self._shared if first < place <= last]
        bases = [*map(_base, live), *shared]
        return not any(
            written >= place and base in bases and (bases.count(base) > 1 or base in self.state)
            for base, written in self._writes
        )

    @cached_property
    def _writes(self) -> list[tuple[fx.Node, int]]:
        operators = self.traced.operators
        return [(_base(node), place) for place, each in enumerate(operators) for node in _written(each.node)]

    @cached_property
    def _learning(self) -> set[fx.Node]:
        """The values that have a gradient."""
        learning = {node for node in self.state if node.meta["val"].requires_grad}
        for node in self._nodes:
            if node.target is not _aten.detach.default and not learning.isdisjoint(node.all_input_nodes):
                learning |= {node, *map(_base, _written(node))}
            value = node.meta.get("val")
            if isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex()):
                learning.discard(node)
        return learning

    def _example(self, node: fx.Node) -> Tensor:
        value = node.meta["val"]
        strided = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        dense = torch.empty_like(strided) if node not in self.state else strided.new_empty(value.shape)
        return dense.requires_grad_(node in self._learning)


def _arguments(node: fx.Node) -> Iterator[tuple[torch.Argument, object]]:
    if schema := getattr(node.target, "_schema", None):
        for n, argument in enumerate(schema.arguments):
            yield argument, node.args[n] if n < len(node.args) else node.kwargs.get(argument.name)


def _written(node: fx.Node) -> list[fx.Node]:
    """Find what an operator changes in place. BatchNorm's schema does not say that it changes its statistics."""
    arguments = list(_arguments(node))
    trains = any(each.name in ("training", "use_input_stats") and value for each, value in arguments)
    return [
        value
        for each, value in arguments
        if isinstance(value, fx.Node)
        and ((each.alias_info and each.alias_info.is_write) or (trains and each.name in _RUNNING_STATISTICS))
    ]


def _base(node: fx.Node) -> fx.Node:
    """Find the value whose memory this one may share."""
    while node.target is operator.getitem or any(each.alias_info for each, _ in list(_arguments(node))[:1]):
        source = node.all_input_nodes[0]
        if node.target is operator.getitem and _base(source) is source:
            break
        node = source
    return node

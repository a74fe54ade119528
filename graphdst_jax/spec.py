"""Everything that fixes a model's architecture. It is hashable, so jitted functions can close over it."""

import functools

import msgspec

from graphdst_jax.config import EncoderConfig, ModelConfig
from graphdst_jax.plugins import import_class
from graphdst_jax.schema import Schema
from graphdst_jax.state import DEFAULT_OPERATIONS, Operation
from graphdst_jax.topology import GraphTopology

_get_topology = functools.cache(GraphTopology)

MIN_DECODING_STEPS = 64


class ModelSpec(msgspec.Struct, frozen=True):
    """A model's schema, encoder size and options."""

    schema: Schema
    bert: EncoderConfig
    options: ModelConfig
    eos_id: int
    max_value_length: int  # of the longest training value, in tokens, with [EOS]
    operations: tuple[Operation, ...] = DEFAULT_OPERATIONS  # in the order of the classifier's outputs
    turn_domains: tuple[str, ...] = ()  # the domain head's outputs; there is no head if there are none
    carry_decoder_state: bool = False  # SOM-DST's decoder runs on from one slot to the next
    output_ids: tuple[int, ...] | None = None  # sorted; Eq. 1 covers only these, or the whole vocabulary if None

    @property
    def topology(self) -> GraphTopology:
        """The full state graph of the schema."""
        builder = self.options.graph.custom_builder
        return _get_topology(self.schema, self.options.graph, builder and import_class(builder, "graph builder"))

    @property
    def decoding_steps(self) -> int:
        """The most tokens that inference generates for a value. SOM-DST's weights depend on its own number."""
        return self.max_value_length if self.carry_decoder_state else max(self.max_value_length, MIN_DECODING_STEPS)

    @property
    def edge_types(self) -> tuple[str, ...]:
        """The names of the rows of the edge embedding."""
        return self.topology.edge_types

    @property
    def graph_blocks(self) -> range:
        """The indices of the graph-enhanced encoder blocks."""
        depth, graph = self.bert.num_hidden_layers, self.options.graph
        return range(depth - graph.blocks if graph.enabled else depth, depth)

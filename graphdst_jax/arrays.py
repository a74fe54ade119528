"""The fixed-shape arrays that pass between the features and the model: NumPy on the host, JAX under jit."""

from typing import Any, NamedTuple

from jaxtyping import Bool, Float, Int

IGNORED = -1
MAX_RANK = 4  # of a token that a search can choose; see `Engine.search_values`


class Graph(NamedTuple):
    """A batch of turns' graphs and a last graph of padding, laid out as in a jraph.GraphsTuple."""

    nodes: Int[Any, "graph_node"]  # turn * len(topology.node_names) + node
    edges: Int[Any, "edge"]  # indices into `spec.edge_types`
    senders: Int[Any, "edge"]
    receivers: Int[Any, "edge"]
    n_node: Int[Any, "graph"]
    n_edge: Int[Any, "graph"]


class Inputs(NamedTuple):
    """The encoder's inputs. A padding turn has no true `attention_mask` entry and no graph."""

    input_ids: Int[Any, "turn token"]
    token_type_ids: Int[Any, "turn token"]
    attention_mask: Bool[Any, "turn token"]
    token_slots: Int[Any, "turn token"]  # the slot that a token of the state belongs to; IGNORED elsewhere
    slot_positions: Int[Any, "turn slot"]
    filled: Bool[Any, "turn slot"]
    graph: Graph


class Updates(NamedTuple):
    """A flat list of the slots whose value is to be written, in order of turn and then slot."""

    turn: Int[Any, "update"]
    slot: Int[Any, "update"]


class MaskedTokens(NamedTuple):
    """The text tokens that were replaced by the mask token."""

    positions: Int[Any, "turn masked"]
    labels: Int[Any, "turn masked"]  # indices into `maskable_ids`; IGNORED for padding
    maskable_ids: Int[Any, "maskable"]


class Targets(NamedTuple):
    """The labels of a batch, with its updates and their tokens as flat, padded lists."""

    operations: Int[Any, "turn slot"]  # IGNORED in a padding turn
    domains: Int[Any, "turn"]  # IGNORED where unknown
    updates: Updates
    values: Int[Any, "update step"]  # each ends in [EOS]
    value_lengths: Int[Any, "update"]  # 0 for a padding update
    target_token_indices: Int[Any, "value_token"]  # indices into the flattened `values`; IGNORED for padding
    masked: MaskedTokens | None = None


class Batch(NamedTuple):
    """The inputs and targets of one micro-batch."""

    inputs: Inputs
    targets: Targets
    teacher_forced: Bool[Any, ""] | None = None  # None is always, and compiles no other path


class BatchCapacity(NamedTuple):
    """The static sizes of a batch. Each distinct capacity is compiled once. All but `length` are totals over turns."""

    turns: int
    length: int
    nodes: int
    edges: int
    updates: int = 0
    value_tokens: int = 0


class ForcedOutputs(NamedTuple):
    """Choices that replace the model's own, for oracles and benchmarks. IGNORED leaves the choice to the model."""

    operations: Int[Any, "turn slot"]
    value_lengths: Int[Any, "turn slot"]  # decoding steps; [EOS] then ends nothing


class Predictions(NamedTuple):
    """The outputs for a batch of turns. Values are defined only for updates, and only up to the first [EOS]."""

    operations: Int[Any, "turn slot"]
    confidences: Float[Any, "turn slot"]  # the operation's probability, times the value's for an update
    value_ids: Int[Any, "turn slot step"]
    copied_from: Int[Any, "turn slot step"]  # the most attended input position that holds the token
    gates: Float[Any, "turn slot"] | None = None  # beta of Eq. 10, in the last graph-enhanced block
    graph_attention: Float[Any, "turn node"] | None = None  # of Eq. 5


class Candidates(NamedTuple):
    """Several values for one slot. Each is defined up to its first [EOS]."""

    ids: Int[Any, "candidate step"]
    probabilities: Float[Any, "candidate step"]  # the first step's is multiplied by that of the update
    copied_from: Int[Any, "candidate step"]

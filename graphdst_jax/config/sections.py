"""Typed, frozen settings. docs/configuration.md explains each key."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

Count = Annotated[int, Meta(ge=1, le=10**9)]
Size = Annotated[int, Meta(ge=1, le=16384)]
Depth = Annotated[int, Meta(ge=1, le=48)]
UnitInterval = Annotated[float, Meta(ge=0, le=1)]
DropoutRate = Annotated[float, Meta(ge=0, lt=1)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e6)]
PositiveFloat = Annotated[float, Meta(gt=0, le=1e6)]
Precision = Literal["auto", "bfloat16", "float32"]

BUILT_IN_LAYERS = ("rgcn", "rgat")


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of all settings: immutable, hashable, and without unknown keys."""


class EncoderConfig(Section, frozen=True):
    """The keys are those of transformers' BertConfig."""

    hidden_size: Size = 64
    num_hidden_layers: Depth = 2
    num_attention_heads: Size = 4
    intermediate_size: Size = 128
    vocab_size: Annotated[int, Meta(ge=8, le=10**6)] = 8000
    max_position_embeddings: Size = 512
    type_vocab_size: Annotated[int, Meta(ge=2, le=64)] = 2
    layer_norm_eps: PositiveFloat = 1e-12

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")


class GraphConfig(Section, frozen=True):
    """`model.graph`: the state graph and its fusion into the encoder."""

    enabled: bool = True
    layer: str | None = None
    layers: Depth = 1
    blocks: Depth = 1
    query: Literal["cls", "slot"] = "cls"
    fuse: Literal["filled", "active_domain"] = "filled"
    composition: Literal["subtract", "multiply", "correlate"] = "subtract"
    aggregation: Literal["sum", "mean", "attention"] = "sum"
    co_occurrence: bool = True
    slot_nodes: Literal["filled", "active_domain", "all"] = "filled"
    slot_edges: bool = True
    same_value_edges: bool = False
    same_name_edges: bool = False
    edges: dict[str, tuple[tuple[str, str], ...]] = {}
    builder: str | None = None
    layer_args: dict[str, Any] = {}

    def __hash__(self) -> int:
        """The mappings are left out, since they are not hashable. Equality still compares them."""
        return hash(tuple(value for value in msgspec.structs.astuple(self) if not isinstance(value, dict)))

    @property
    def custom_layer(self) -> str | None:
        """The name of the custom graph layer, if one is in use."""
        return self.layer if self.enabled and self.layer not in BUILT_IN_LAYERS else None

    @property
    def custom_builder(self) -> str | None:
        """The name of the custom graph builder, if one is in use."""
        return self.builder if self.enabled else None


class ModelConfig(Section, frozen=True):
    """`model`: the input layout and the architecture above the encoder."""

    layout: Literal["spelled", "compact"] = "compact"
    max_length: Annotated[int, Meta(ge=32, le=16384)] = 512
    dropout: DropoutRate = 0.1
    attention_dropout: DropoutRate = 0.0
    graph: GraphConfig = GraphConfig()


class LossWeights(Section, frozen=True):
    """`train.loss`: the weight of each loss in the total."""

    operation: NonNegativeFloat = 1.0
    value: NonNegativeFloat = 1.0
    domain: NonNegativeFloat = 1.0
    masked_language: NonNegativeFloat = 0.3


class StateNoise(Section, frozen=True):
    """`train.state_noise`: the probability of each error that is put into the previous state."""

    drop: UnitInterval = 0.0
    replace: UnitInterval = 0.0
    surplus: UnitInterval = 0.0

    def __post_init__(self) -> None:
        if self.drop + self.replace > 1:
            raise ValueError("drop and replace must add up to at most 1")


class ParameterGroup(Section, frozen=True):
    """The peak learning rate, warm-up fraction and weight decay of one optimiser group."""

    rate: NonNegativeFloat = 1e-3
    warmup: DropoutRate = 0.1
    weight_decay: UnitInterval = 0.0


class OptimiserConfig(Section, frozen=True):
    """`optimiser`: AdamW, by parameter group."""

    encoder: ParameterGroup = ParameterGroup(rate=1e-4)
    words: ParameterGroup = ParameterGroup(rate=1e-4)
    heads: ParameterGroup = ParameterGroup()
    decoder: ParameterGroup = ParameterGroup()
    graph: ParameterGroup = ParameterGroup()
    layer_decay: Annotated[float, Meta(gt=0, le=1)] = 1.0
    epsilon: PositiveFloat = 1e-6
    clip_norm: PositiveFloat | None = 1.0


class TrainConfig(Section, frozen=True):
    """`train`: the schedule, batching and augmentation."""

    epochs: PositiveFloat = 1.0
    min_steps: Count = 1
    max_steps: Count | None = None
    trained_blocks: Depth | None = None
    reset_graph: bool | None = None
    batch_size: Size = 32
    batch_by_length: bool = True
    length_buckets: Depth = 6
    word_dropout: DropoutRate = 0.0
    masking: DropoutRate = 0.0
    state_noise: StateNoise = StateNoise()
    slot_shuffle: UnitInterval = 0.0
    value_swap: UnitInterval = 0.0
    state_corruption: UnitInterval = 0.0
    plain_epochs: NonNegativeFloat = 0.0
    teacher_forcing: UnitInterval = 1.0
    operation_priors: bool = True
    embedding_scale: PositiveFloat = 1.0
    loss: LossWeights = LossWeights()
    evaluations: Count = 1
    dev_share: Annotated[float, Meta(gt=0, lt=1)] = 0.1


class RuntimeConfig(Section, frozen=True):
    """How a run uses the machine. These alone may change when it resumes."""

    precision: Precision = "auto"
    micro_batch_size: Size | None = None
    remat: bool = False
    log_every: Count = 20
    checkpoint_minutes: NonNegativeFloat = 10.0


class Config(Section, frozen=True):
    """All settings of a run."""

    encoder: str | None = None
    scratch_encoder: EncoderConfig = EncoderConfig()
    init_from: str | None = None
    data: str | None = None
    seed: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    optimiser: OptimiserConfig = OptimiserConfig()
    runtime: RuntimeConfig = RuntimeConfig()

    def __post_init__(self) -> None:
        if self.train.trained_blocks and not self.init_from:
            raise ValueError("train.trained_blocks freezes the embeddings, so it needs a trained model in init_from")

"""A model in memory."""

import dataclasses
from typing import Any

import msgspec

from graphdst_jax.calibration import Calibration
from graphdst_jax.features.vocabulary import Vocabulary
from graphdst_jax.spec import ModelSpec
from graphdst_jax.utils.trees import Params


class Provenance(msgspec.Struct, frozen=True, omit_defaults=True):
    """What produced a model. Models get shared, so a local path is reduced to its last name."""

    version: str | None = None
    encoder: str | None = None
    encoder_revision: str | None = None
    has_own_vocabulary: bool = False  # it was built from the training text
    config: dict[str, Any] | None = None  # of the run
    dev_dialogues: tuple[str, ...] = ()  # short digests, so that a fine-tuning holds out the same ones
    step: int | None = None
    dev_joint_goal_accuracy: float | None = None
    layer_probe: list[float] | None = None  # see `probe_graph_layer`
    builder_probe: str | None = None  # see `probe_graph_builder`


@dataclasses.dataclass(frozen=True)
class Model:
    """A specification, its parameters and its tokenizer."""

    spec: ModelSpec
    params: Params
    vocabulary: Vocabulary
    labels: tuple[str, ...] = ()  # the training values, used only to detokenise the decoder's output
    calibration: Calibration | None = None
    provenance: Provenance = dataclasses.field(default_factory=Provenance)

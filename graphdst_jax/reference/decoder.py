"""The value generator (Eq. 1 to 4): a GRU that writes from the vocabulary or copies from the input."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from graphdst_jax.spec import ModelSpec


class Memory(NamedTuple):
    """What the decoder reads at every step."""

    words: Float[Tensor, "vocabulary hidden"]
    hidden: Float[Tensor, "update token hidden"]
    input_ids: Int[Tensor, "update token"]
    attention_mask: Bool[Tensor, "update token"]
    graph_summary: Float[Tensor, "update hidden"] | None


class Step(NamedTuple):
    """The results of one decoding step."""

    state: Float[Tensor, "update hidden"]
    attention: Float[Tensor, "update token"]  # Eq. 2
    alpha: Float[Tensor, "update 1"]  # Eq. 4


class Decoder(nn.Module):
    """The GRU and the copy gate."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        size = spec.bert.hidden_size
        self.dropout = nn.Dropout(spec.options.dropout)
        self.gru = nn.GRU(size, size)
        self.gate = nn.Linear(3 * size, 1)
        self.graph_gate = nn.Linear(size, 1, bias=False) if spec.options.graph.enabled else None
        self.output_ids = nn.Buffer(torch.tensor(spec.output_ids), persistent=False) if spec.output_ids else None

    def take_step(
        self, memory: Memory, gru_input: Float[Tensor, "update hidden"], state: Float[Tensor, "update hidden"]
    ) -> Step:
        """Advance the GRU by one input, and compute Eq. 2 and 4."""
        dtype = memory.words.dtype  # under autocast too, the state and the probabilities keep the weights' precision
        gru_input = self.dropout(gru_input).to(dtype)
        state = self.gru(gru_input[None], state[None].to(dtype))[1][0].to(dtype)
        scores = torch.einsum("uth,uh->ut", memory.hidden, state)
        attention = scores.masked_fill(~memory.attention_mask, -torch.inf).softmax(-1, dtype=dtype)
        context = torch.einsum("ut,uth->uh", attention, memory.hidden)
        logit = self.gate(torch.cat([gru_input, state, context], dim=-1))
        if self.graph_gate is not None:
            logit = logit + self.graph_gate(memory.graph_summary)
        # The paper writes a softmax, but that of one number is always 1.
        return Step(state, attention, logit.to(dtype).sigmoid())

    def compute_distribution(self, memory: Memory, step: Step) -> Float[Tensor, "update vocabulary"]:
        """Eq. 3, over the whole vocabulary."""
        words = memory.words if self.output_ids is None else memory.words[self.output_ids]
        generated = (step.state @ words.T).softmax(-1, dtype=words.dtype)  # Eq. 1
        if self.output_ids is not None:
            generated = generated.new_zeros(len(generated), len(memory.words)).index_copy(1, self.output_ids, generated)
        copied = torch.zeros_like(generated).scatter_add(1, memory.input_ids, step.attention)
        return step.alpha * generated + (1 - step.alpha) * copied  # Eq. 3

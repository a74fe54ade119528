"""The whole model (section 3.1), its losses, and its conversion to and from a model directory."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional
from transformers import BertConfig, BertModel

from graphdst_jax.arrays import IGNORED, Batch, Graph, Inputs, Targets, Updates
from graphdst_jax.errors import UserError
from graphdst_jax.reference.decoder import Decoder, Memory
from graphdst_jax.reference.graph import StateGraph, compute_attention, gather_positions
from graphdst_jax.spec import ModelSpec
from graphdst_jax.utils.trees import Params, unflatten_params
from graphdst_jax.weights.bundle import Model
from graphdst_jax.weights.model_files import StoredModel, read_stored_model, save_model
from graphdst_jax.weights.torch_names import from_torch, require_all_parameters_used, to_torch, validate_params


class Encoded(NamedTuple):
    """The results of the encoder and the two heads."""

    input_ids: Int[Tensor, "turn token"]
    attention_mask: Bool[Tensor, "turn token"]
    hidden_states: list[Float[Tensor, "turn token hidden"]]  # the embeddings, then each block's output
    hidden: Float[Tensor, "turn token hidden"]
    pooled: Float[Tensor, "turn hidden"]
    slots: Float[Tensor, "turn slot hidden"]
    graph_nodes: list[Float[Tensor, "turn node hidden"]]  # for each graph block; domains first, zero where absent
    fused: list[Float[Tensor, "turn token hidden"]]  # for each graph block, the attention output after Eq. 9
    graph_summary: Float[Tensor, "turn slot hidden"] | None  # Eq. 5; the same for all slots if [CLS] is the query
    operation_logits: Float[Tensor, "turn slot operation"]
    domain_logits: Float[Tensor, "turn domain"] | None


class GraphDST(nn.Module):
    """Graph-DST on transformers' BertModel."""

    def __init__(self, spec: ModelSpec, attn_implementation: str = "sdpa") -> None:
        super().__init__()
        options, size = spec.options, spec.bert.hidden_size
        if options.graph.custom_layer:
            raise UserError("the model has a custom graph layer in Flax, so it has no PyTorch form")
        self.spec = spec
        # Plain values, so that torch.compile need not trace through the spec.
        self.first_graph_block = spec.graph_blocks.start
        self.slots_query_graph = options.graph.query == "slot"

        self.slot_embeddings = nn.Embedding(len(spec.schema.slots), size) if options.layout == "compact" else None
        self.graph = StateGraph(spec) if options.graph.enabled else None
        self.dropout = nn.Dropout(options.dropout)
        self.operation_head = nn.Linear(size, len(spec.operations))
        self.domain_head = nn.Linear(size, len(spec.turn_domains)) if spec.turn_domains else None
        self.decoder = Decoder(spec)
        self.apply(_initialise_weights)
        self.bert = BertModel(
            BertConfig(
                **msgspec.structs.asdict(spec.bert),
                hidden_dropout_prob=options.dropout,
                attention_probs_dropout_prob=options.attention_dropout,
                pad_token_id=None,
                attn_implementation=attn_implementation,
            )
        )

    @property
    def words(self) -> nn.Embedding:
        """Shared by the encoder's input and the decoder's input and output."""
        return self.bert.embeddings.word_embeddings

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.words.weight.device

    def embed_tokens(self, inputs: Inputs) -> Float[Tensor, "turn token hidden"]:
        """BERT's embeddings, with the slot embeddings of the compact layout."""
        tokens = self.words(inputs.input_ids)
        if self.slot_embeddings is not None:
            in_state = inputs.token_slots != IGNORED
            tokens = tokens + self.slot_embeddings(inputs.token_slots.clamp(min=0)) * in_state[..., None]
        return self.bert.embeddings(inputs_embeds=tokens, token_type_ids=inputs.token_type_ids)

    def encode(self, inputs: Inputs) -> Encoded:
        """Run the graph-enhanced encoder and the two heads."""
        hidden = self.embed_tokens(inputs)
        # A padding turn sees its first token, so that no softmax is over nothing.
        attention_mask = inputs.attention_mask | (torch.arange(hidden.shape[1], device=hidden.device) == 0)
        mask = hidden.new_zeros(attention_mask.shape).masked_fill(~attention_mask, -torch.inf)[:, None, None]
        adjacency = self.graph.build_adjacency(inputs.graph, len(hidden)) if self.graph is not None else None

        hidden_states, graph_nodes, fused = [hidden], [], []
        # BERT's blocks are called in parts, because the graph comes between the heads and their output projection.
        for index, block in enumerate(self.bert.encoder.layer):
            attended = block.attention.self(hidden, attention_mask=mask)[0]
            if self.graph is not None and index >= self.first_graph_block:
                attended, nodes = self.graph(index - self.first_graph_block, attended, inputs.slot_positions, adjacency)
                graph_nodes.append(nodes)
                fused.append(attended)
            hidden = block.feed_forward_chunk(block.attention.output(attended, hidden))
            hidden_states.append(hidden)

        pooled, slots = self.bert.pooler(hidden), gather_positions(hidden, inputs.slot_positions)
        graph_summary = None
        if adjacency is not None:
            queries = slots if self.slots_query_graph else hidden[:, :1]
            graph_summary = compute_attention(queries, graph_nodes[-1], adjacency.present[:, None]).expand_as(slots)
        return Encoded(
            input_ids=inputs.input_ids,
            attention_mask=attention_mask,
            hidden_states=hidden_states,
            hidden=hidden,
            pooled=pooled,
            slots=slots,
            graph_nodes=graph_nodes,
            fused=fused,
            graph_summary=graph_summary,
            operation_logits=self.operation_head(self.dropout(slots)),
            domain_logits=self.domain_head(self.dropout(pooled)) if self.domain_head is not None else None,
        )

    def start_decoding(
        self, encoded: Encoded, updates: Updates
    ) -> tuple[Memory, Float[Tensor, "update hidden"], Float[Tensor, "update hidden"]]:
        """The arguments of the first `decoder.take_step`: its memory, input and state."""
        turn, slot = updates
        summary = encoded.graph_summary[turn, slot] if encoded.graph_summary is not None else None
        memory = Memory(
            self.words.weight, encoded.hidden[turn], encoded.input_ids[turn], encoded.attention_mask[turn], summary
        )
        return memory, encoded.slots[turn, slot], encoded.pooled[turn]

    def compute_value_distributions(
        self, encoded: Encoded, targets: Targets, teacher_forced: bool = True
    ) -> Float[Tensor, "update step vocabulary"]:
        """Every update starts afresh, as in the paper: `carry_decoder_state` is for inference alone."""
        memory, gru_input, state = self.start_decoding(encoded, targets.updates)
        distributions = []
        for gold in targets.values.unbind(1):
            step = self.decoder.take_step(memory, gru_input, state)
            distributions.append(self.decoder.compute_distribution(memory, step))
            gru_input, state = self.words(gold if teacher_forced else distributions[-1].argmax(-1)), step.state
        return torch.stack(distributions, dim=1)

    def compute_mean_value_loss(
        self, encoded: Encoded, targets: Targets, teacher_forced: bool = True
    ) -> Float[Tensor, ""]:
        """The mean over the batch's real value tokens."""
        distributions = self.compute_value_distributions(encoded, targets, teacher_forced)
        likelihoods = distributions.gather(2, targets.values[..., None])[..., 0]
        real = torch.arange(likelihoods.shape[1], device=likelihoods.device) < targets.value_lengths[:, None]
        negative_log_likelihoods = -likelihoods.clamp(min=torch.finfo(likelihoods.dtype).tiny).log()
        return (negative_log_likelihoods * real).sum() / real.sum().clamp(min=1)

    def compute_losses(self, batch: Batch) -> Float[Tensor, "3"]:
        """The operation, value and domain losses, unweighted."""
        encoded, targets = self.encode(batch.inputs), batch.targets
        operation = _compute_cross_entropy(encoded.operation_logits.flatten(0, 1), targets.operations.flatten())
        value = self.compute_mean_value_loss(
            encoded, targets, batch.teacher_forced is None or bool(batch.teacher_forced)
        )
        if encoded.domain_logits is None:
            return torch.stack([operation, value, torch.zeros_like(operation)])
        return torch.stack([operation, value, _compute_cross_entropy(encoded.domain_logits, targets.domains)])


def _initialise_weights(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Embedding):
        nn.init.normal_(module.weight, std=0.02)
    if isinstance(module, nn.Linear) and module.bias is not None:
        nn.init.zeros_(module.bias)


def _compute_cross_entropy(logits: Float[Tensor, "item label"], labels: Int[Tensor, "item"]) -> Float[Tensor, ""]:
    # PyTorch's own mean is NaN when every label is ignored.
    total = functional.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="sum")
    return total / (labels != IGNORED).sum().clamp(min=1)


def to_tensors(tree: Any, device: torch.device | str | None = None) -> Any:
    """A Batch or any part of one as the same tuples of tensors."""
    if tree is None:
        return None
    if isinstance(tree, Batch):
        # The flag picks a Python branch, so reading it must not wait for the device.
        return Batch(
            to_tensors(tree.inputs, device), to_tensors(tree.targets, device), to_tensors(tree.teacher_forced, "cpu")
        )
    if isinstance(tree, Inputs | Graph | Targets | Updates):
        return type(tree)(*(to_tensors(field, device) for field in tree))
    tensor = torch.as_tensor(tree, device=device)
    return tensor.long() if tensor.dtype == torch.int32 else tensor


def from_model(model: Model, attn_implementation: str = "sdpa") -> GraphDST:
    """A module in evaluation mode, with a copy of `model`'s weights."""
    module = GraphDST(model.spec, attn_implementation)
    module.load_state_dict({name: torch.tensor(array) for name, array in to_torch(model.params).items()})
    return module.eval()


def to_model(module: GraphDST, like: Model) -> Model:
    """`like`, with a copy of the module's weights."""
    weights = {name: tensor.to("cpu", torch.float32, copy=True).numpy() for name, tensor in module.state_dict().items()}
    return dataclasses.replace(like, params=validate_params(from_torch(weights, like.params), like.params))


def restore_params(stored: StoredModel) -> Params:
    """The stored tensors, validated against the module, as a tree that `from_model` takes."""
    tensors = stored.tensors if stored.framework == "torch" else to_torch(unflatten_params(stored.tensors))
    with torch.device("meta"):
        shapes = GraphDST(stored.model.spec).state_dict()
    require_all_parameters_used(set(tensors), set(shapes))
    return validate_params(tensors, shapes)  # `to_torch` leaves PyTorch's own names as they are


def load(folder: str | Path) -> GraphDST:
    """Load a model directory, in either layout, as a module."""
    stored = read_stored_model(folder)
    if stored.model.spec.options.graph.custom_builder:
        raise UserError("the model has a custom graph builder; give it to load_model, and that model to from_model")
    return from_model(dataclasses.replace(stored.model, params=restore_params(stored)))


def save(module: GraphDST, like: Model, folder: str | Path) -> None:
    """Write `module` in PyTorch's layout, with the specification and tokenizer of `like`."""
    save_model(to_model(module, like), folder, framework="torch")

"""The optimiser and one step of training."""

import re
from collections import defaultdict
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

from graphdst_jax.arrays import Batch
from graphdst_jax.config import Config, OptimiserConfig
from graphdst_jax.reference.model import GraphDST, to_tensors

# The first prefix that fits a weight's name decides its group.
_GROUPS = {
    "bert.embeddings.word_embeddings.": "words",
    "bert.": "encoder",
    "graph.": "graph",
    "decoder.": "decoder",
    "": "heads",
}


def make_optimiser(
    module: GraphDST, config: OptimiserConfig, total_steps: int, **adamw_kwargs: Any
) -> tuple[AdamW, LambdaLR]:
    """AdamW with a group for each rate and decay, and its schedule."""
    members = defaultdict(list)
    for name, parameter in module.named_parameters():
        group = next(group for prefix, group in _GROUPS.items() if name.startswith(prefix))
        if group == "words" and module.spec.output_ids:  # a large vocabulary's embedding is not trained
            parameter.requires_grad_(False)
            continue
        block, block_count = re.match(r"bert\.encoder\.layer\.([0-9]+)", name), module.spec.bert.num_hidden_layers
        is_embedding = group == "encoder" and name.startswith("bert.embeddings")
        height = block_count - 1 - int(block[1]) if block else block_count * is_embedding
        members[group, "bias" not in name and "LayerNorm" not in name, config.layer_decay**height].append(parameter)

    groups, schedules = [], []
    for (group, decays, factor), parameters in members.items():
        settings = getattr(config, group)
        decay = settings.weight_decay if decays else 0.0
        groups.append({"name": group, "params": parameters, "lr": settings.rate * factor, "weight_decay": decay})
        schedules.append(partial(_compute_rate_factor, warmup=int(settings.warmup * total_steps), total=total_steps))
    optimiser = AdamW(groups, eps=config.epsilon, **adamw_kwargs)
    return optimiser, LambdaLR(optimiser, schedules)


def _compute_rate_factor(step: int, warmup: int, total: int) -> float:
    return step / warmup if step < warmup else max(total - step, 0) / (total - warmup)


def train_step(
    module: GraphDST, optimiser: AdamW, scheduler: LambdaLR, batch: Batch, config: Config
) -> Float[Tensor, "3"]:
    """Learn from a batch of arrays or tensors, and return its unweighted losses before the update."""
    if not module.training:
        module.train()
    optimiser.zero_grad()
    losses, weights = module.compute_losses(to_tensors(batch, module.device)), config.train.loss
    operation, value, domain = losses
    (weights.operation * operation + weights.value * value + weights.domain * domain).backward()
    if config.optimiser.clip_norm is not None:
        nn.utils.clip_grad_norm_(module.parameters(), config.optimiser.clip_norm)
    optimiser.step()
    scheduler.step()
    return losses.detach()

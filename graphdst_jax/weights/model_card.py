"""The README.md of a model that is exported for the hub."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from graphdst_jax.weights.bundle import Model
from graphdst_jax.weights.hub import get_display_name

_LISTED_VALUES = 20


def render_model_card(model: Model, evaluations: Iterable[Mapping[str, Any]]) -> str:
    """`evaluations` are the contents of this model's metrics.json files. Users' text stands only in code blocks."""
    origin, config = model.provenance, model.provenance.config
    header = {"library_name": "graphdst-jax", "tags": ["dialogue-state-tracking"]}
    data = config["data"] if config else None
    scores = [
        {"data": get_display_name(str(metrics["data"]))}
        | {key: metrics[key] for key in ("split", "joint_goal_accuracy", "joint_goal_accuracy_interval")}
        for metrics in evaluations
    ]
    if origin.dev_joint_goal_accuracy is not None:
        scores.insert(0, {"data": data, "split": "dev", "joint_goal_accuracy": origin.dev_joint_goal_accuracy})
    facts = {"data": data, "encoder": origin.encoder, "encoder_revision": origin.encoder_revision, "step": origin.step}
    facts |= {"version": origin.version, "slots": [str(slot) for slot in model.spec.schema.slots]}
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        "# A Graph-DST dialogue state tracker",
        '```python\nfrom graphdst_jax import Tracker\n\nTracker.load("hf://OWNER/NAME").step(user="...").state\n```',
        "## Data and encoder",
        _format_yaml_block({name: value for name, value in facts.items() if value is not None}),
        "## Scores",
        _format_yaml_block(scores) if scores else "No evaluation of this model is recorded.",
        "## Training command",
    ]
    if config:
        sections += [
            "`graphdst train --config config.yaml --out run`, where `config.yaml` is:",
            _format_yaml_block(config),
        ]
    else:
        sections.append("The model records no training config.")
    sections += [
        "## Training text that this model holds",
        f"`labels.json` lists all {len(model.labels):,} distinct slot values of the training data, and `config.json` "
        "the slots' names and allowed values. Check them for personal data before you upload. The first values:",
        _format_yaml_block(list(model.labels[:_LISTED_VALUES])),
        "`tokenizer.json` lists words of the training dialogues."
        if origin.has_own_vocabulary or not origin.encoder
        else "`tokenizer.json` is the pretrained encoder's, and holds no training text.",
        "Like any trained weights, these may have memorised parts of the dialogues.",
    ]
    return "\n\n".join(sections) + "\n"


def _format_yaml_block(value: Any) -> str:
    text = yaml.safe_dump(value, allow_unicode=True, sort_keys=False, default_flow_style=None)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"

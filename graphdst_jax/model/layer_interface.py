"""Creates, calls and fingerprints the graph layer that a config names."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int
from jraph import GraphsTuple

from graphdst_jax.config import GraphConfig
from graphdst_jax.config.sections import BUILT_IN_LAYERS
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.plugins import import_class
from graphdst_jax.spec import ModelSpec
from graphdst_jax.utils.trees import flatten_params, unflatten_params

_LOWERED_WIDTH = 768
_PROBE_NODES, _PROBE_EDGES = 9, 24


class GraphLabels(NamedTuple):
    """The keyword arguments that a layer receives if its `__call__` names them."""

    node_kinds: Int[Array, "node"]  # DOMAIN_NODE, FILLED_SLOT_NODE or EMPTY_SLOT_NODE
    edge_types: Int[Array, "edge"]  # indices into `spec.edge_types`
    edge_type_count: int


def import_graph_layer(name: str) -> type[nn.Module]:
    """Import `module:Class`. The name must come from the user, never from a stored model."""
    if name.isidentifier():
        raise UserError(f"the graph layer {name} is not {', '.join(BUILT_IN_LAYERS)} or a class given as module:Class")
    layer = import_class(name, "graph layer")
    if not issubclass(layer, nn.Module):
        raise UserError(f"the graph layer {name} is not a subclass of flax.linen.Module")
    return layer


def create_layer(kind: type[nn.Module], options: GraphConfig, **fields: Any) -> nn.Module:
    """An instance of `kind`, with `options.layer_args`."""
    names = {field.name for field in dataclasses.fields(kind) if field.init} - {"parent", "name", *fields}
    if unknown := options.layer_args.keys() - names:
        raise UserError(
            f"layer_args has {min(unknown)}, but the graph layer {options.layer} takes "
            f"{', '.join(sorted(names)) or 'no arguments'}"
        )
    with prefix_errors(f"the graph layer {options.layer} needs a default or layer_args for each field", TypeError):
        return kind(**options.layer_args, **fields)


def select_labels(layer: nn.Module, labels: GraphLabels) -> dict[str, Any]:
    """Those of `labels` that `layer` takes."""
    parameters = inspect.signature(layer.__call__).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in labels._asdict().items() if takes_any or name in parameters}


def lower_graph_layer(options: GraphConfig) -> str:
    """What a custom layer computes on a small graph, as text. It changes with its code, and with JAX's version."""
    layer = create_layer(import_graph_layer(str(options.layer)), options)

    def apply_layer(key: Array, graph: GraphsTuple, self_loop: Float[Array, "width"]) -> GraphsTuple:
        labels = select_labels(layer, GraphLabels(np.arange(3), np.arange(2), 2))  # type: ignore[arg-type]
        result, _ = layer.init_with_output({"params": key, "dropout": key}, graph, self_loop, **labels)
        if type(result) is not GraphsTuple or result.nodes.shape != graph.nodes.shape:
            raise UserError(
                f"the graph layer {options.layer} must return a GraphsTuple whose nodes keep their shape, "
                f"at any width (it was tried at {_LOWERED_WIDTH})"
            )
        return result

    apply_layer.__name__ = "output"  # it names the lowered module, whose digest runs have stored
    nodes, edges, ends = jnp.zeros((3, _LOWERED_WIDTH)), jnp.zeros((2, _LOWERED_WIDTH)), jnp.zeros(2, int)
    graph = GraphsTuple(nodes, edges, ends, ends, None, jnp.array([2, 1]), jnp.array([1, 1]))
    return jax.jit(apply_layer).lower(jax.random.key(0), graph, nodes[0]).as_text()


def probe_graph_layer(spec: ModelSpec) -> list[float]:
    """Projections of a custom layer's output for fixed weights and inputs. Only what it computes affects them."""
    options, width = spec.options.graph, spec.bert.hidden_size
    layer = create_layer(import_graph_layer(str(options.layer)), options)
    rng = np.random.RandomState(0)  # NumPy guarantees this generator's stream across versions
    nodes, edges = (rng.normal(size=(count + 1, width)).astype(np.float32) for count in (_PROBE_NODES, _PROBE_EDGES))
    senders, receivers = (np.append(ends, _PROBE_NODES) for ends in rng.randint(_PROBE_NODES, size=(2, _PROBE_EDGES)))
    graph = GraphsTuple(
        nodes, edges, senders, receivers, None, np.array([_PROBE_NODES, 1]), np.array([_PROBE_EDGES, 1])
    )
    type_count = len(spec.edge_types)

    def call_layer(method: Any, variables: Any, graph: GraphsTuple) -> Any:
        labels = GraphLabels(jnp.arange(len(nodes)) % 3, jnp.arange(len(edges)) % type_count, type_count)
        return method(variables, graph, graph.edges[0], **select_labels(layer, labels))

    variables = jax.eval_shape(lambda graph: call_layer(layer.init, jax.random.key(0), graph), graph)
    params = {
        path: (rng.normal(size=array.shape) * width**-0.5).astype(np.float32)
        for path, array in sorted(flatten_params(variables.get("params", {})).items())
    }
    with jax.default_matmul_precision("highest"):
        output = jax.jit(call_layer, static_argnums=0)(layer.apply, {"params": unflatten_params(params)}, graph)
    return (np.asarray(output.nodes, float)[:-1] @ rng.normal(size=(width, 2)) * width**-0.5).ravel().tolist()

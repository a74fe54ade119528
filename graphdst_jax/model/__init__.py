"""Graph-DST as pure functions of arrays: no files, text or devices."""

from graphdst_jax.model.gcn import graph_layer, init_graph_layer
from graphdst_jax.model.graphdst import GraphDST, apply, get_parameter_shapes, init
from graphdst_jax.model.numerics import Numerics

__all__ = ["GraphDST", "Numerics", "apply", "get_parameter_shapes", "graph_layer", "init", "init_graph_layer"]

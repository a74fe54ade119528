# No graph, the paper's graph, and one with a node for every slot and edges between slots.
no-graph: {model.graph.enabled: false}
graph: {model.graph.enabled: true}
rich: {model.graph: {enabled: true, slot_nodes: all, same_name_edges: true, same_value_edges: true}}

# The paper's Table 8, and fusion into every slot of an active domain. Each is compared with the first.
no-graph: {model.graph.enabled: false}
graph: {model.graph.enabled: true}
active-domain: {model.graph: {enabled: true, fuse: active_domain}}
two-layers: {model.graph: {enabled: true, layers: 2}, seeds: 1}
two-blocks: {model.graph: {enabled: true, blocks: 2}, seeds: 1}
slot-query: {model.graph: {enabled: true, query: slot}, seeds: 1}

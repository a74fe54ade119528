# Table 8, "+2nd gcn": 52.93% in the paper.
extends: paper
model:
  graph: {layers: 2}

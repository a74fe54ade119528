# Table 8, "w/o Graph": 52.35% in the paper.
extends: paper
model:
  graph: {enabled: false}

# Table 8, "+2nd GTrans": 52.35% in the paper.
extends: paper
model:
  graph: {blocks: 2}

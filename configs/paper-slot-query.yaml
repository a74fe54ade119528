# Table 8, the slot as the read-out's query: 52.85% in the paper.
extends: paper
model:
  graph: {query: slot}

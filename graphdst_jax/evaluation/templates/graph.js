// Draws a graph of any topology. Domains stand in a column, each beside its slots, so that no nodes overlap.
// Edges between domains are arcs on the left, and edges between slots are arcs to the right of their rows.

const DOMAIN_X = 80, BEND_X = 150, SLOT_X = 250, ROW_END_X = 500, ARC_WIDTH = 60, ROW_HEIGHT = 21, GROUP_GAP = 22;
const CO_OCCURRENCE = "[co-occurrence]";
const isSlot = (node) => Array.isArray(node);
const formatNode = (node) => (isSlot(node) ? node.join("-") : node);
const isSlotEdge = ([sender, type, receiver]) =>
  isSlot(data.nodes[receiver]) && data.nodes[receiver][0] === data.nodes[sender] && data.nodes[receiver][1] === type;
const colouredTypes = [...new Set(data.edges.filter((edge) => !isSlotEdge(edge) && edge[1] !== CO_OCCURRENCE).map((edge) => edge[1]))].sort();
const getEdgeColour = (type) => `hsl(${(150 + 105 * colouredTypes.indexOf(type)) % 360} 60% 45%)`;

function renderLabel(x, y, text, maxLength, attributes = {}) {
  const shown = text.length > maxLength ? `${text.slice(0, maxLength - 1)}…` : text;
  return createSvg("text", { x, y, ...attributes }, shown, createSvg("title", {}, text));
}

// Returns each node's y, by its index in data.nodes, and the total height.
function layOutNodes(nodeIndices) {
  const groups = new Map(), ys = new Map();
  for (const index of nodeIndices) {
    const domain = [data.nodes[index]].flat()[0];
    groups.set(domain, [...(groups.get(domain) ?? []), index]);
  }
  let top = 28;
  for (const group of groups.values()) {
    const slots = group.filter((index) => isSlot(data.nodes[index]));
    const rowCount = Math.max(slots.length, 1);
    for (const index of group) ys.set(index, top + ROW_HEIGHT * (slots.includes(index) ? slots.indexOf(index) : (rowCount - 1) / 2));
    top += ROW_HEIGHT * rowCount + GROUP_GAP;
  }
  return [ys, top - GROUP_GAP - 6];
}

function renderEdge(edge, ys, isMutual) {
  const [sender, type, receiver] = edge;
  const ends = [sender, receiver].map((index) => ({ isSlot: isSlot(data.nodes[index]), y: ys.get(index) }));
  const [from, to] = ends, typeIndex = colouredTypes.indexOf(type);
  // Edges of different types between the same nodes must not cover each other.
  const offset = isSlotEdge(edge) ? 0 : 3 * ((typeIndex + 1) % 4);
  let path, receiverX;
  if (from.isSlot === to.isSlot) {
    const direction = from.isSlot ? 1 : -1, spread = sender === receiver ? 8 : 0;
    receiverX = from.isSlot ? ROW_END_X : DOMAIN_X - 10;
    const x = receiverX + direction * (12 + offset + ARC_WIDTH * Math.tanh(Math.abs(from.y - to.y) / 300));
    path = `M${receiverX},${from.y} C${x},${from.y - spread} ${x},${to.y + spread} ${receiverX},${to.y}`;
  } else {
    const [domain, slot] = from.isSlot ? [to, from] : ends, y = slot.y + offset / 2;
    receiverX = to.isSlot ? SLOT_X - 9 : DOMAIN_X + 13;
    path = `M${DOMAIN_X + 10},${domain.y} C${BEND_X - 25},${domain.y} ${DOMAIN_X + 35},${y} ${BEND_X},${y} H${SLOT_X - 6}`;
  }
  if (isSlotEdge(edge)) return createSvg("path", { d: path });
  const dot = isMutual ? "" : createSvg("circle", { class: "receiver", cx: receiverX, cy: to.y, r: 2.5 });
  if (type === CO_OCCURRENCE) return createSvg("g", {}, createSvg("path", { class: "together", d: path }), dot);
  const title = `${formatNode(data.nodes[sender])} ${isMutual ? "↔" : "→"} ${formatNode(data.nodes[receiver])}: ${type}`;
  return createSvg("g", { class: "typed-edge", style: `--edge: ${getEdgeColour(type)}` },
    createSvg("path", { d: path }), dot, createSvg("title", {}, title));
}

function renderNode(node, y, value, attention, gate) {
  const percentage = attention == null ? "" : ` ${Math.round(100 * attention)}%`;
  const renderCircle = (cx, r) => createSvg("circle", { class: "node", cx, cy: y, r, "fill-opacity": Math.sqrt(attention ?? 0) });
  if (!isSlot(node)) {
    const label = renderLabel(DOMAIN_X, y - 15, node, 14, { "text-anchor": "middle", "font-weight": "bold" });
    label.append(createSvg("tspan", { class: "quiet" }, percentage));
    return [renderCircle(DOMAIN_X, 10), label];
  }
  return [
    colouredTypes.length ? createSvg("line", { class: "guide", x1: SLOT_X + 6, x2: ROW_END_X, y1: y + 7, y2: y + 7 }) : "",
    renderLabel(SLOT_X - 12, y - 3, node[1], 15, { class: "quiet", "text-anchor": "end" }),
    renderCircle(SLOT_X, 6),
    renderLabel(SLOT_X + 12, y + 4, value ?? "—", 24, value == null ? { class: "quiet" } : {}),
    createSvg("text", { x: ROW_END_X - 52, y: y + 4, class: "quiet", "text-anchor": "end" }, percentage),
    createSvg("text", { x: ROW_END_X - 6, y: y + 4, class: "quiet gate", "text-anchor": "end" }, gate == null ? "" : `β ${gate.toFixed(2)}`),
  ];
}

function renderStateGraph(turn) {
  const [nodeIndices, edgeIndices] = data.graphs[turn.graph ?? 0];
  if (!nodeIndices.length) return [createHtml("p", { class: "quiet" }, "The graph is empty.")];
  const [ys, height] = layOutNodes(nodeIndices);
  const edges = edgeIndices.map((index) => data.edges[index]).filter(([sender, , receiver]) => ys.has(sender) && ys.has(receiver));
  const keys = new Set(edges.map((edge) => JSON.stringify(edge)));
  const paths = edges.flatMap((edge) => {
    const isMutual = keys.has(JSON.stringify([...edge].reverse()));
    return isMutual && edge[0] > edge[2] ? [] : [renderEdge(edge, ys, isMutual)];
  });
  const nodes = nodeIndices.flatMap((index, position) =>
    renderNode(data.nodes[index], ys.get(index), turn.values[position], turn.attention?.[position], turn.gates?.[position]));
  const types = colouredTypes.filter((type) => edges.some((edge) => edge[1] === type && !isSlotEdge(edge)));
  const width = ROW_END_X + (colouredTypes.length ? ARC_WIDTH + 6 : 0);
  const svg = createSvg("svg", { class: "graph", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "State graph" }, ...paths, ...nodes);
  const legend = types.map((type) => createHtml("span", { style: `color: ${getEdgeColour(type)}` }, `━ ${type}`));
  return [createHtml("div", { class: "graph-frame" }, svg), legend.length ? createHtml("p", { class: "legend" }, ...legend) : ""];
}

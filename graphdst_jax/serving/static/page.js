// Text reaches the document only through append(), which never parses markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const HEALTH_INTERVAL_MS = 1000;
const GRAPH = { width: 540, rowHeight: 30, domainX: 150, slotX: 290, labelLength: 28 };
const EDGE_COLOURS = ["#d98a1f", "#9374c2", "#3a9d6e", "#d5504a", "#2ba3b5"];

const turns = []; // {system, user, reply}
let isBusy = true;

const getElement = (id) => document.getElementById(id);
const formatPercentage = (fraction) => `${Math.round(100 * fraction)}%`;
const formatSlot = (domain, slot) => `${domain}-${slot}`;

function fillElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const createHtml = (tag, attributes, ...children) => fillElement(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes, ...children) =>
  fillElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
const createQuietText = (text) => createHtml("span", { class: "quiet" }, text);

function renderTurn({ system, user, reply }) {
  const renderUtterance = (speaker, text) =>
    createHtml("p", { class: "utterance" }, createQuietText(speaker), createHtml("bdi", {}, text));
  const changes = reply.changes.map(({ domain, slot, value, confidence }) =>
    createHtml(
      "li", {}, formatSlot(domain, slot),
      ...(value === null ? [" emptied"] : [" = ", createHtml("b", { dir: "auto" }, value)]),
      createQuietText(` ${formatPercentage(confidence)}`),
    ));
  if (!changes.length) changes.push(createHtml("li", { class: "quiet" }, "no change"));
  if (reply.truncated) changes.push(createHtml("li", { class: "quiet" }, "previous turn or state truncated"));
  return createHtml(
    "li", {}, system ? renderUtterance("System", system) : "", renderUtterance("User", user),
    createHtml("ul", { class: "changes" }, ...changes),
  );
}

function renderState(reply) {
  const rows = Object.entries(reply?.state ?? {}).flatMap(([domain, values]) =>
    Object.entries(values).map(([slot, value]) => {
      const confidence = reply.conversation.confidence[domain][slot];
      const isChanged = reply.changes.some((change) => change.domain === domain && change.slot === slot);
      return createHtml(
        "tr", { class: isChanged ? "changed" : "" },
        createHtml("td", {}, formatSlot(domain, slot)),
        createHtml("td", {}, createHtml("bdi", {}, value)),
        createHtml("td", {}, createHtml("meter", { value: confidence }), formatPercentage(confidence)),
      );
    }));
  return rows.length ? rows : [createHtml("tr", {}, createHtml("td", { class: "quiet" }, "empty"))];
}

/** Slots are in a right column, grouped by domain. A domain is to their left, level with the middle of its group. */
function layOutNodes(nodes) {
  const positions = new Map();
  let rowCount = 0;
  for (const group of Map.groupBy(nodes, (node) => node.domain).values()) {
    const slots = group.filter((node) => node.slot !== null);
    const groupRows = Math.max(slots.length, 1);
    for (const node of group) {
      const [x, row] = node.slot === null ? [GRAPH.domainX, (groupRows - 1) / 2] : [GRAPH.slotX, slots.indexOf(node)];
      const radius = 4 + 9 * Math.sqrt(node.attention);
      positions.set(node, { x, y: (rowCount + row + 0.5) * GRAPH.rowHeight, radius });
    }
    rowCount += groupRows + 0.3;
  }
  return { positions: nodes.map((node) => positions.get(node)), height: rowCount * GRAPH.rowHeight };
}

/** An edge within a column is an arc towards the other column, clear of the labels. */
function traceEdge(from, to, colourIndex) {
  if (from.x !== to.x) {
    const direction = Math.sign(to.x - from.x), middleX = (from.x + to.x) / 2;
    const endX = to.x - direction * to.radius;
    return `M${from.x + direction * from.radius},${from.y} C${middleX},${from.y} ${middleX},${to.y} ${endX},${to.y}`;
  }
  const direction = from.x === GRAPH.domainX ? 1 : -1;
  const controlX = from.x + direction * (Math.min(30 + Math.abs(to.y - from.y) / 5, 80) + 8 * colourIndex);
  const spread = from === to ? 14 : 0;
  return `M${from.x + direction * from.radius},${from.y} C${controlX},${from.y - spread} ` +
    `${controlX},${to.y + spread} ${to.x + direction * to.radius},${to.y}`;
}

function renderNode(node, { x, y, radius }, previousState) {
  const isDomain = node.slot === null;
  const value = isDomain ? undefined : previousState[node.domain]?.[node.slot];
  const label = isDomain ? node.domain : node.slot + (typeof value === "string" ? ` = ${value}` : "");
  const characters = [...label], limit = isDomain ? GRAPH.labelLength / 2 : GRAPH.labelLength;
  const gate = node.gate === null ? "" : `, gate ${node.gate.toFixed(2)}`;
  return createSvg(
    "g", {},
    createSvg("title", {}, `${label}: attention ${formatPercentage(node.attention)}${gate}`),
    createSvg("circle", { cx: x, cy: y, r: radius }),
    createSvg(
      "text", { x: isDomain ? x - 18 : x + 18, y, "text-anchor": isDomain ? "end" : "start" },
      characters.length > limit ? `${characters.slice(0, limit - 1).join("")}…` : label,
    ),
  );
}

function drawGraph(reply, previousState) {
  const { nodes, edges } = reply?.graph ?? { nodes: [], edges: [] };
  getElement("caption").textContent =
    reply && !reply.graph ? "This model has no state graph."
    : nodes.length ? "The graph that the last turn was read with: that of the state before it. Node size shows attention."
    : "A turn is read with the graph of the state before it, which is empty so far.";

  // A domain's edge to its own slot is typed by the slot's name, which the node's label already shows.
  const isSlotEdge = (edge) => nodes[edge.sender].slot === null && edge.type === nodes[edge.receiver].slot;
  const types = [...new Set(edges.filter((edge) => !isSlotEdge(edge)).map((edge) => edge.type))];
  const getColour = (type) => EDGE_COLOURS[types.indexOf(type) % EDGE_COLOURS.length];
  const { positions, height } = layOutNodes(nodes);
  const arrowhead = createSvg(
    "marker", { id: "arrowhead", viewBox: "0 0 6 6", refX: 6, refY: 3, markerWidth: 5, markerHeight: 5, orient: "auto" },
    createSvg("path", { d: "M0,0 L6,3 L0,6 Z" }),
  );
  const paths = edges.map((edge) => createSvg("path", {
    class: "edge",
    d: traceEdge(positions[edge.sender], positions[edge.receiver], types.indexOf(edge.type) % EDGE_COLOURS.length),
    stroke: isSlotEdge(edge) ? "#8889" : getColour(edge.type),
    "marker-end": "url(#arrowhead)",
  }, createSvg("title", {}, edge.type)));
  const circles = nodes.map((node, index) => renderNode(node, positions[index], previousState));
  getElement("graph").setAttribute("viewBox", `0 0 ${GRAPH.width} ${height}`);
  getElement("graph").replaceChildren(...(nodes.length ? [arrowhead, ...paths, ...circles] : []));
  getElement("legend").replaceChildren(...types.map((type) => {
    const item = createHtml("li", {}, `→ ${type}`);
    item.style.color = getColour(type);
    return item;
  }));
}

function setBusy(value) {
  isBusy = getElement("send").disabled = value;
  getElement("undo").disabled = getElement("reset").disabled = value || !turns.length;
}

function renderPage() {
  getElement("turns").replaceChildren(...turns.map(renderTurn));
  getElement("state").replaceChildren(...renderState(turns.at(-1)?.reply));
  drawGraph(turns.at(-1)?.reply, turns.at(-2)?.reply.state ?? {});
  getElement("error").textContent = "";
  getElement("user").focus();
}

async function fetchJson(path, options) {
  const response = await fetch(path, options);
  const body = await response.json();
  if (!response.ok) throw new Error(body.detail ?? body.status);
  return body;
}

async function sendTurn(event) {
  event.preventDefault();
  if (isBusy) return;
  const system = getElement("system").value, user = getElement("user").value;
  const body = JSON.stringify({ system, user, conversation: turns.at(-1)?.reply.conversation ?? null, graph: true });
  setBusy(true);
  try {
    const reply = await fetchJson("v1/track", { method: "POST", headers: { "Content-Type": "application/json" }, body });
    turns.push({ system, user, reply });
    getElement("form").reset();
    renderPage();
    getElement("form").scrollIntoView({ block: "nearest" });
  } catch (error) {
    getElement("error").textContent = `The turn was not tracked: ${error.message}`;
  } finally {
    setBusy(false);
  }
}

function truncateConversation(turnCount) {
  turns.length = turnCount;
  setBusy(false);
  renderPage();
}

async function connectToServer() {
  try {
    await fetchJson("health");
    const { slots } = await fetchJson("v1/schema");
    const domains = Map.groupBy(slots, ([domain]) => domain);
    getElement("slots").replaceChildren(...[...domains].flatMap(([domain, pairs]) =>
      [createHtml("dt", {}, domain), createHtml("dd", {}, pairs.map(([, name]) => name).join(", "))]));
    getElement("status").textContent = `slots: ${slots.length}, domains: ${domains.size}`;
    setBusy(false);
  } catch (error) {
    getElement("status").textContent = error.message;
    setTimeout(connectToServer, HEALTH_INTERVAL_MS);
  }
}

getElement("form").addEventListener("submit", sendTurn);
getElement("undo").addEventListener("click", () => truncateConversation(turns.length - 1));
getElement("reset").addEventListener("click", () => truncateConversation(0));
renderPage();
connectToServer();

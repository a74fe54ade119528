// The dialogue browser of both reports. Text from the data is only ever appended as text nodes.
"use strict";

const MAX_LISTED = 1000;
const FILTER_IDS = ["kind", "slot", "search"];
const getById = (id) => document.getElementById(id);
const data = JSON.parse(getById("data").textContent);

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const createHtml = (tag, attributes, ...children) => populateElement(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const formatGold = (choices) => choices.join(" or ") || "—";

function renderValue(value, confidence, attributes = {}) {
  const cell = createHtml("td", attributes, value ?? "—");
  if (confidence != null) cell.append(" ", createHtml("small", { class: "quiet confidence", title: "confidence" }, confidence.toFixed(2)));
  return cell;
}

function renderStateTable(className, headings, rows) {
  if (!rows.length) return createHtml("p", { class: "quiet" }, "The states are empty.");
  const head = createHtml("thead", {}, createHtml("tr", {}, ...headings.map((heading) => createHtml("th", {}, heading))));
  return createHtml("table", { class: className }, head, createHtml("tbody", {}, ...rows));
}

// `view` has matchesTurn(turn, kind, slot), formatScore(turns), getTone(turn) and renderDetails(turn).
// The URL's fragment holds the filters, the dialogue and perhaps a turn, so that a link or a reload restores them.
function startBrowser(dialogues, view) {
  const defaults = FILTER_IDS.map((id) => getById(id).value);
  const buttons = new Map();

  function buildFragment(selection) {
    const filters = FILTER_IDS.map((id) => [id, getById(id).value]).filter(([, value], index) => value !== defaults[index]);
    return `#${new URLSearchParams([...Object.entries(selection), ...filters])}`;
  }

  function showDialogue(dialogue) {
    getById("list").querySelector("[aria-current]")?.removeAttribute("aria-current");
    if (!dialogue) return getById("dialogue").replaceChildren();
    buttons.get(dialogue)?.setAttribute("aria-current", "true");
    const renderHeading = (text, selection) =>
      createHtml("h3", {}, createHtml("a", { href: buildFragment({ dialogue: dialogue.id, ...selection }) }, text));
    const renderTurn = (turn, index) => {
      const renderUtterance = (speaker) => createHtml("p", {}, createHtml("span", { class: "speaker" }, speaker), turn[speaker]);
      return createHtml("article", { class: `turn ${view.getTone(turn)}` },
        renderHeading(`Turn ${index + 1}`, { turn: index + 1 }), turn.system && renderUtterance("system"), renderUtterance("user"),
        ...view.renderDetails(turn));
    };
    getById("dialogue").replaceChildren(renderHeading(dialogue.id, {}), ...dialogue.turns.map(renderTurn));
  }

  function selectDialogue(dialogue) {
    history.replaceState(null, "", buildFragment(dialogue ? { dialogue: dialogue.id } : {}));
    showDialogue(dialogue);
  }

  function renderListEntry(dialogue) {
    const score = createHtml("span", { class: "quiet", title: "turns right" }, view.formatScore(dialogue.turns));
    const button = createHtml("button", {}, createHtml("span", {}, dialogue.id), score);
    button.onclick = () => {
      selectDialogue(dialogue);
      if (getById("dialogue").getBoundingClientRect().top < 0) getById("dialogue").scrollIntoView();
    };
    buttons.set(dialogue, button);
    return button;
  }

  // Returns the first dialogue that passes the filters.
  function refreshList() {
    const [kind, slot, search] = FILTER_IDS.map((id) => getById(id).value);
    const hasMatchingTurn = ({ turns }) => (kind === "all" && !slot) || turns.some((turn) => view.matchesTurn(turn, kind, slot));
    const containsSearch = (text) => text.toLowerCase().includes(search.trim().toLowerCase());
    const hasText = ({ id, turns }) => containsSearch(id) || turns.some((turn) => containsSearch(turn.system) || containsSearch(turn.user));
    const found = dialogues.filter((dialogue) => hasMatchingTurn(dialogue) && hasText(dialogue));
    const listed = found.length > MAX_LISTED ? `; the first ${MAX_LISTED} are listed` : "";
    getById("count").textContent = `${found.length} of ${dialogues.length}${listed}`;
    buttons.clear();
    getById("list").replaceChildren(...found.slice(0, MAX_LISTED).map(renderListEntry));
    return found[0];
  }

  function restoreFromFragment() {
    const parameters = new URLSearchParams(location.hash.slice(1));
    FILTER_IDS.forEach((id, index) => {
      getById(id).value = parameters.get(id) ?? defaults[index];
      if (getById(id).selectedIndex === -1) getById(id).value = defaults[index];
    });
    const first = refreshList();
    if (!parameters.has("dialogue")) return showDialogue(first);
    const dialogue = dialogues.find(({ id }) => id === parameters.get("dialogue"));
    showDialogue(dialogue);
    if (!dialogue) getById("dialogue").append(createHtml("p", {}, `This report has no dialogue ${parameters.get("dialogue")}.`));
    buttons.get(dialogue)?.scrollIntoView({ block: "center" });
    (getById("dialogue").querySelectorAll(".turn")[parameters.get("turn") - 1] ?? getById("dialogue")).scrollIntoView();
  }

  for (const id of FILTER_IDS) getById(id).oninput = () => selectDialogue(refreshList());
  addEventListener("hashchange", restoreFromFragment);
  restoreFromFragment();
}

// One system's turns: its state against gold, and the graph.

const getErrors = (turn) => turn.state.filter((row) => row[4]).map((row) => ({ slot: row[0], kind: row[4] }));

function renderStateRow([slot, predicted, gold, operation, error, confidence]) {
  return createHtml("tr", { class: `${error ?? ""} ${operation ? "changed" : ""}` },
    createHtml("td", {}, slot), renderValue(predicted, confidence), createHtml("td", {}, formatGold(gold)),
    createHtml("td", {}, error ?? operation ?? ""));
}

startBrowser(data.dialogues, {
  matchesTurn: (turn, kind, slot) =>
    getErrors(turn).some((error) => (kind === "all" || !kind || error.kind === kind) && (!slot || error.slot === slot)),
  formatScore: (turns) => `${turns.filter((turn) => !getErrors(turn).length).length}/${turns.length}`,
  getTone(turn) {
    const kinds = getErrors(turn).map((error) => error.kind);
    return kinds.find((kind) => kind !== "inherited") ?? kinds[0] ?? "";
  },
  renderDetails(turn) {
    const gates = (turn.otherGates ?? []).map(([slot, gate]) => `${slot} ${gate.toFixed(2)}`).join(", ");
    const graph = createHtml("div", {}, ...renderStateGraph(turn), gates && createHtml("p", { class: "quiet" }, `β of slots with no node: ${gates}`));
    const table = renderStateTable("state", ["slot", "predicted", "gold", ""], turn.state.map(renderStateRow));
    return [createHtml("div", { class: "sides" }, table, graph)];
  },
});

// Two systems' turns, side by side.

const OUTCOME_TEXTS = { "only-a": "Only A is right.", "only-b": "Only B is right.", neither: "Both are wrong." };

function renderComparedRow([slot, gold, , ...sides]) {
  const cells = sides.map(([value, error, confidence]) => renderValue(value, confidence, error ? { class: "wrong", title: error } : {}));
  return createHtml("tr", {}, createHtml("td", {}, slot), createHtml("td", {}, formatGold(gold)), ...cells);
}

startBrowser(data.comparedDialogues, {
  matchesTurn(turn, kind, slot) {
    const hasKind = kind === "all" || turn.outcome === kind || (kind === "differing" && turn.outcome.startsWith("only"));
    return hasKind && (!slot || turn.state.some(([name, , outcome]) => name === slot && outcome !== "both"));
  },
  formatScore(turns) {
    const countCorrect = (only) => turns.filter(({ outcome }) => outcome === "both" || outcome === only).length;
    return `A ${countCorrect("only-a")} B ${countCorrect("only-b")}`;
  },
  getTone: (turn) => turn.outcome,
  renderDetails: (turn) => [
    turn.outcome === "both" ? "" : createHtml("p", { class: "outcome" }, OUTCOME_TEXTS[turn.outcome]),
    renderStateTable("state compared", ["slot", "gold", "A", "B"], turn.state.map(renderComparedRow)),
  ],
});

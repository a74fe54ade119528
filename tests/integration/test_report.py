"""The report, in a real browser."""

import pytest

from graphdst_jax.data import Dialogue, Turn
from graphdst_jax.evaluation.metrics import Evaluation, compute_state_metrics
from graphdst_jax.evaluation.output_directory import write_evaluation
from graphdst_jax.schema import Schema
from graphdst_jax.slots import Slot
from graphdst_jax.state import Edge, GraphView, TrackedTurn, to_labels
from tests.helpers import run_cli, write_lines

MARKUP = '</script><!--"><img src=x onerror=alert(1)>'


@pytest.fixture
def open_report(browser):
    """Opens a report. The test fails if the page asks for anything else, logs anything or raises."""
    page, unexpected_events = browser.new_page(offline=True), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda happening: unexpected_events.append(happening))
    page.on("request", lambda request: "/report.html" in request.url or unexpected_events.append(request))

    def open_page(directory):
        page.goto((directory / "report.html").as_uri())
        page.screenshot()
        return page

    yield open_page
    page.close()
    assert not unexpected_events


def write_report(directory, gold, predicted, name="out"):
    write_lines(directory / "test.jsonl", *gold)
    file = write_lines(directory / name / "mine.jsonl", *predicted)
    assert run_cli("score", file, "--data", directory / "test.jsonl", "--out", directory / name).status == 0
    return directory / name


def test_run_report_shows_curves_gates_and_attention(open_report, demo_run, small_corpus, tmp_path):
    metrics = run_cli("eval", demo_run, "--data", small_corpus, "--out", tmp_path).json
    page = open_report(tmp_path)
    assert f"{metrics['joint_goal_accuracy']:.2%}" in page.inner_text(".headlines")
    assert page.locator(".curve").count() == 2 and page.locator("#list button").count() == 6
    page.locator("#list button").nth(2).click()
    assert page.locator(".gate").first.text_content().startswith("β 0.")
    assert "%" in page.locator(".graph").first.text_content()
    assert page.locator(".confidence").count() and page.locator(".gate-range").count()


def test_large_report_has_bounded_dom_and_filters_dialogues(open_report, tmp_path):
    def build_dialogue(number, last_value="a value"):
        states = [
            {f"domain{d}": {f"slot{s}": "a value" for s in range(turn // 2 + 1)} for d in "ab"} for turn in range(8)
        ]
        states[-1]["domaina"]["slot0"] = last_value
        return {
            "id": f"d{number}",
            "turns": [{"system": "word " * 20, "user": "word " * 15, "state": s} for s in states],
        }

    gold = [build_dialogue(number, "new" if number % 10 == 3 else "a value") for number in range(1000)]
    predicted = [build_dialogue(number, "odd" if number % 100 == 3 else "a value") for number in range(1000)]
    page = open_report(write_report(tmp_path, gold, predicted))
    assert page.locator("*").count() < 5000  # the list and one dialogue, not all 8,000 turns
    for kind, count in [("all", 1000), ("wrong operation", 90), ("wrong value", 10), ("inherited", 0), ("", 100)]:
        page.select_option("#kind", value=kind)
        assert page.inner_text("#count") == f"{count} of 1000"
    page.fill("#search", "D903")
    assert page.locator("#dialogue .turn").count() == 8
    assert page.locator("#dialogue tr.wrong td").all_inner_texts() == ["domaina-slot0", "odd", "new", "wrong value"]
    colours = page.locator(".state tbody tr").evaluate_all("rows => rows.map(row => getComputedStyle(row).color)")
    assert len(colours) - colours.count(colours[0]) == 1  # the right slots of a wrong turn are not marked


def test_report_escapes_markup(open_report, tmp_path):
    def build_dialogue(value):
        return {"id": MARKUP, "turns": 2 * [{"system": MARKUP, "user": MARKUP, "state": {MARKUP: {MARKUP: value}}}]}

    page = open_report(write_report(tmp_path, [build_dialogue("b")], [build_dialogue(MARKUP)]))
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2
    assert page.locator(".state td").all_inner_texts()[:2] == [f"{MARKUP}-{MARKUP}", MARKUP]
    assert page.locator(".graph title").all_text_contents() == [MARKUP] * 3
    page.select_option("#slot", label=f"{MARKUP}-{MARKUP}")
    assert page.inner_text("#count") == "1 of 1" and page.inner_text("#dialogue").count(MARKUP) >= 9
    assert page.locator(".confusion").text_content() == f"{MARKUP}-{MARKUP}b → {MARKUP}1"

    correct = write_report(tmp_path, [build_dialogue("b")], [build_dialogue("b")], "<img src=x>")
    assert run_cli("compare", tmp_path / "out", correct, "--out", tmp_path / "compared").status == 0
    page = open_report(tmp_path / "compared")
    page.click("#list button")
    page.reload()
    assert page.locator("img").count() == 0 and "B: <img src=x>." in page.inner_text("body")
    assert page.locator(".state td").all_inner_texts()[:4] == [f"{MARKUP}-{MARKUP}", "b", MARKUP, "b"]


def test_comparison_filters_turns_and_links_survive_reload(open_report, tmp_path):
    def build_dialogues(*values):
        turns = [[{"system": "", "user": "hi", "state": {"a": {"b": value}}} for value in pair] for pair in values]
        return [{"id": f"d {index}&#", "turns": own} for index, own in enumerate(turns)]

    gold = build_dialogues("xx", "xx", "xx", "xx", "xx")
    a = write_report(tmp_path, gold, build_dialogues("xx", "xx", "xy", "yx", "yx"), "a")
    b = write_report(tmp_path, gold, build_dialogues("xx", "xz", "xx", "xx", "zx"), "b")
    assert run_cli("compare", a, b, "--out", tmp_path / "compared").status == 0
    page = open_report(tmp_path / "compared")
    assert "+10.00" in page.inner_text(".headlines")
    for kind, indices in [("differing", "123"), ("only-a", "1"), ("neither", "4"), ("only-b", "23")]:
        page.select_option("#kind", value=kind)
        assert page.locator("#list span:first-child").all_inner_texts() == [f"d {index}&#" for index in indices]
    page.locator("#list button").nth(1).click()
    page.reload()
    assert page.input_value("#kind") == "only-b" and page.inner_text("#dialogue > h3") == "d 3&#"
    assert page.locator(".only-b .state td").all_inner_texts() == ["a-b", "x", "y", "x"]
    page.evaluate("location.hash = 'dialogue=d+0%26%23&turn=2'")
    page.get_by_role("link", name="d 0&#").wait_for()
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_report_names_model_and_draws_any_topology(open_report, tmp_path):
    name, stars, to = slots = Slot("hotel", "name"), Slot("hotel", "stars"), Slot("taxi", "to")
    edges = (
        Edge("hotel", "name", name),
        Edge(name, MARKUP, to),
        Edge(stars, "mutual", to),
        Edge(to, "mutual", stars),
        Edge(to, "up", "hotel"),
        Edge("spa", "loop", "spa"),
    )
    view = GraphView({name: 0.25}, {"hotel": 0.5, "spa": 0.2}, dict.fromkeys(slots, 0.1), edges)
    state, schema = {name: "ritz"}, Schema(slots)
    dialogues = [Dialogue("d", [Turn("", "hi", to_labels(state))] * 2)]
    metrics = compute_state_metrics(dialogues, [[state] * 2], schema) | {"data": "/home/me/corpus", "split": "dev"}
    metrics |= {"model": {"name": MARKUP, "digest": "ab" * 32, "config": {"key": MARKUP}}, "precision": "bfloat16"}
    turn = TrackedTurn(state, {}, state, view, {name: 0.875})
    evaluation = Evaluation(metrics, dialogues, [[turn, TrackedTurn(state, {}, state, view._replace(edges=()))]])
    write_evaluation(tmp_path, evaluation, schema, [{"kind": "train"}, {"note": 1}], with_predictions=False)
    page = open_report(tmp_path)
    assert f"{MARKUP} (abababababab), in bfloat16" in page.inner_text("#system") and page.locator("img").count() == 0
    assert "corpus, dev split" in page.inner_text("body") and "/home/me" not in page.content()
    assert (page.locator(".graph .node").count(), page.locator(".graph path").count()) == (10, 5)
    assert page.locator(".typed-edge title").all_text_contents() == [
        f"hotel-name → taxi-to: {MARKUP}",
        "hotel-stars ↔ taxi-to: mutual",
        "taxi-to → hotel: up",
        "spa ↔ spa: loop",
    ]
    assert page.inner_text(".confidence") == "0.88"

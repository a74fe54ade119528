"""The server's page, in a real browser."""

import copy
import dataclasses

from playwright.sync_api import expect

from graphdst_jax.slots import Slot
from graphdst_jax.state import Change, Edge, GraphView, flatten_state
from tests.helpers import CORPUS
from tests.serving.models import build_tracker

MARKUP = "<img src=x onerror=alert(1)><b>&amp;</b>"


def open_page(browser, url):
    """The page, and a list that gains each console message, exception, dialog and request to another origin."""
    page, events = browser.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda happening: events.append(happening))
    page.on("request", lambda request: request.url.startswith(url) or events.append(request))
    page.goto(url)
    return page, events


def send_turn(page, user, system=""):
    page.get_by_label("System").fill(system)
    page.get_by_label("User", exact=True).fill(user)
    with page.expect_response("**/v1/track"):
        page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("button", name="Send")).to_be_enabled()


def read_state(page):
    return [row.split("\t") for row in page.locator("#state tr").all_inner_texts()]


def test_typed_dialogue_shows_states_changes_and_graph(browser, start_app):
    page, events = open_page(browser, start_app())
    conversation, tables = None, []
    for turn in CORPUS.split("train")[0].turns[:3]:
        step = build_tracker().step(conversation, system=turn.system, user=turn.user, graph=True)
        conversation, confidence = step.conversation, flatten_state(step.conversation.confidence)
        send_turn(page, turn.user, turn.system)
        rows = [[str(slot), value, f"{confidence[slot]:.0%}"] for slot, value in flatten_state(step.state).items()]
        assert read_state(page) == (rows or [["empty"]])
        changes = page.locator(".changes").last.inner_text()
        assert all(
            str(slot) in changes and f"{change.confidence:.0%}" in changes for slot, change in step.changes.items()
        )
        tables.append(rows)
    assert page.locator("#graph circle").count() == len(step.graph.domain_attention | step.graph.slot_attention) > 0
    assert page.locator("#graph .edge").count() == len(step.graph.edges) > 0

    page.get_by_role("button", name="Undo turn").click()
    assert read_state(page) == tables[-2]
    assert not events
    send_turn(page, "a" * 100_001)
    assert "limit is 100,000" in page.get_by_role("alert").inner_text() and read_state(page) == tables[-2]
    page.get_by_role("button", name="New conversation").click()
    assert read_state(page) == [["empty"]] and page.locator("#turns li, #graph circle").count() == 0


def test_markup_stays_text_and_any_topology_is_drawn(browser, start_app):
    slot, other = Slot(MARKUP, MARKUP), Slot("taxi", "departure")
    edges = Edge(MARKUP, MARKUP, slot), Edge(slot, f"{MARKUP}!", other), Edge(other, "loop", other)
    graph = GraphView({slot: 0.5}, {MARKUP: 0.2}, {slot: 0.5, other: 0.3}, edges)
    step = build_tracker().step(user="hi")
    step = dataclasses.replace(
        step,
        conversation=step.conversation.corrected(*slot, MARKUP),
        changes={slot: Change("update", MARKUP)},
        graph=graph,
    )
    tracker = copy.copy(build_tracker())
    tracker.run_turns = lambda turns: [step]
    page, events = open_page(browser, start_app(tracker))
    send_turn(page, MARKUP, MARKUP)

    assert page.locator("#turns").inner_text().count(MARKUP) == 5
    assert [str(slot), MARKUP, "100%"] in read_state(page)
    assert page.locator("#legend li").all_inner_texts() == [f"→ {MARKUP}!", "→ loop"]
    assert page.locator("#graph .edge").count() == page.locator("#graph circle").count() == 3
    assert page.locator("img").count() == 0 and not events

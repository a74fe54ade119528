import asyncio
import copy
import itertools
import json
import logging
import socket
import threading
from unittest import mock

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.load_generator import replay_dialogues, send_at_rate
from graphdst_jax import Conversation, UserError
from graphdst_jax.data.demo import generate_demo_corpus
from graphdst_jax.evaluation.evaluate import evaluate
from graphdst_jax.serving.app import MAX_BODY_BYTES
from graphdst_jax.serving.server import run_server
from graphdst_jax.state import flatten_state
from tests.helpers import CORPUS
from tests.serving.models import build_tracker

INVALID_BODIES = {
    b"": "user",
    b"{": "invalid request body",
    b"[]": "Expected `object`",
    b"null": "Expected `object`",
    b"[" * 50_000: "Expected `object`",
    b'{"system": "hi"}': "`user`",
    b'{"user": 4}': "$.user",
    b'{"user": "\xff"}': "invalid request body",
    b'{"user": "\\ud800"}': "invalid request body",
    b'{"user": "hi", "sytem": ""}': "sytem",
    b'{"user": "hi", "n_best": "2"}': "n_best",
    b'{"user": "hi", "n_best": -1}': "n_best",
    b'{"user": "%b"}' % (b"a " * 200): "split it into several turns",
    b'{"user": "%b"}' % (b"a" * 100_001): "limit is 100,000",
    b'{"user": "hi", "conversation": {"state": {"spa": {"day": "friday"}}}}': "spa-day",
    b'{"user": "hi", "conversation": {"state": {"hotel": {"day": 4}}}}': "$.conversation.state",
    b'{"user": "hi", "conversation": {"last_turn": ["a"]}}': "last_turn",
    b'{"user": "", "conversation": {"state": {"a": {"b": "c"}}, "confidence": {"a": {"b": 2}}}}': "from 0 to 1",
}


def create_client(url, client_class=httpx.Client):
    return client_class(base_url=url, trust_env=False, verify=False, timeout=120)


def read_metric(text, name, **labels):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return next(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))


def build_blocked_tracker(is_released):
    """Its batches wait for `is_released`, and raise if they have the utterance `secret`."""
    tracker = copy.copy(build_tracker())

    def run_turns(turns):
        assert is_released.wait(120)
        if any(turn.texts[1] == "secret" for turn in turns):
            raise RuntimeError(turns)
        return build_tracker().run_turns(turns)

    tracker.run_turns = run_turns
    return tracker


async def wait_for_pending_turns(client, count):
    async with asyncio.timeout(60):
        while read_metric((await client.get("/metrics")).text, "graphdst_pending_turns") != count:
            await asyncio.sleep(0.01)


def test_concurrent_clients_with_invalid_requests_get_states_of_eval(start_app):
    corpus, url = generate_demo_corpus(sizes={"train": 1, "dev": 1, "test": 64}), start_app()
    expected = evaluate(build_tracker().predictor, corpus, "test").tracked
    remaining, invalid_bodies = iter(enumerate(corpus.split("test"))), itertools.cycle(INVALID_BODIES)
    states = [[] for _ in expected]

    async def run_client():
        async with create_client(url, httpx.AsyncClient) as client:
            for index, dialogue in remaining:
                conversation = None
                for number, turn in enumerate(dialogue.turns):
                    if (index + number) % 4 == 0:
                        response = await client.post("/v1/track", content=(body := next(invalid_bodies)))
                        assert response.status_code == 400 and INVALID_BODIES[body] in response.json()["detail"]
                    request = {"system": turn.system, "user": turn.user, "conversation": conversation}
                    reply = (await client.post("/v1/track", json=request)).json()
                    conversation = reply["conversation"]
                    states[index].append(flatten_state(reply["state"]))

    async def run_clients():
        await asyncio.gather(*(run_client() for _ in range(32)))

    asyncio.run(run_clients())
    assert states == [[turn.state for turn in turns] for turns in expected]
    assert len({tuple(sorted(turns[-1].items())) for turns in states}) > 32
    with create_client(url) as client:
        metrics = client.get("/metrics").text
    turn_count = sum(map(len, states))
    assert read_metric(metrics, "graphdst_requests_total", status="200") == turn_count
    assert read_metric(metrics, "graphdst_requests_total", status="400") > len(INVALID_BODIES)
    assert read_metric(metrics, "graphdst_batch_turns_sum") == turn_count


def test_reply_is_json_form_of_step(start_app):
    saved = {"state": {"hotel": {"area": "north", "Price Range": ""}}, "last_turn": ["", "in the north"]}
    user = CORPUS.split("train")[0].turns[0].user
    step = build_tracker().step(Conversation.from_json(json.dumps(saved)), user=user, n_best=2)
    with create_client(start_app()) as client:
        reply = client.post("/v1/track", json={"user": user, "system": None, "n_best": 2, "conversation": saved}).json()
    assert list(reply) == ["state", "changes", "conversation", "truncated"] and reply == json.loads(step.to_json())
    alternatives = [change.pop("alternatives", []) for change in reply["changes"]]
    assert max(map(len, alternatives)) == 2
    assert reply["changes"] == [
        {"domain": slot.domain, "slot": slot.name, **change._asdict()} for slot, change in sorted(step.changes.items())
    ]
    assert reply["changes"] and Conversation.from_json(json.dumps(reply["conversation"])) == step.conversation


def test_health_schema_and_openapi_routes(start_app, is_warm):
    is_warm.clear()
    with create_client(start_app()) as client:
        assert (client.get("/health").status_code, client.get("/health").json()) == (503, {"status": "warming up"})
        assert client.post("/v1/track", json={"user": "hi"}).status_code == 503
        is_warm.set()
        assert (client.get("/health").status_code, client.get("/health").json()) == (200, {"status": "ready"})
        assert client.get("/v1/schema").json()["slots"] == list(map(list, CORPUS.schema.slots))
        assert client.get("/metrics").headers["content-type"].startswith("text/plain; version=")
        document = client.get("/openapi.json").json()
        assert document["paths"]["/v1/track"]["post"]["responses"].keys() == {"200", "400", "413", "503"}
        assert document["components"]["schemas"]["TrackRequest"]["required"] == ["user"]
        assert (client.get("/v1/track").status_code, client.get("/absent").json()["status_code"]) == (405, 404)


def test_body_above_limit_gets_413(start_app):
    body = b'{"user": "hi"}'.ljust(MAX_BODY_BYTES)
    with create_client(start_app()) as client:
        assert client.post("/v1/track", content=body + b" ").status_code == 413
        assert client.post("/v1/track", content=iter([body, b" "])).status_code == 413  # chunked, so of unknown length
        assert client.post("/v1/track", content=body).status_code == 200


def test_full_queue_gets_503_and_failure_affects_one_request(start_app):
    is_released = threading.Event()
    url = start_app(build_blocked_tracker(is_released), max_pending_turns=8)

    async def send_requests():
        async with create_client(url, httpx.AsyncClient) as client:
            requests = []
            for user in ["hi"] * 7 + ["secret"]:
                requests.append(asyncio.create_task(client.post("/v1/track", json={"user": user})))
                await wait_for_pending_turns(client, len(requests))
            rejected = await client.post("/v1/track", json={"user": "hi"})
            assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
            assert (await client.get("/health")).status_code == 200
            is_released.set()
            responses = await asyncio.gather(*requests)
            assert [response.status_code for response in responses] == [200] * 7 + [500]
            assert "secret" not in responses[-1].text
            assert (await client.post("/v1/track", json={"user": "hi"})).status_code == 200
            assert read_metric((await client.get("/metrics")).text, "graphdst_batch_turns_count") == 3

    with mock.patch.object(logging.getLogger("graphdst_jax.serving.app"), "error") as log_error:
        try:
            asyncio.run(send_requests())
        finally:
            is_released.set()
    assert "RuntimeError" in log_error.call_args.args and "secret" not in str(log_error.call_args)


def test_load_generator_replays_dialogues_and_counts_rejections(start_app, is_warm):
    port, dialogues = httpx.URL(start_app()).port, CORPUS.split("test")
    exchanges = asyncio.run(replay_dialogues(port, dialogues, 1))
    expected = [turn.state for turns in evaluate(build_tracker().predictor, CORPUS, "test").tracked for turn in turns]
    assert [flatten_state(json.loads(response.body)["state"]) for _, response in exchanges] == expected
    is_warm.clear()
    responses = asyncio.run(send_at_rate(port, itertools.repeat(exchanges[0][0]), 100, 0.1))
    assert {response.status for response in responses} == {503}


def test_unusable_address_is_user_error():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for port in (listener.getsockname()[1], 70_000):
            with pytest.raises(UserError, match=f"cannot listen on --host '127.0.0.1' --port {port}"):
                run_server(build_tracker(), "127.0.0.1", port)

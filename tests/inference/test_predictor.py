"""What reaches a state, whatever tokens the decoder writes."""

import dataclasses

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphdst_jax.arrays import Predictions
from graphdst_jax.calibration import Calibration, fit_calibration
from graphdst_jax.data import Dialogue, Turn
from graphdst_jax.errors import UserError
from graphdst_jax.inference.loading import create_predictor
from graphdst_jax.inference.predictor import Predictor, TurnRequest
from graphdst_jax.inference.rollout import roll_out
from graphdst_jax.schema import Constraint
from graphdst_jax.slots import Slot
from graphdst_jax.state import Change
from tests.helpers import build_random_model

MODEL = build_random_model("scratch_encoder.num_hidden_layers=1", "model.max_length=64")
VOCABULARY, AREA, TIME = MODEL.vocabulary, Slot("hotel", "area"), Slot("taxi", "leaveat")
EOS = VOCABULARY.eos


class ScriptedEngine:
    """Updates the first slot with `ids`."""

    def __init__(self, ids):
        self.ids = ids

    def submit_turns(self, turns, forced):
        operations = np.full(turns.filled.shape, MODEL.spec.operations.index("carryover"))
        operations[:, 0] = MODEL.spec.operations.index("update")
        ids = np.full((*operations.shape, MODEL.spec.decoding_steps), EOS)
        ids[..., : len(self.ids)] = self.ids
        return lambda: Predictions(operations, np.full(operations.shape, 0.5), ids, 0 * ids)


def build_request(text, state=None, **options):
    return TurnRequest(VOCABULARY.tokenise_text(""), VOCABULARY.tokenise_text(text), state or {}, **options)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([VOCABULARY.sep, VOCABULARY.null], "east"),
        ([VOCABULARY.slot], "east"),
        ([VOCABULARY.cls, *VOCABULARY.get_ids("north"), VOCABULARY.sep], "North"),
        ([VOCABULARY.unk], "east"),
        (VOCABULARY.get_ids("none"), "east"),
        (VOCABULARY.get_ids("north") * 64, "east"),
        (VOCABULARY.get_ids("north") * 40, " ".join(["north"] * 40)),
        ([VOCABULARY.null], None),
    ],
    ids=range(8),
)
def test_markers_and_unfinished_values_never_reach_a_state(ids, expected):
    [prediction] = Predictor(MODEL, ScriptedEngine(ids)).submit_requests([build_request("the North", {AREA: "east"})])()
    assert prediction.changes[AREA].value == expected


def test_long_turn_and_unreadable_text_are_rejected_and_dropped_history_is_flagged():
    def track_turns(*users):
        return roll_out(Predictor(MODEL, ScriptedEngine([])), [Dialogue("d", [Turn("", user) for user in users])])[0]

    assert [turn.truncated for turn in track_turns("a " * 40, "a " * 40, "a")] == [False, True, False]
    with pytest.raises(UserError, match=r"dialogue d, turn 2: .* 601 tokens"):
        track_turns("a", "a " * 600)
    for text in ("мне нужен отель", "a hotel ช่วยจองให้หน่อย"):
        with pytest.raises(UserError, match="--config multilingual"):
            track_turns(text)
    assert len(track_turns("<<< a hotel in 東京 >>>")) == 1


@pytest.fixture(scope="module")
def constrained():
    constraints = Constraint(AREA, ("North", "south")), Constraint(TIME, pattern="^[0-9]{1,2}:[0-9]{2}$")
    replace, spec = msgspec.structs.replace, MODEL.spec
    return dataclasses.replace(MODEL, spec=replace(spec, schema=replace(spec.schema, constraints=constraints)))


@pytest.fixture(scope="module")
def predictor(constrained):
    return create_predictor(constrained, "float32")


UPDATES = dict.fromkeys([AREA, TIME], Change("update", ""))


@settings(max_examples=25)
@given(st.lists(st.sampled_from(["north", "SOUTH", "east", "23:59", "2::", "hotel", "the"]), max_size=5))
def test_only_allowed_values_reach_a_state(predictor, words):
    [prediction] = predictor.submit_requests([build_request(" ".join(words), forced_changes=UPDATES)])()
    area, time = (prediction.changes[slot].value for slot in (AREA, TIME))
    assert area in (None, "North", "south") and (area or not {"north", "SOUTH"} & set(words))
    assert time == ("23:59" if "23:59" in words else None)


def test_n_best_values_are_ranked_alike_in_both_frameworks(predictor, constrained):
    pytest.importorskip("torch")
    from graphdst_jax.reference.backend import create_engine

    request = build_request("north or south at 9:15 , 8:30 or 10:45", forced_changes=UPDATES, n_best=2)
    [ours], [theirs] = (
        p.submit_requests([request])()
        for p in (predictor, Predictor(constrained, create_engine(constrained, "auto")[0]))
    )
    for slot in UPDATES:
        (values, confidences), expected = (zip(*side.alternatives[slot], strict=True) for side in (ours, theirs))
        assert (values, pytest.approx(confidences, rel=1e-3)) == tuple(expected)
        assert len(set(values)) == 2 and values[0] == ours.changes[slot].value and confidences[0] >= confidences[1]


def test_calibration_recovers_the_true_frequencies_and_is_applied():
    rng = np.random.default_rng(0)
    probabilities = rng.beta(3, 0.5, 20_000)
    truth = 1 / (1 + ((1 - probabilities) / probabilities) ** 0.4 * 2)
    calibration = fit_calibration(probabilities, rng.random(len(truth)) < truth)
    assert np.abs(calibration.calibrate_probabilities(probabilities) - truth).mean() < 0.01
    assert fit_calibration(np.zeros(0), np.zeros(0, bool)) == pytest.approx(Calibration())
    assert min(fit_calibration(probabilities, probabilities < 0.8)[:2]) >= 0
    model = dataclasses.replace(MODEL, calibration=calibration)
    [prediction] = Predictor(model, ScriptedEngine([])).submit_requests([build_request("")])()
    assert prediction.changes[AREA].confidence == pytest.approx(1 / 3, abs=0.03)

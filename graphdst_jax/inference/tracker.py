"""The interface for live conversations."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, overload

from graphdst_jax.config import Precision
from graphdst_jax.data.corpus import Corpus, Dialogue, replace_labels
from graphdst_jax.data.normalise import normalise_text
from graphdst_jax.data.validation import MAX_UTTERANCE_CHARACTERS, validate_text
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.history import format_turn, select_context
from graphdst_jax.inference.conversation import Conversation, Step, build_conversation
from graphdst_jax.inference.loading import Backend, create_predictor, load_predictor
from graphdst_jax.inference.predictor import MAX_N_BEST, Predictor, TurnPrediction, TurnRequest
from graphdst_jax.inference.rollout import roll_out
from graphdst_jax.schema import is_empty_value
from graphdst_jax.slots import Slot
from graphdst_jax.state import CONSTANTS, State, apply_changes, flatten_state, get_states, track_confidence
from graphdst_jax.weights.bundle import Model

Turn = tuple[Conversation | None, str | None, str]  # (conversation, system, user)


class PreparedTurn(NamedTuple):
    """A validated and tokenised turn, which can share a batch with any other."""

    request: TurnRequest
    texts: tuple[str, str]  # the system's and the user's, as given
    confidence: dict[Slot, float]  # of `request.state`
    return_graph: bool


class Tracker:
    """Tracks conversations with a trained model. It holds no conversation itself."""

    def __init__(self, model: Model | Predictor, precision: Precision = "auto") -> None:
        self.predictor = model if isinstance(model, Predictor) else create_predictor(model, precision)
        self.schema = self.predictor.spec.schema

    @classmethod
    def load(
        cls,
        path: str | Path,
        precision: Precision = "auto",
        layer: str | None = None,
        builder: str | None = None,
        schema: str | Path | None = None,
        backend: Backend = "auto",
    ) -> "Tracker":
        """Load a model.

        Args:
            path: A model directory, a run (meaning its best model), or `hf://OWNER/NAME[@REVISION]`.
            precision: `auto`, `bfloat16` or `float32`.
            layer: The model's custom graph layer as `module:Class`, if it has one. It is imported.
            builder: Likewise, its custom graph builder.
            schema: A schema.json whose allowed values and patterns replace the model's.
            backend: `jax` or `torch`. `auto` is JAX where it is installed.

        Raises:
            UserError: `path` holds no valid model, or the model needs `layer` or `builder`.
        """
        return cls(load_predictor(path, precision, layer, builder, schema, backend))

    def warm_up(self) -> None:
        """Compile, in parallel, every program that tracking can need. No later call compiles, whatever its input."""
        self.predictor.warm_up()

    def step(
        self,
        conversation: Conversation | None = None,
        *,
        system: str | None = "",
        user: str,
        n_best: int = 0,
        graph: bool = False,
    ) -> Step:
        """Track one turn.

        Args:
            conversation: The previous step's conversation, or None to start one.
            system: What the system said before the user.
            user: The user's utterance.
            n_best: How many values of each updated slot to return in `Step.alternatives`.
            graph: Whether to return the state graph, with its gates and attention, in `Step.graph`.

        Raises:
            UserError: A text is not a string or is too long, or the state has a slot or value that the model lacks.
        """
        return self.run_turns([self.prepare_turn(conversation, system, user, n_best, graph)])[0]

    @overload
    def step_many(
        self, turns: Iterable[Turn], *, n_best: int = 0, return_errors: Literal[False] = False
    ) -> list[Step]: ...

    @overload
    def step_many(
        self, turns: Iterable[Turn], *, n_best: int = 0, return_errors: Literal[True]
    ) -> list[Step | UserError]: ...

    def step_many(
        self, turns: Iterable[Turn], *, n_best: int = 0, return_errors: bool = False
    ) -> Sequence[Step | UserError]:
        """`step` for each (conversation, system, user), in batches.

        An invalid turn raises a UserError that names its index. With `return_errors`, that error is its result,
        and the other turns are tracked.
        """
        prepared: list[PreparedTurn | UserError] = []
        for index, turn in enumerate(turns):
            try:
                with prefix_errors(f"turns[{index}]"):
                    if not isinstance(turn, tuple | list) or len(turn) != 3:
                        raise UserError("a turn must be a (conversation, system, user) tuple")
                    prepared.append(self.prepare_turn(*turn, n_best))
            except UserError as error:
                if not return_errors:
                    raise
                prepared.append(error)
        steps = iter(self.run_turns([turn for turn in prepared if isinstance(turn, PreparedTurn)]))
        return [turn if isinstance(turn, UserError) else next(steps) for turn in prepared]

    def prepare_turn(
        self, conversation: Conversation | None, system: str | None, user: str, n_best: int = 0, graph: bool = False
    ) -> PreparedTurn:
        """Validate and tokenise the arguments of `step`, without running the model."""
        if conversation is None:
            conversation = Conversation()
        elif not isinstance(conversation, Conversation):
            hint = "pass step.conversation" if isinstance(conversation, Step) else "see Conversation.from_json"
            raise UserError(f"conversation must be a Conversation or None, not {type(conversation).__name__}; {hint}")
        if not isinstance(n_best, int) or not 0 <= n_best <= MAX_N_BEST:
            raise UserError(f"n_best must be an integer from 0 to {MAX_N_BEST}, not {n_best!r}")
        state, confidence = self._match_state(conversation)
        texts = "" if system is None else system, user
        turns = [*filter(None, [conversation.last_turn]), texts]
        context = select_context([self._format_turn(*turn) for turn in turns], len(turns) - 1, "")
        previous, current = map(self.predictor.vocabulary.tokenise_text, context)
        request = TurnRequest(previous, current, state, n_best=n_best)
        self.predictor.validate_request(request)
        return PreparedTurn(request, texts, confidence, graph)

    def run_turns(self, turns: Sequence[PreparedTurn]) -> list[Step]:
        """Track prepared turns, in batches."""
        wait_for_predictions = self.predictor.submit_requests(
            [turn.request for turn in turns], any(turn.return_graph for turn in turns)
        )
        return list(map(_build_step, turns, wait_for_predictions()))

    def track(self, corpus: Corpus, split: str, progress: bool = False) -> list[Dialogue]:
        """A split's dialogues, with the predicted state after each turn."""
        normalised_dialogues = corpus.normalise_for(self.schema.normaliser).split(split)
        tracked = roll_out(self.predictor, normalised_dialogues, progress=progress)
        confidences = [[turn.confidence for turn in turns] for turns in tracked]
        return replace_labels(corpus.split(split), get_states(tracked), confidences)

    def _match_state(self, conversation: Conversation) -> tuple[State, dict[Slot, float]]:
        """The conversation's state and confidences, in the schema's spelling of slots and values."""
        state: State = {}
        confidence, given_confidence = {}, flatten_state(conversation.confidence)
        for spelling, text in conversation.get_filled_slots().items():
            if is_empty_value(text, self.schema.empty_values):
                continue
            if (slot := self.schema.find_slot(spelling)) is None:
                raise UserError(f"the conversation has the slot {spelling}, which this model does not track")
            # An operation such as `yes` writes its name, whatever the slot's constraint.
            is_constant = text in CONSTANTS and text in self.predictor.spec.operations
            if (value := text if is_constant else self.schema.find_allowed_value(slot, text)) is None:
                raise UserError(f"the conversation has {spelling} = {text[:80]!r}, which the schema does not allow")
            if not self.schema.matches_label(state.setdefault(slot, value), [value]):
                raise UserError(f"the conversation has two spellings of the slot {slot}, with different values")
            confidence[slot] = given_confidence.get(spelling, 1.0)
        return state, confidence

    def _format_turn(self, system: str, user: str) -> str:
        validate_text(system, MAX_UTTERANCE_CHARACTERS, "the system utterance")
        validate_text(user, MAX_UTTERANCE_CHARACTERS, "the user utterance")
        return format_turn(normalise_text(system, self.schema.normaliser), normalise_text(user, self.schema.normaliser))


def _build_step(turn: PreparedTurn, prediction: TurnPrediction) -> Step:
    previous = turn.request.state
    changes = {slot: change for slot, change in prediction.changes.items() if change.value != previous.get(slot)}
    confidence = track_confidence(turn.confidence, previous, changes)
    return Step(
        build_conversation(apply_changes(previous, changes), turn.texts, confidence),
        changes,
        prediction.truncated,
        {slot: values for slot, values in prediction.alternatives.items() if slot in changes},
        prediction.graph if turn.return_graph else None,
    )

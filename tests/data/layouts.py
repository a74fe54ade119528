"""Writes dialogues in each corpus layout. A dialogue here is a list of (system, user, nested state)."""

import json


def iterate_labels(state):
    return [(domain, name, value) for domain, values in state.items() for name, value in values.items()]


def build_native(dialogue_id, turns):
    return {"id": dialogue_id, "turns": [{"system": s, "user": u, "state": state} for s, u, state in turns]}


def build_chat(dialogue_id, turns):
    pairs = [
        [{"role": "assistant", "content": system}, {"role": "user", "content": user, "state": state}]
        for system, user, state in turns
    ]
    return {"id": dialogue_id, "messages": [message for pair in pairs for message in pair]}


def build_convlab(dialogue_id, turns):
    pairs = [
        [{"speaker": "system", "utterance": system}, {"speaker": "user", "utterance": user, "state": state}]
        for system, user, state in turns
    ]
    return {"dialogue_id": dialogue_id, "turns": [utterance for pair in pairs for utterance in pair]}


def build_trade(dialogue_id, turns):
    def build_turn(system, user, state):
        beliefs = [{"slots": [[f"{domain}-{name}", value]]} for domain, name, value in iterate_labels(state)]
        return {"system_transcript": system, "transcript": user, "belief_state": beliefs}

    return {"dialogue_idx": dialogue_id, "dialogue": [build_turn(*turn) for turn in turns]}


def build_multiwoz(dialogue_id, turns):
    log = []
    for index, (_, user, state) in enumerate(turns):
        reply = turns[index + 1][0] if index + 1 < len(turns) else "goodbye"
        metadata = {domain: {"book": {"booked": []}, "semi": values} for domain, values in state.items()}
        log += [{"text": user, "metadata": {}}, {"text": reply, "metadata": metadata}]
    return {"dialogue_id": dialogue_id, "goal": {domain: {"info": {}} for domain in turns[0][2]}, "log": log}


def build_sgd(dialogue_id, turns):
    services = dict.fromkeys(domain for *_, state in turns for domain in state)
    utterances = []
    for system, user, state in turns:
        frames = [
            {"service": service, "state": {"slot_values": {k: [v] for k, v in state.get(service, {}).items()}}}
            for service in services
        ]
        utterances += [
            {"speaker": "SYSTEM", "utterance": system, "frames": []},
            {"speaker": "USER", "utterance": user, "frames": frames},
        ]
    return {"dialogue_id": dialogue_id, "turns": utterances}


def build_hugging_face(dialogue_id, turns):
    def build_frames(frames):
        values = [frame["state"]["slot_values"] for frame in frames]
        columns = [{"slots_values_name": list(each), "slots_values_list": list(each.values())} for each in values]
        return {"service": [frame["service"] for frame in frames], "state": [{"slots_values": c} for c in columns]}

    rows = build_sgd(dialogue_id, turns)["turns"]
    columns = {
        "speaker": [int(row["speaker"] == "SYSTEM") for row in rows],
        "utterance": [row["utterance"] for row in rows],
        "frames": [build_frames(row["frames"]) for row in rows],
    }
    return {"dialogue_id": dialogue_id, "turns": columns}


BUILDERS = [build_native, build_chat, build_convlab, build_trade, build_multiwoz, build_sgd, build_hugging_face]


def write_dialogues(file, dialogues, build_record=build_native, container="lines"):
    """Write `dialogues`, a mapping by id, as JSON Lines, an array or a mapping."""
    records = {dialogue_id: build_record(dialogue_id, turns) for dialogue_id, turns in dialogues.items()}
    file.parent.mkdir(parents=True, exist_ok=True)
    if container == "lines":
        file.write_text("".join(json.dumps(record) + "\n" for record in records.values()))
    else:
        without_ids = {key: dict(list(record.items())[1:]) for key, record in records.items()}
        file.write_text(json.dumps(list(records.values()) if container == "array" else without_ids, indent=1))
    return file


def write_multiwoz(directory, dialogues, dev="", test=""):
    write_dialogues(directory / "data.json", dialogues, build_multiwoz, "mapping")
    (directory / "valListFile.txt").write_text(dev)
    (directory / "testListFile.txt").write_text(test)
    return directory


def list_ids(corpus):
    return {split: [dialogue.id for dialogue in dialogues] for split, dialogues in corpus.splits.items()}

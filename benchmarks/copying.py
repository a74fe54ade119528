"""Whether an encoder learns in 150 steps to copy two-word names, neither word of which training saw."""

import argparse
import itertools
import random
import tempfile
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from graphdst_jax import Tracker
from graphdst_jax.config import load_config
from graphdst_jax.data import Corpus, Dialogue, Turn
from graphdst_jax.schema import Schema
from graphdst_jax.slots import Slot
from graphdst_jax.training.run import train

SLOT = Slot("hotel", "name")
POSITIONS = ("start", "middle", "end")


class Language(NamedTuple):
    """Words are two of `syllables`. There are two templates for each of POSITIONS."""

    syllables: str
    separator: str
    templates: str


LANGUAGES = {
    "english": Language(
        "ash bel cor dun el fair glen hol ing kirk lin mar nor oak pen ré rose stan thorn ver wick wood",
        " ",
        "{} is the hotel I want.|{}, please.|Book {} for tonight.|"
        "Is there a room at {} this week?|I want to stay at {}|Please find {}",
    ),
    "russian": Language(
        "бе ва гор да ёл же зо ки лу мир но ос по ря сад то ус фе хо чай ши яр",
        " ",
        "{} мне подходит.|{}, пожалуйста.|Забронируйте {} на сегодня.|"
        "Есть ли в {} свободный номер?|Я хочу в отель {}|Найдите мне {}",
    ),
    "chinese": Language(
        "金 银 山 海 江 湖 春 秋 花 月 星 云 龙 凤 松 竹 梅 兰 东 南 西 北 京 华 天 明 安 乐 福 康 长 新",
        "",
        "{}就可以。|{}，谢谢。|请帮我订{}的房间。|我想住在{}两个晚上。|我要预订{}|帮我找一下{}",
    ),
    "thai": Language(
        "ทอง เงิน น้ำ ฟ้า ดาว จันทร์ ภู ทะเล สวน ดอก บัว แก้ว มณี ศรี สุข ชัย นคร ไพร ลม ทราย เมฆ รุ้ง",
        "",
        "{}ก็ได้ครับ|{}ว่างไหมคะ|ช่วยจอง{}ให้หน่อย|อยากพักที่{}สองคืน|ฉันต้องการจอง{}|ช่วยหาโรงแรม{}",
    ),
}


def generate_corpus(language: Language) -> Corpus:
    """Generated single turns. A dialogue's id ends in the name's position."""
    rng = random.Random(0)
    words = sorted({"".join(pair).capitalize() for pair in itertools.product(language.syllables.split(), repeat=2)})
    rng.shuffle(words)
    templates, splits = language.templates.split("|"), defaultdict(list)
    for split, pool, size in ("train", words[100:], 2400), ("dev", words[:20], 12), ("test", words[20:100], 150):
        for index in range(size):
            name, template = language.separator.join(rng.sample(pool, 2)), index % len(templates)
            turn = Turn("", templates[template].format(name), {SLOT: (name,)})
            splits[split].append(Dialogue(f"{split}-{index}-{POSITIONS[template // 2]}", [turn]))
    return Corpus(Schema((SLOT,)), dict(splits))


def measure_copying(config_name: str, overrides: list[str], language: str) -> dict[str, float]:
    """The share of test names that come back exactly as typed, by position."""
    config = load_config(config_name, ["train={max_steps: 150, batch_size: 16, evaluations: 1}", *overrides])
    corpus, results = generate_corpus(LANGUAGES[language]), defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        train(config, corpus, directory)
        tracked = Tracker.load(directory).track(corpus, "test")
    for gold, predicted in zip(corpus.split("test"), tracked, strict=True):
        results[gold.id.rpartition("-")[2]].append(predicted.turns[0].labels == gold.turns[0].labels)
    return {position: fmean(results[position]) for position in POSITIONS}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.copying", description=__doc__)
    parser.add_argument("--config", default="multilingual")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--languages", nargs="+", choices=LANGUAGES, default=["english"])
    arguments = parser.parse_args()
    for language in arguments.languages:
        print(language, measure_copying(arguments.config, arguments.set, language), flush=True)


if __name__ == "__main__":
    main()

"""MultiWOZ's text normalisation, as the published figures assume it."""

import re

from graphdst_jax.schema import Normaliser

_NUMBERS = "one two three four five six seven eight nine ten eleven twelve"
_NEGATED = "do does did could are is was were"
_PLURALISED = """restaurant hotel breakfast price place venue range meal location area kid include rating constraint
    requirement specification hour dinner card use"""
_WORDS = {
    **{f"{verb}n't": f"{verb} not" for verb in _NEGATED.split()},
    "won't": "will not",
    "can't": "cannot",
    "you'd": "you would",
    "you're": "you are",
    "you'll": "you will",
    "i'm": "i am",
    "they're": "they are",
    "i've": "i have",
    "we've": "we have",
    "i'd": "i would",
    ". .": ".",
    **{f"{noun}s": f"{noun} -s" for noun in _PLURALISED.split()},
    "lunches": "lunch -s",
    "policies": "policy -s",
    "families": "family -s",
    "businesses": "business -s",
    "children": "child -s",
    "cheaper": "cheap -er",
    **{f"{adjective}ly": f"{adjective} -ly" for adjective in ("expensive", "moderate", "cheap")},
    **{word: str(number) for number, word in enumerate(_NUMBERS.split(), start=1)},
    "pricerange": "price range",
    "anywhere": "any where",
    "good bye": "goodbye",
    "upmarket": "expensive",
}
_RULES_BY_FIRST_WORD = {
    words.split()[0]: (index, f" {words} ", f" {replacement} ")
    for index, (words, replacement) in enumerate(_WORDS.items())
}
_CHARACTERS = str.maketrans({"‘": "'", "’": "'", ";": ",", "/": " and ", "-": " "} | dict.fromkeys('"<>@()', ""))
# Spaces go in only where there is none: the word rules below are sensitive to runs of them.
_PUNCTUATION = r"(?:(?<![0-9])[?.,!]|[?.,!](?![0-9]))"
_BEFORE_PUNCTUATION = re.compile(rf"(?<! )(?={_PUNCTUATION}|'s)")
_AFTER_PUNCTUATION = re.compile(rf"({_PUNCTUATION})(?! )")
_EDGE_APOSTROPHE = re.compile(r"'\s|\s'")
_BED_AND_BREAKFAST = re.compile(r"\bb(?:&| and )b(?=s?\b)")
_GAP_IN_NUMBER = re.compile(r"(?<!\S)[0-9]+(?: [0-9]+)+(?!\S)")


def normalise_text(text: str, normaliser: Normaliser) -> str:
    """Apply the normaliser named `normaliser` to `text`."""
    if normaliser == "multiwoz-2.4":
        text = text.lower().replace("guesthouse", "guest house")
    return text if normaliser == "none" else normalise_multiwoz(text)


def normalise_label(value: str, normaliser: Normaliser) -> str:
    """Normalise a MultiWOZ label. In 2.4, `<` and `>` separate alternatives, as `|` does."""
    if normaliser == "multiwoz-2.4":
        value = value.replace("<", "|").replace(">", "|")
    return join_numbers(normalise_text(value, normaliser))


def normalise_multiwoz(text: str) -> str:
    """Lower-case, space the punctuation, and replace words, as TRADE's preprocessing does."""
    text = text.lower().strip()
    if "b&b" in text or "b and b" in text:  # faster than the search for word boundaries
        text = _BED_AND_BREAKFAST.sub("bed and breakfast", text)
    text = _AFTER_PUNCTUATION.sub(r"\1 ", _BEFORE_PUNCTUATION.sub(" ", text.translate(_CHARACTERS)))
    text = f" {_EDGE_APOSTROPHE.sub(' ', f' {text} ')} "
    # Neighbours share a space, so of a word said twice only the first changes: gold has "restaurant 2 two".
    present = _RULES_BY_FIRST_WORD.keys() & text.split(" ")
    for _, words, replacement in sorted(_RULES_BY_FIRST_WORD[word] for word in present):
        text = text.replace(words, replacement)
    return " ".join(text.split())


def join_numbers(text: str) -> str:
    """Labels need "1 7" as "17". Text does not get this: "for 2 7 pm" is not "for 27 pm"."""
    return _GAP_IN_NUMBER.sub(lambda match: match[0].replace(" ", ""), text)

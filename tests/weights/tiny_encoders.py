"""Random encoders of each family, saved by transformers, with a tokenizer of each kind."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

TEXTS = [
    "I need a Hotel called Maple Lodge, in the north. Café Éclair? 0123456789:;- bjkqsuvwxyz JQZ",
    "Забронируйте отель Белая Гора 我想住在北京金山 ช่วยจองน้ำทองให้หน่อย",
]
_ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def build_tokenizer(kind):
    if kind == "byte-level":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        tokenizer.train_from_iterator(
            TEXTS, trainers.BpeTrainer(vocab_size=350, special_tokens=_ROBERTA_TOKENS, initial_alphabet=alphabet)
        )
    elif kind == "unigram":
        words = (
            normalizers.NFKC()
            .normalize_str(" ".join(TEXTS))
            .replace("?", " ?")
            .replace(",", " ,")
            .replace(".", " .")
            .split()
        )
        pieces = sorted(
            {
                "▁",
                "<",
                ">",
                "/",
                "s",
                "在北",
                "ง" + "น",
                *"".join(words),
                *(f"▁{word[:size]}" for word in words for size in (2, 9)),
            }
        )
        tokenizer = Tokenizer(
            models.Unigram([*((name, 0) for name in _ROBERTA_TOKENS), *((p, -5) for p in pieces)], unk_id=3)
        )
        tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = (
            normalizers.NFKC(),
            pre_tokenizers.Metaspace(),
            decoders.Metaspace(),
        )
    else:
        characters = sorted({*"".join(TEXTS), *"".join(TEXTS).lower()} - {" "})
        pieces = [
            "[PAD]",
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            "Hotel",
            "hotel",
            *characters,
            *(f"##{c}" for c in characters),
        ]
        tokenizer = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
        tokenizer.normalizer, tokenizer.pre_tokenizer = (
            normalizers.BertNormalizer(lowercase=False),
            pre_tokenizers.BertPreTokenizer(),
        )
    return tokenizer


def write_tokenizer(directory, kind):
    tokenizer = build_tokenizer(kind)
    directory.mkdir(exist_ok=True)
    tokenizer.save(str(directory / "tokenizer.json"))
    return tokenizer


def write_encoder(directory, model_type, **save_options):
    """Save an encoder with its pretraining head, and return transformers' module without the head."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    kind = {"roberta": "byte-level", "xlm-roberta": "unigram"}.get(model_type, "word-piece")
    sizes = {
        "vocab_size": write_tokenizer(directory, kind).get_vocab_size(),
        "max_position_embeddings": 258,
        "initializer_range": 0.2,
    }
    if model_type == "distilbert":
        sizes |= {"dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 12}
    else:
        sizes |= {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
        sizes |= {} if model_type == "bert" else {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
    torch.manual_seed(0)
    module = transformers.AutoModelForMaskedLM.from_config(transformers.AutoConfig.for_model(model_type, **sizes))
    module.save_pretrained(directory, **save_options)
    return module.base_model.eval()


def edit_json(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))

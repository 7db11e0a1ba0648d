"""Tiny random language models in folders, with their tokenizers, which take the real code path."""

import json

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    BertTokenizer,
    GPT2Config,
    GPT2Model,
    GPT2Tokenizer,
    RobertaTokenizer,
)

WORDS = (
    "what who which where is the a it he she say says said colour color shape first last at start end of shown "
    "red green blue yellow circle square triangle happy sad angry calm feel does how Anna Hun hello goodbye ? ."
)


def _tokenizer(kind, special, **options):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([f"{word} {word}" for word in WORDS.split()], 600, 1, False, special)
    model = json.loads(trained.to_str())["model"]
    return kind(vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]], **options)


def _save(folder, tokenizer, build):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        build().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_roberta(folder, width=32, model_type="roberta", auto_class=AutoModel, **changes):
    tokenizer = _tokenizer(RobertaTokenizer, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": width}
    settings = {"vocab_size": len(tokenizer), "max_position_embeddings": 66, **sizes, **changes}
    return _save(folder, tokenizer, lambda: auto_class.from_config(AutoConfig.for_model(model_type, **settings)))


def make_gpt2(folder, **changes):
    tokenizer = _tokenizer(GPT2Tokenizer, ["<|endoftext|>"])
    sizes = {
        "vocab_size": len(tokenizer),
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    return _save(folder, tokenizer, lambda: GPT2Model(GPT2Config(**sizes | changes)))


def make_masked(folder, model_type, **changes):
    """Three layers of any masked family. Those that are not RoBERTa's kin get a WordPiece tokenizer."""
    if "roberta" in model_type or model_type == "mpnet":
        return make_roberta(folder, model_type=model_type, num_hidden_layers=3, **changes)
    letters = [f"{prefix}{letter}" for prefix in ("", "##") for letter in "abcdefghijklmnopqrstuvwxyz"]
    pieces = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.lower().split(), *letters])
    tokenizer = BertTokenizer(vocab={piece: number for number, piece in enumerate(pieces)})
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
    special = {"pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
    settings = {"vocab_size": len(tokenizer), "max_position_embeddings": 66, **sizes, **special, **changes}
    return _save(folder, tokenizer, lambda: AutoModel.from_config(AutoConfig.for_model(model_type, **settings)))


def make_causal(folder, model_type, opens=False, **changes):
    """Two layers of any causal family. With `opens`, its tokenizer puts a token before every text."""
    tokenizer = _tokenizer(GPT2Tokenizer, ["<|endoftext|>"], add_bos_token=opens)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    heads = {"num_key_value_heads": 2, "head_dim": 16}
    special = {"pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
    settings = {"vocab_size": len(tokenizer), "max_position_embeddings": 128, **sizes, **heads, **special, **changes}
    config = AutoConfig.for_model(model_type, **settings)
    return _save(folder, tokenizer, lambda: AutoModelForCausalLM.from_config(config))

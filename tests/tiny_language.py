"""Tiny random RoBERTa and GPT-2 folders with byte-level tokenizers, which take the real code path."""

import json

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModel, GPT2Config, GPT2Model, GPT2Tokenizer, RobertaTokenizer

WORDS = (
    "what who which where is the a it he she say says said colour color shape first last at start end of shown "
    "red green blue yellow circle square triangle happy sad angry calm feel does how Anna Hun hello goodbye ? ."
)


def _tokenizer(kind, special):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([f"{word} {word}" for word in WORDS.split()], 600, 1, False, special)
    model = json.loads(trained.to_str())["model"]
    return kind(vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]])


def _save(folder, tokenizer, build):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        build().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_roberta(folder, width=32, model_type="roberta", **changes):
    tokenizer = _tokenizer(RobertaTokenizer, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": width}
    settings = {"vocab_size": len(tokenizer), "max_position_embeddings": 66, **sizes, **changes}
    return _save(folder, tokenizer, lambda: AutoModel.from_config(AutoConfig.for_model(model_type, **settings)))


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

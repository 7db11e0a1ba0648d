"""The two metrics that need a pretrained model: BERTScore and BLEURT."""

import os
from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from reelqa.common.errors import ReelError
from reelqa.common.grouping import grouped
from reelqa.common.progress import progress
from reelqa.train.heads.language.loading import load_model

Pair = tuple[str, str]  # prediction, reference
BATCH = 64
HELD_PAIRS = 1024  # whose token vectors are in memory at once
MAX_TOKENS = 512
# The layer that BERTScore's authors chose for each model, and their mean F1 of unrelated English sentences there
# (Zhang et al. 2020, github.com/Tiiiger/bert_score). Kept here so that rescaling needs no network.
BASELINES = {"roberta-large": (17, 0.83122575), "roberta-base": (10, 0.814463)}


@torch.inference_mode()
def bertscore(pairs: Sequence[Pair], checkpoint: str, device: str) -> tuple[list[float], str]:
    """Baseline-rescaled F1 of each pair, as the bert-score package gives it, and the variant in words."""
    name = os.path.basename(os.path.normpath(checkpoint))
    if name not in BASELINES:
        raise ReelError(f"no BERTScore baseline is known for {checkpoint}; use {' or '.join(BASELINES)}")
    layer, baseline = BASELINES[name]
    model, tokenizer = load_model(checkpoint, num_hidden_layers=layer)  # higher layers would run for nothing
    model.to(device).eval()
    scores: list[float] = []
    with progress("BERTScore", len(pairs), "answers") as advance:
        for chunk in batched(pairs, HELD_PAIRS, strict=False):
            tokens = _embed(model, tokenizer, sorted({text for pair in chunk for text in pair}))
            f1 = torch.stack([_f1(tokens[prediction], tokens[reference]) for prediction, reference in chunk])
            scores += f1.nan_to_num(0.0).tolist()  # an empty text scores 0
            advance(len(chunk))
    variant = f"F1 of {checkpoint} at layer {layer}, no idf, baseline-rescaled, as bert-score 0.3.13"
    return [(score - baseline) / (1 - baseline) for score in scores], variant


class _Tokens(NamedTuple):
    vectors: Tensor  # [L, D], of unit length
    weights: Tensor  # [L], summing to 1. <s> and </s> have none, but other tokens may match them.


def _embed(model: Any, tokenizer: Any, texts: Sequence[str]) -> dict[str, _Tokens]:
    """A batch holds texts of one length, so nothing is spent on padding."""
    # RoBERTa knows a word by the space before it, so the first word gets one too.
    spaced = [f" {text.strip()}" if text.strip() else "" for text in texts]
    ids = dict(zip(texts, tokenizer(spaced, truncation=True, max_length=MAX_TOKENS).input_ids, strict=True))
    by_length = grouped((len(ids[text]), text) for text in texts)
    embedded: dict[str, _Tokens] = {}
    for batch in (batch for alike in by_length.values() for batch in batched(alike, BATCH, strict=False)):
        inputs = torch.tensor([ids[text] for text in batch], device=model.device)  # [B, L]
        vectors = torch.nn.functional.normalize(model(inputs).last_hidden_state, dim=-1)
        counted = (inputs != tokenizer.cls_token_id) & (inputs != tokenizer.sep_token_id)
        embedded |= zip(batch, map(_Tokens, vectors, counted / counted.sum(1, keepdim=True), strict=True), strict=True)
    return embedded


def _f1(prediction: _Tokens, reference: _Tokens) -> Tensor:
    """Each token is matched to its closest in the other text."""
    cosines = prediction.vectors @ reference.vectors.T
    precision = cosines.amax(1) @ prediction.weights
    recall = cosines.amax(0) @ reference.weights
    return 2 * precision * recall / (precision + recall)


@torch.inference_mode()
def bleurt(pairs: Sequence[Pair], checkpoint: str, device: str) -> tuple[list[float], str]:
    """The regression output for each pair, and the variant in words."""
    model, tokenizer = load_model(checkpoint, transformers.AutoModelForSequenceClassification)
    model.to(device).eval()
    limit = min(MAX_TOKENS, model.config.max_position_embeddings)
    scores: dict[Pair, float] = {}
    with progress("BLEURT", len(pairs), "answers") as advance:
        for batch in batched(sorted(pairs, key=lambda pair: len(pair[0]) + len(pair[1])), BATCH, strict=False):
            inputs = tokenizer(
                [reference for _, reference in batch],
                [prediction for prediction, _ in batch],
                padding=True,
                truncation=True,
                max_length=limit,
                return_token_type_ids=True,
                return_tensors="pt",
            )
            scores.update(zip(batch, model(**inputs.to(device)).logits[:, 0].tolist(), strict=True))
            advance(len(batch))
    return [scores[pair] for pair in pairs], f"transformers {transformers.__version__}, {checkpoint}"

"""The two metrics that need a pretrained model: BERTScore and BLEURT."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch
import transformers
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

from ...common.errors import ReelError
from ...common.hub import unavailable
from ...common.progress import progress

Pair = tuple[str, str]  # prediction, reference
BATCH = 64
MAX_TOKENS = 512
HUB_TIMEOUT = 5  # seconds
# The layer that BERTScore's authors chose for each model, and their mean F1 of unrelated English sentences there
# (Zhang et al. 2020, github.com/Tiiiger/bert_score). Kept here so that rescaling needs no network.
BASELINES = {"roberta-large": (17, 0.83122575), "roberta-base": (10, 0.814463)}


def bertscore(pairs: Sequence[Pair], checkpoint: str, device: str) -> tuple[list[float], str]:
    """Baseline-rescaled F1 of each pair, and the variant in words."""
    import torchmetrics
    from torchmetrics.functional.text import bert_score

    name = os.path.basename(os.path.normpath(checkpoint))
    if name not in BASELINES:
        raise ReelError(f"no BERTScore baseline is known for {checkpoint}; use {' or '.join(BASELINES)}")
    layer, baseline = BASELINES[name]
    # The layers above the one that is read would run for nothing.
    tokenizer, model = _load(transformers.AutoModel, checkpoint, device, num_hidden_layers=layer)
    texts = list({text for pair in pairs for text in pair})
    lengths = dict(
        zip(texts, map(len, tokenizer(texts, truncation=True, max_length=MAX_TOKENS).input_ids), strict=True)
    )

    def shape(pair: Pair) -> tuple[int, int]:
        return lengths[pair[0]], lengths[pair[1]]

    # torchmetrics sorts predictions and references by length, each apart, and undoes that wrongly (1.9), which pairs
    # texts with the wrong partners. Among pairs of one shape there is nothing to sort, and no padding.
    scores: dict[Pair, float] = {}
    with progress("BERTScore", len(pairs), "answers") as advance, _quiet():
        for size, alike in groupby(sorted(pairs, key=shape), key=shape):
            for batch in _batches(list(alike)):
                result = bert_score(
                    [prediction for prediction, _ in batch],
                    [reference for _, reference in batch],
                    model=model,
                    user_tokenizer=tokenizer,
                    num_layers=layer,
                    max_length=max(size),
                    truncation=True,
                    device=device,
                )
                scores.update(zip(batch, torch.as_tensor(result["f1"]).reshape(-1).tolist(), strict=True))
                advance(len(batch))
    variant = f"torchmetrics {torchmetrics.__version__}, F1 of {checkpoint} at layer {layer}, no idf, baseline-rescaled"
    return [(scores[pair] - baseline) / (1 - baseline) for pair in pairs], variant


def bleurt(pairs: Sequence[Pair], checkpoint: str, device: str) -> tuple[list[float], str]:
    """The regression output for each pair, and the variant in words."""
    tokenizer, model = _load(transformers.AutoModelForSequenceClassification, checkpoint, device)
    limit = min(MAX_TOKENS, model.config.max_position_embeddings)
    scores: dict[Pair, float] = {}
    with progress("BLEURT", len(pairs), "answers") as advance, torch.inference_mode(), _quiet():
        for batch in _batches(sorted(pairs, key=lambda pair: len(pair[0]) + len(pair[1]))):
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


def _batches(pairs: list[Pair]) -> Iterator[list[Pair]]:
    return (pairs[start : start + BATCH] for start in range(0, len(pairs), BATCH))


def _load(auto_model: Any, checkpoint: str, device: str, **config: int) -> tuple[Any, Any]:
    try:
        offline = os.path.isdir(checkpoint)
        if not offline:
            try:  # one short try, where from_pretrained would keep retrying, aloud, for each file
                get_hf_file_metadata(hf_hub_url(checkpoint, "config.json"), timeout=HUB_TIMEOUT)
            except Exception:
                if not (offline := isinstance(try_to_load_from_cache(checkpoint, "config.json"), str)):
                    raise
        with _quiet():
            tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, local_files_only=offline)
            model, report = auto_model.from_pretrained(
                checkpoint, local_files_only=offline, dtype=torch.float32, output_loading_info=True, **config
            )
        # transformers fills what a checkpoint lacks with random numbers. BERTScore does not use RoBERTa's pooler.
        if lacking := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
            raise ValueError(f"it has no weights for {lacking[0]}")
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the system's
        raise unavailable(checkpoint, error) from error
    return tokenizer, model.to(device).eval()


@contextmanager
def _quiet() -> Iterator[None]:
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()

"""Scores for generated answers: BLEU, METEOR, BERTScore and BLEURT, and NExT-QA's WUPS."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace

import nltk
import numpy as np
import sacrebleu
from nltk.stem import PorterStemmer
from nltk.translate.meteor_score import single_meteor_score
from sacrebleu.metrics.bleu import BLEU

from reelqa.common.errors import ReelError

from .wordnet import load_wordnet
from .wups import wups

__all__ = ["Scores", "text_scores", "wups"]

BERTSCORE_MODEL = "FacebookAI/roberta-large"
BLEURT_MODEL = "Elron/bleurt-base-512"
BLEU_ORDERS = (1, 4)

Pairs = Sequence[tuple[str, str]]  # prediction, reference


@dataclass
class Scores:
    """Every question's statistics, from which any group of questions can be scored."""

    ngrams: np.ndarray  # [questions, 10]: matching 1- to 4-grams, all 1- to 4-grams, prediction and reference length
    values: dict[str, np.ndarray] = field(default_factory=dict)  # [questions] for each metric that is a mean
    variants: dict[str, str] = field(default_factory=dict)
    unavailable: dict[str, str] = field(default_factory=dict)

    def summary(self, indices: Sequence[int] | None = None) -> dict[str, float]:
        """Each available metric, times 100, over all questions or those at `indices`. No questions, no scores."""
        chosen = slice(None) if indices is None else np.asarray(indices, dtype=int)
        if not len(ngrams := self.ngrams[chosen]):
            return {}
        *counts, length, reference_length = ngrams.sum(0).tolist()
        scores = {
            f"bleu{n}": BLEU.compute_bleu(
                counts[:n], counts[4 : 4 + n], length, reference_length, smooth_method="exp", max_ngram_order=n
            ).score
            for n in BLEU_ORDERS
        }
        return scores | {name: 100 * float(values[chosen].mean()) for name, values in self.values.items()}


def text_scores(
    predictions: Sequence[str],
    references: Sequence[str],
    *,
    device: str = "cpu",
    models: bool = True,
    bertscore_model: str = BERTSCORE_MODEL,
    bleurt_model: str = BLEURT_MODEL,
) -> Scores:
    """Score each prediction against its reference. `models=False` leaves out BERTScore and BLEURT."""
    places: dict[tuple[str, str], int] = {}
    order = [
        places.setdefault((p.strip(), r.strip()), len(places)) for p, r in zip(predictions, references, strict=True)
    ]
    pairs = list(places)
    bleu = BLEU(lowercase=True, effective_order=True)  # effective_order only stops a warning: we keep the counts alone
    counted = (bleu.sentence_score(prediction, [reference]) for prediction, reference in pairs)
    scores = Scores(np.array([[*s.counts, *s.totals, s.sys_len, s.ref_len] for s in counted], dtype=int)[order])
    for n in BLEU_ORDERS:
        scores.variants[f"bleu{n}"] = (
            f"sacrebleu {sacrebleu.__version__}, corpus BLEU-{n}, lower case, 13a tokens, exp smoothing, x100"
        )
    metrics: dict[str, Callable[[], tuple[list[float], str]]] = {"meteor": lambda: _meteor(pairs, bleu.tokenizer)}
    if models:
        from .model_metrics import bertscore, bleurt

        metrics["bertscore"] = lambda: bertscore(pairs, bertscore_model, device)
        metrics["bleurt"] = lambda: bleurt(pairs, bleurt_model, device)
    for name, metric in metrics.items() if pairs else ():
        try:
            values, variant = metric()
        except ReelError as error:
            scores.unavailable[name] = str(error).splitlines()[0]
        else:
            scores.values[name], scores.variants[name] = np.array(values)[order], f"{variant}, x100"
    return scores


def _meteor(pairs: Pairs, tokenize: Callable[[str], str]) -> tuple[list[float], str]:
    wordnet = load_wordnet()
    stemmer = SimpleNamespace(stem=cache(PorterStemmer().stem))  # answers repeat their words, and stemming is slow
    values = [
        single_meteor_score(tokenize(reference).split(), tokenize(prediction).split(), stemmer=stemmer, wordnet=wordnet)
        for prediction, reference in pairs
    ]
    return (
        values,
        f"nltk {nltk.__version__}, mean over answers, lower case, 13a tokens, WordNet {wordnet.get_version()}",
    )

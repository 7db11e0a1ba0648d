"""WUPS as open-ended NExT-QA scores it (Xiao et al. 2021).

The rule is that of the authors' evaluation, with one departure. They lemmatise with pywsd, which takes each word's part
of speech from a tagger that has to be downloaded; we take the part of speech that is commonest for the word in WordNet.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from nltk.stem import PorterStemmer
from nltk.tokenize import word_tokenize

from reelqa.common.datasets.nextqa import TYPES

from .wordnet import load_wordnet

EXACT_TYPES = {"db", "dc", TYPES["DB"], TYPES["DC"]}  # yes is close to no, and two to three, in WordNet

# The benchmark's stop words: nltk's English list, less those that can be an answer (no, not, up, before, both, ...).
_STOP_WORDS = """
a about again ain all am an and any are aren as at be because been being but can couldn d did didn do does doesn doing
don during each for from further had hadn has hasn have haven having he her here hers herself him himself his how i if
into is isn it its itself just ll m ma me mightn most mustn my myself needn now o of only or other our ours ourselves
own re s shan she should shouldn so some such t than that the their theirs them themselves then there these they this
those through to too until ve very was wasn we were weren what when where which while who whom why will with won wouldn
y you your yours yourself yourselves
"""
STOP_WORDS = frozenset(_STOP_WORDS.split())


def wups(
    predictions: Sequence[str], references: Sequence[Sequence[str]], types: Sequence[str], threshold: float
) -> list[float]:
    """Each question's score from 0 to 1, against the best of its references. The benchmark's threshold is 0.

    Yes/no and counting questions, by the reader's type names or the codes DB and DC, must match exactly.
    """
    load_wordnet()
    scores = []
    for prediction, answers, kind in zip(predictions, references, types, strict=True):
        ours, theirs = _words(prediction), [_words(answer) for answer in answers]
        if kind.lower() in EXACT_TYPES:
            scores.append(float(ours in theirs))
        else:
            scores.append(max(min(_cover(ours, words, threshold), _cover(words, ours, threshold)) for words in theirs))
    return scores


def _cover(words: Sequence[str], others: Sequence[str], threshold: float) -> float:
    """The product of each word's best similarity to `others`. Words that resemble none are left out of it."""
    best = [max((_similarity(word, other) for other in others), default=0.0) for word in words]
    factors = [value if value >= threshold else value / 10 for value in best if value]
    return math.prod(factors) if factors else 0.0


@cache
def _similarity(word: str, other: str) -> float:
    if word == other:
        return 1.0
    first, second = _first_sense(word), _first_sense(other)
    if not (first and second):
        return 0.0
    # The benchmark's nltk 3.3 joins separate taxonomies by a made-up root only where the first sense is a verb.
    return first.wup_similarity(second, simulate_root=first.pos() == "v") or 0.0


@cache
def _first_sense(word: str) -> Any:
    return next(iter(load_wordnet().synsets(word)), None)


def _words(text: str) -> list[str]:
    """Stop words go after lemmatising, as in the benchmark. So "his" stays, as the plural of "hi"."""
    lemmas = map(_lemma, word_tokenize(text.lower(), preserve_line=True))
    return [lemma for lemma in lemmas if lemma not in STOP_WORDS]


@cache
def _lemma(word: str) -> str:
    """As pywsd's: the shortest base form in the word's part of speech or, for a word that WordNet lacks, its stem."""
    wordnet = load_wordnet()
    bases = {pos: forms for pos in "nvar" if (forms := wordnet._morphy(word, pos))}
    if not bases:
        stem = PorterStemmer().stem(word)
        return stem if _first_sense(stem) else word
    shortest = {pos: min(forms, key=len) for pos, forms in bases.items()}
    if len(set(shortest.values())) == 1:  # counting is slow, and here it would decide nothing
        return shortest.popitem()[1]

    def frequency(pos: str) -> int:
        return sum(lemma.count() for form in bases[pos] for lemma in wordnet.lemmas(form, pos))

    return shortest[max(bases, key=frequency)]

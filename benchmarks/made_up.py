"""A cache of random features with made-up questions, and full-size language models with random weights."""

import sys
from pathlib import Path

import numpy as np

from reelqa.cache import FeatureCache, FeatureSpec, Rows
from reelqa.common.files import json_digest
from reelqa.common.records import Clip, Dataset, Question, Seen, Subtitle

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))  # the tests' model builders

ANSWERS = 1540  # as TGIF-FrameQA has
MOST_LINES = 85  # which fill GPT-2's positions


def words(random, count):
    """Words of one token each."""
    from tiny_language import WORDS

    return " ".join(random.choice(WORDS.split()[:-2], count))


def make_cache(
    folder: Path, videos: int, questions: dict[str, int], story_lines: int = 0, spec: FeatureSpec | None = None
) -> FeatureCache:
    """ViT-L/14-sized features. Questions have 9.8 words on average, as TGIF-FrameQA's do.

    With `story_lines`, the median video has that many subtitles of ten tokens, and the answers are sentences.
    """
    cache, random = FeatureCache(folder), np.random.default_rng(0)
    if cache.manifests():
        return cache
    clips = {}
    for number in range(videos):
        count = min(round(story_lines * random.lognormal(0, 0.7)), MOST_LINES)
        lines = tuple(Subtitle(line, line + 1, "Anna", words(random, 9)) for line in range(count))
        clips[f"v{number}"] = Clip(f"v{number}", f"v{number}.gif", (), lines)
    asked = []
    for split, count in questions.items():
        for number in range(count):
            answer = words(random, 8) if story_lines else f"a{number % ANSWERS}"
            asked.append(
                Question(str(number), split, f"v{len(asked) % videos}", words(random, 4 + random.poisson(5.8)), answer)
            )
    (folder / "data").mkdir(parents=True)
    dataset = Dataset(name="tgif", root=folder / "data", clips=clips, questions=asked, sources=[])
    features = cache.feature_set(spec or FeatureSpec(kind="clip", dim=768, settings={"random": True}))
    pool, steps = random.normal(size=(4096, 768)).astype(np.float16), np.arange(16)
    with cache.recording(dataset) as manifest, features.writer(manifest.flush) as writer:
        for number, clip in enumerate(clips.values()):
            manifest.note(clip, Seen(json_digest(clip.id), clip.path, 0, 0))
            writer.add(json_digest(clip.id), Rows(pool[number % 4080 :][:16], steps, steps))
    return cache


def corpus_of(cache: FeatureCache):
    from reelqa.train.data.corpus import Corpus

    return Corpus(cache, cache.manifest(), cache.manifest().dataset(), ["clip"])


def roberta_base(work: Path) -> str:
    from tiny_language import make_roberta
    from transformers import AutoModelForMaskedLM

    sizes = {"num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072, "vocab_size": 50265}
    folder = work / "masked-roberta"
    return str(folder if folder.exists() else make_roberta(folder, 768, auto_class=AutoModelForMaskedLM, **sizes))


def gpt2_base(work: Path) -> str:
    from tiny_language import make_gpt2

    sizes = {"n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257}
    return str(work / "gpt2" if (work / "gpt2").exists() else make_gpt2(work / "gpt2", **sizes))

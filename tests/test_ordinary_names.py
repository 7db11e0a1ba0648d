"""Accents and linked folders, where a run or a cache meets them."""

import numpy as np
import torch
from toy import SPEC, store, write_questions

from reelqa.cache import FeatureCache
from reelqa.common.records import Question
from reelqa.train.data.asked_videos import AskedVideos
from reelqa.train.data.corpus import Corpus
from reelqa.train.data.vocabulary import AnswerIndex, count_answers
from reelqa.train.heads import TrainingStart
from reelqa.train.heads.diffusion.head import DiffusionHead


def corpus_in(folder):
    cache = FeatureCache(folder)
    return Corpus(cache, cache.manifest(), cache.manifest().dataset(), ["clip"])


def test_a_stored_vocabulary_matches_either_spelling_of_an_accent(toy, roberta, tmp_path):
    corpus = corpus_in(toy.cache)
    config = DiffusionHead.recipes["paper"].updated({"language_model": roberta, "precision": "fp32", "rows": "clip:16"})
    head = DiffusionHead.create(config, TrainingStart(corpus.usable("train"), corpus.videos, torch.device("cpu")))
    head.counts = {"cafe\u0301": 2, "tea": 1}
    head.save(tmp_path)
    stored = DiffusionHead.restore(config, tmp_path, corpus.videos.specs).eval()
    for spelling in ("caf\u00e9", "cafe\u0301"):
        [prediction] = stored.predict(corpus.usable("val")[:1], corpus.videos, candidates=[spelling, "tea"])
        assert {text for text, _ in prediction.candidates} == {spelling, "tea"}


def test_a_file_to_predict_may_name_a_video_through_a_link(tmp_path):
    root = tmp_path / "data"
    (root / "all").mkdir(parents=True)
    (root / "all/v.mp4").write_text("v")
    (root / "clips").symlink_to("all")
    write_questions(root / "test.csv", [("clips/v.mp4", "why", "x")])
    store(root, tmp_path / "cache", "mine", SPEC, {"all/v": np.zeros((16, SPEC.dim))})
    find = AskedVideos(corpus_in(tmp_path / "cache"), root / "test.csv", tmp_path / "run").find
    assert find("clips/v.mp4", "line 2") == "all/v"


def test_a_final_full_stop_makes_no_other_answer():
    answers = ["Dog.", "dog", "dog", "u.s.", "cat", "cat", "U.S.", "u.s"]
    counts = count_answers([Question("", "train", "", "", answer) for answer in answers])
    assert counts == {"dog": 3, "u.s.": 3, "cat": 2}
    assert [AnswerIndex(list(counts)).find(answer) for answer in answers] == [0, 0, 0, 1, 2, 2, 1, 1]
    earlier = AnswerIndex(["dog.", "cat", "dog"])  # as a run of format 2 may have it
    assert [earlier.find(answer) for answer in ("dog.", "Dog", "cat.", "cow")] == [0, 2, 1, None]

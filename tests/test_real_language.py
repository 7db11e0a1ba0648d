"""The heads on the real RoBERTa, CLIP text tower and GPT-2, which are downloaded."""

import numpy as np
import pytest
import torch
from tiny_backbones import clip_spec
from transformers import GPT2LMHeadModel

from reelqa.cache import Rows
from reelqa.common.errors import ReelError
from reelqa.common.records import Clip, Question
from reelqa.train.data.videos import Videos
from reelqa.train.heads import TrainingStart
from reelqa.train.heads.diffusion.clip_text import ClipText
from reelqa.train.heads.diffusion.head import DiffusionHead
from reelqa.train.heads.generator.config import GeneratorConfig
from reelqa.train.heads.generator.head import GeneratorHead

CPU = torch.device("cpu")


def downloaded(load):
    try:
        return load()
    except ReelError as error:
        if "cannot load the model" not in str(error):
            raise
        pytest.skip(str(error))


def test_candidates_that_training_never_saw_are_told_apart_by_clip():
    """Each video's frames are stood in for by CLIP's embedding of a sentence about it."""
    spec = downloaded(lambda: clip_spec("ViT-B-32"))
    seen, unseen = ["dog", "car", "piano", "cake", "beach"], ["zebra", "helicopter", "volcano"]
    vectors = ClipText(spec)([f"footage showing the {name} up close" for name in seen + unseen], CPU).numpy()
    rows = {
        name: Rows(np.tile(vector, (16, 1)), None, None) for name, vector in zip(seen + unseen, vectors, strict=True)
    }
    videos = Videos({}, {"clip": spec}, {"clip": rows.__getitem__})
    questions = [Question(name, "train", name, "What is shown?", name) for name in seen + unseen]
    config = DiffusionHead.recipes["default"].with_rows({"clip": 16})
    head = downloaded(lambda: DiffusionHead.create(config, TrainingStart(questions[: len(seen)], videos, CPU)))
    assert head.backbone.tokenizer.decode(head._tokens(questions)[0][0]) == "<s>what is shown?<mask>.</s>"
    assert [p.answer for p in head.predict(questions[len(seen) :], videos, candidates=["dog", *unseen])] == unseen


def test_an_untrained_generator_without_segments_is_gpt2():
    videos, questions = Videos({"v": Clip("v", "v")}, {}, {}), [Question("1", "val", "v", "The sky is blue, and grass")]
    config = GeneratorConfig(inputs="", answer_tokens=5, precision="fp32")
    head = downloaded(lambda: GeneratorHead.create(config, TrainingStart(questions, videos, CPU)))
    head.embedder.segments.weight.data.zero_()
    ids = head.tokenizer(" The sky is blue, and grass<|endoftext|>", return_tensors="pt").input_ids
    expected = GPT2LMHeadModel.from_pretrained(config.language_model).generate(ids, max_new_tokens=5)[0, ids.shape[1] :]
    assert head.predict(questions, videos)[0].answer == head.tokenizer.decode(expected).strip()

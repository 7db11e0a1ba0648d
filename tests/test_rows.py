"""Videos with other numbers of rows than 16."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from toy import FAST, write_questions

from reelqa.cache import FeatureCache, FeatureSpec, Rows
from reelqa.cache.exchange import import_features
from reelqa.cache.keys import feature_key
from reelqa.common.datasets import read_dataset
from reelqa.common.errors import ReelError
from reelqa.train import QuestionDataset, train
from reelqa.train.answers import run_corpus
from reelqa.train.heads.evidence import frame_evidence

SPLITS = {"train": "abcd", "val": "e", "test": "f"}


def make_features(root, counts):
    root.mkdir(exist_ok=True)
    for split, videos in SPLITS.items():
        write_questions(root / f"{split}.csv", [(video, "what is it", video) for video in videos])
    random = np.random.default_rng(0)
    return {video: random.normal(size=(count, 8)) for video, count in zip("abcdef", counts, strict=True)}


def import_rows(root, counts, kind="clip"):
    np.savez(root.parent / f"{kind}.npz", **make_features(root, counts))
    import_features(FeatureCache(), root.parent / f"{kind}.npz", "own", root, kind)


def store_rows(root, counts, kind):
    features = make_features(root, counts)
    for video in features:
        (root / f"{video}.mp4").write_text(video)
    cache, dataset = FeatureCache(), read_dataset("own", root)
    spec = FeatureSpec(kind=kind, dim=8, settings={}, per_person=kind == "boxes")
    with cache.recording(dataset) as manifest, cache.feature_set(spec).writer(manifest.flush) as writer:
        for video, values in features.items():
            steps = np.arange(len(values))
            writer.add(
                feature_key(spec, manifest.identify(dataset.clips[video]), dataset.clips[video]),
                Rows(values, steps, steps),
            )


@pytest.fixture
def go(roberta, tmp_path):
    def go(settings=(), **options):
        small = FAST | {"language_model": roberta, "epochs": 1} | dict(settings)
        return train(out=tmp_path / "run", settings=small, device="cpu", **options)

    return go


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_every_row_of_each_kind_is_read(go, tmp_path, recipe):
    import_rows(tmp_path / "data", [32] * 6)
    import_rows(tmp_path / "data", [3, 40, 17, 39, 40, 41], "i3d")
    run = go(recipe=recipe, features=["clip", "i3d"])
    head, corpus = run.load("cpu"), run_corpus(run, FeatureCache())
    questions = corpus.usable("train")
    batch = head.examples(questions, corpus.videos).batch(range(4))
    for kind in "clip", "i3d":
        for question, read in zip(questions, batch[f"features/{kind}"].numpy(), strict=True):
            assert np.array_equal(
                np.unique(read, axis=0), np.unique(corpus.videos.values(kind, [question.video]), axis=0)
            )
    unseen = corpus.usable("val") + corpus.usable("test")
    assert [prediction.shortened for prediction in head.predict(unseen, corpus.videos)] == [False, True]
    assert len(frame_evidence(head, questions[0], corpus.videos, questions[0].answer)) == 16


def test_imported_rows_past_the_limit_are_refused_until_the_user_thins_them(go, tmp_path):
    import_rows(tmp_path / "data", [1025] * 6)
    with pytest.raises(ReelError, match="1,025 rows.*--set frames=1024"):
        go()
    assert go({"frames": 1024, "width": 16}).settings["rows"] == "clip:1024"


def test_extracted_rows_of_a_long_video_are_spread_to_the_limit(go, tmp_path, capsys):
    store_rows(tmp_path / "data", [9, 300, 9, 9, 9, 9], "i3d")
    assert go({"width": 16}).settings["rows"] == "i3d:256"
    assert "up to 300 rows" in capsys.readouterr().err


def test_a_clip_without_boxes_gets_rows_and_a_mask(tmp_path):
    store_rows(tmp_path / "data", [2, 0, 7, 4, 1, 1], "boxes")
    [batch] = DataLoader(QuestionDataset(features="boxes", rows=4), batch_size=4)
    assert batch["features"].shape == (4, 4, 8)
    assert batch["mask"].tolist() == [[True] * 4, [False] * 4, [True] * 4, [True] * 4]
    assert torch.equal(batch["features"].any(-1), batch["mask"])

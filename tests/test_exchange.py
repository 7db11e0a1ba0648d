import json
import pathlib

import h5py
import numpy as np
import pytest
import torch
from toy import FAST, make_toy

from reelqa.cache import FeatureCache
from reelqa.cache.exchange import export_features, import_features
from reelqa.common.errors import ReelError
from reelqa.infer import Answerer
from reelqa.train import QuestionDataset, evaluate, train

READERS = {".npz": np.load, ".h5": h5py.File, ".pth": lambda path: torch.load(path, weights_only=True)}


@pytest.fixture
def questions_only(toy, tmp_path):
    (root := tmp_path / "questions").mkdir()
    for path in toy.root.glob("*.csv"):
        (root / path.name).write_bytes(path.read_bytes())
    return root


@pytest.mark.parametrize("suffix", [*READERS, ""])
def test_export_then_import_gives_the_same_features(toy, questions_only, tmp_path, suffix):
    ours, path = FeatureCache(toy.cache).features(), tmp_path / f"features{suffix}"
    if suffix:
        assert export_features(FeatureCache(toy.cache), None, "clip", path) == 72
        np.testing.assert_array_equal(READERS[suffix](path)["val3"], ours["val3"])
    else:
        path.mkdir()
        for video, values in ours.items():
            np.save(path / video, values.astype("f4"))
    import_features(FeatureCache(), path, "toy", questions_only)
    imported = FeatureCache().features()
    assert imported.spec.imported and imported.spec.id != ours.spec.id and sorted(imported) == sorted(ours)
    assert all(np.array_equal(imported[video], ours[video]) for video in ours)


def test_imports_stay_apart_from_our_own_features(tmp_path):
    made = make_toy(tmp_path / "data", None, sizes=(2, 1, 1))
    np.savez(tmp_path / "ones.npz", **{video: np.ones((10, 8)) for video in made})
    import_features(cache := FeatureCache(), tmp_path / "ones.npz", "toy")
    assert sorted(found["val0"].shape for found in cache.fitting(cache.manifest(), "clip")) == [(10, 8), (16, 32)]


def test_frozenbilm_numbers_its_videos(tmp_path):
    (root := tmp_path / "msvd").mkdir()
    for number, split in enumerate(("train", "val", "test"), 1):
        (root / f"{split}_qa.json").write_text(
            json.dumps([{"id": 0, "video_id": number, "question": "who?", "answer": "a"}])
        )
    tensors = {number: torch.full((10, 4), float(number)).half() for number in (1, 2, 3)}
    torch.save(tensors, tmp_path / "in.pth")
    import_features(FeatureCache(), tmp_path / "in.pth", "msvd", root)
    assert FeatureCache().features()["vid2"][0, 0] == 2
    export_features(FeatureCache(), "msvd", "clip", tmp_path / "out.pth")
    torch.testing.assert_close(torch.load(tmp_path / "out.pth", weights_only=True), tensors)


@pytest.mark.parametrize("known", [False, True])
def test_a_head_trains_from_imported_features(toy, questions_only, roberta, clip_model, tmp_path, known):
    export_features(FeatureCache(toy.cache), None, "clip", tmp_path / "f.npz")
    import_features(FeatureCache(), tmp_path / "f.npz", "toy", questions_only, clip_model=clip_model if known else None)
    run = train(out=tmp_path / "run", settings=FAST | {"language_model": roberta, "width": 32, "batch_size": 4})
    assert evaluate(run)["accuracy"] >= 90
    answerer = Answerer.load(run)
    assert answerer.head.network.tied == known
    assert answerer.ask("test1", "what colour is it").answer == "green"
    if not known:
        with pytest.raises(ReelError, match="was imported"):
            answerer.ask(toy.root / "test1.mp4", "what colour is it")


@pytest.mark.parametrize(
    "content, message",
    [
        ({"val0": pathlib.PurePath("code")}, "cannot read.*Weights only"),
        ({"val0": torch.ones(2, 4), "val1": torch.ones(2, 5)}, r"val1 has shape \(2, 5\)"),
        ({"val0": torch.zeros(2, 4)}, "val0 are all zero"),
        ({"val0": torch.full((2, 4), 1e9)}, "not finite"),
        ({"other": torch.ones(2, 4)}, "names like other"),
    ],
)
def test_a_bad_file_is_refused_and_nothing_is_stored(questions_only, tmp_path, content, message):
    torch.save(content, tmp_path / "bad.pth")
    with pytest.raises(ReelError, match=message):
        import_features(FeatureCache(), tmp_path / "bad.pth", "toy", questions_only)
    assert not FeatureCache().path.exists()


@pytest.mark.parametrize("start", ["spawn", "fork"])
def test_the_torch_dataset_works_in_workers(toy, start):
    dataset = QuestionDataset("toy", "val", cache=toy.cache)
    assert dataset[0]["answer"] == "red"  # also maps the shard before any fork
    [batch] = torch.utils.data.DataLoader(dataset, 24, num_workers=1, multiprocessing_context=start)
    expected = np.stack([toy.features[video] for video in batch["video"]]).astype("f2")
    np.testing.assert_array_equal(batch["features"], expected)

"""Each kind's spec and values, as version 0.1.0 made them.

If a change fails here, either undo it, or raise that kind's `revision` and store the new values under it.
Otherwise a cache would mix features of the old code and the new.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_backbones import make_clip, make_i3d, make_timm

from reelqa.cache import FeatureCache
from reelqa.extract import KINDS, extract

GOLDEN = Path(__file__).with_name("golden_features.json")


def refill(tensors, file):
    """With numbers that no library's way of initialising can change."""
    filled = {}
    for name, tensor in sorted(tensors.items()):
        noise = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, tensor.shape)
        if tensor.ndim > 1:
            values = noise * (6 / tensor[0].numel()) ** 0.5
        else:
            values = noise / 10 + name.endswith(("weight", "running_var"))
        filled[name] = torch.tensor(values).to(tensor.dtype)
    save_file(filled, file)
    return file


def make_inputs(folder):
    """The options for `extract`."""
    (folder / "data/shot").mkdir(parents=True)
    for number in range(5):  # uncompressed, since the key is of the bytes and PNG encoders differ
        blocks = np.random.RandomState(number).randint(256, size=(9, 13, 3), dtype=np.uint8)
        Image.fromarray(blocks.repeat(10, 0).repeat(10, 1)).save(folder / f"data/shot/{number}.bmp")
    (folder / "data/shot.people.csv").write_text("time,left,top,right,bottom\n0,5,5,70,60\n1,60,-9,140,80\n")
    clip, boxes = make_clip(folder / "clip"), make_timm(folder / "boxes", "resnet50")
    for file in clip / "open_clip_model.safetensors", boxes / "model.safetensors":
        refill(load_file(file), file)
    i3d = refill(torch.load(make_i3d(folder / "i3d.pt"), weights_only=True), folder / "i3d.safetensors")
    return {"data": folder / "data", "clip_model": clip, "box_model": boxes, "i3d_weights": i3d, "i3d_stride": 3}


def summary(features):
    """Every value has a say in the sums, each with a sign of its own."""
    rows = features.rows("shot")
    signs = np.random.RandomState(0).choice([-1, 1], (features.spec.dim, 4))
    sums = rows.values.astype(float) @ signs / np.linalg.norm(rows.values.astype(float), axis=1).mean()
    size = float(np.linalg.norm(rows.values.astype(float)))
    return {"sources": rows.sources.tolist(), "size": round(size, 3), "sums": sums.round(4).tolist()}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return make_inputs(tmp_path_factory.mktemp("golden"))


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_each_kind_gives_the_values_of_its_revision(inputs, backend):
    kinds = ["clip", "i3d", "boxes"]
    assert extract("golden", features=kinds, precision="fp32", backend=backend, **inputs).done == 1
    for kind in kinds:
        golden = json.loads(GOLDEN.read_text())[f"{kind} {KINDS[kind].revision}"]
        features = FeatureCache().features("golden", kind)
        found = summary(features)
        assert (features.spec.id == golden["id"]) == (backend == "auto")
        assert (features.stored["shot"], found["sources"]) == (golden["key"], golden["sources"])
        assert found["size"] == pytest.approx(golden["size"], rel=1e-3)
        np.testing.assert_allclose(found["sums"], golden["sums"], atol=3e-3)

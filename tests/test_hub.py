"""Finding models by name and by folder, with a hub of the tests' own."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import open_clip
import pytest
import torch
import transformers
from mock_hub import GATED, mock_hub
from test_model_families import TEXTS, by_open_clip, make_family
from tiny_backbones import boxes_spec, clip_spec, i3d_spec, make_timm
from toy import FAST, make_toy

from reelqa.common.errors import ReelError
from reelqa.extract.kinds import kind_of
from reelqa.infer import Answerer
from reelqa.train import train
from reelqa.train.heads.diffusion.clip_text import ClipText
from reelqa.train.heads.language.causal import CausalLanguageModel
from reelqa.train.heads.language.masked import MaskedLanguageModel

LOADERS = {
    "clip": clip_spec,
    "boxes": boxes_spec,
    "language": lambda name: MaskedLanguageModel.from_pretrained(name),
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub(monkeypatch, tmp_path / "hub") as server:
        yield server


def publish_family(hub, folder, family, roberta):
    """As someone/clip, whose configuration names someone/roberta for its tokenizer. Return the texts' embeddings."""
    make_family(folder, family, roberta)
    _, texts = by_open_clip(folder, torch.zeros(1, 32, 32, 3))
    config = folder / "open_clip_config.json"
    config.write_text(config.read_text().replace(roberta, "someone/roberta"))
    hub.folders |= {"someone/clip": folder, "someone/roberta": shutil.copytree(roberta, folder.with_name("roberta"))}
    return texts


@pytest.mark.parametrize(("family", "mirror"), [("siglip", True), ("roberta", False)])
def test_a_text_tower_fetches_what_it_needs_once(hub, tmp_path, roberta, family, mirror):
    hub.mirror = mirror
    expected = publish_family(hub, tmp_path / "clip", family, roberta)
    for hub.down in (False, True):
        hub.requests.clear()
        torch.testing.assert_close(ClipText(clip_spec("hf-hub:someone/clip"))(TEXTS, torch.device("cpu")), expected)
    assert hub.requests == []
    assert not list(hub.cache.glob("*roberta/snapshots/*/model.safetensors"))


def test_a_downloaded_language_model_loads_without_a_request(hub, gpt2):
    hub.folders["someone/gpt2"] = Path(gpt2)
    CausalLanguageModel.from_pretrained("someone/gpt2")
    hub.requests.clear()
    CausalLanguageModel.from_pretrained("someone/gpt2")
    assert hub.requests == []


def test_with_every_model_downloaded_nothing_asks_the_hub(hub, tmp_path, roberta):
    publish_family(hub, tmp_path / "clip", "siglip", roberta)
    hub.folders["timm/test_convnext.tag"] = make_timm(tmp_path / "timm", "test_convnext")
    make_toy(tmp_path / "data", None, spec=clip_spec("hf-hub:someone/clip"), sizes=(12, 4, 4))
    boxes = boxes_spec("test_convnext.tag")
    MaskedLanguageModel.from_pretrained("someone/roberta")
    hub.requests.clear()
    hub.down = True

    settings = FAST | {"language_model": "someone/roberta", "epochs": 1, "width": 32}
    run = train(out=tmp_path / "run", settings=settings, device="cpu")
    assert Answerer.load(run, "cpu").ask("test0", "what is it", candidates=["cat", "dog"]).answer in ("cat", "dog")
    assert kind_of(boxes).weights().is_file() and boxes_spec("test_convnext.tag") == boxes
    assert hub.requests == []


@pytest.mark.parametrize("lost", ["config.json", "tokenizer.json", "model-00002-*", "*.index.json"])
def test_a_half_downloaded_model_is_completed_from_its_own_commit(hub, tmp_path, roberta, lost):
    folder = hub.folders["someone/roberta"] = shutil.copytree(roberta, tmp_path / "shards")
    (folder / "model.safetensors").unlink()
    reference = transformers.AutoModel.from_pretrained(roberta)
    reference.save_pretrained(folder, max_shard_size="40KB")
    whole = MaskedLanguageModel.from_pretrained("someone/roberta").tokenizer
    [file] = hub.cache.glob(f"*/snapshots/*/{lost}")
    file.resolve().unlink()
    file.unlink()

    hub.down, hub.commit = True, "b" * 40
    hub.requests.clear()
    with pytest.raises(ReelError, match="cannot load the model someone/roberta: .*503"):
        MaskedLanguageModel.from_pretrained("someone/roberta")
    assert len(hub.requests) == 1
    hub.down = False
    language = MaskedLanguageModel.from_pretrained("someone/roberta")
    model, tokenizer = language.model, language.tokenizer
    assert file.is_file() and tokenizer.get_vocab() == whole.get_vocab()
    reference.pooler = None
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(
    ("name", "mirror", "cause"),
    [(GATED, False, "is gated"), ("some/typo", False, "has no such model"), ("some/typo", True, "has no such model")],
)
def test_a_refusal_by_the_hub_gives_its_cause(hub, kind, name, mirror, cause):
    hub.mirror = mirror
    with pytest.raises(ReelError, match=f"{name}: .*{cause}"):
        LOADERS[kind](f"hf-hub:{name}" if kind == "clip" else name)


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("name", ["./absent", "../absent", "~/absent", "absent/", "some/where/absent", "/absent"])
def test_an_absent_folder_is_not_looked_for_on_the_hub(hub, kind, name):
    with pytest.raises(ReelError, match="the model folder .*absent/? does not exist"):
        LOADERS[kind](name)
    assert hub.requests == []


def test_a_tilde_is_the_home_folder(hub, tmp_path, monkeypatch, clip_model, roberta):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "clip").symlink_to(clip_model)
    (tmp_path / "roberta").symlink_to(roberta)
    (tmp_path / "i3d.pt").touch()
    make_timm(tmp_path / "timm", "test_convnext")
    for name, make_spec in {"clip": clip_spec, "timm": boxes_spec, "i3d.pt": i3d_spec}.items():
        spec = make_spec(f"~/{name}")
        assert (
            spec.origin == str(tmp_path / name)
            and kind_of(replace(spec, origin=f"~/{name}")).weights() == kind_of(spec).weights()
        )
    assert MaskedLanguageModel.from_pretrained("~/roberta").width == 32


def publish_tag(hub, folder, name, config, weights="open_clip_model.safetensors"):
    """The repository of open_clip's tag `name`. A spec only hashes the weights, so a few bytes do for them."""
    repository = open_clip.get_pretrained_cfg(*name.split("/"))["hf_hub"].rpartition("/")[0]
    hub.folders[repository] = folder
    (folder / weights).write_text("weights")
    if config:
        (folder / "open_clip_config.json").write_text(json.dumps(config))
    return f"hf-hub:{repository}"


def test_tags_that_share_a_repository_keep_their_own_sizes(hub, tmp_path):
    large, small = "ViT-SO400M-14-SigLIP-384", "ViT-SO400M-14-SigLIP-378"
    model = open_clip.get_model_config(large)
    model["vision_cfg"]["patch_dropout"] = 0.5  # worded otherwise than open_clip's, and the same features
    preprocess = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}
    repository = publish_tag(hub, tmp_path, f"{large}/webli", {"model_cfg": model, "preprocess_cfg": preprocess})
    assert clip_spec(f"{large}/webli").id == clip_spec(repository).id
    settings = clip_spec(f"{small}/webli").settings
    assert (settings["size"], settings["fit"]) == (378, "squash")
    assert settings["config"]["model_cfg"] == open_clip.get_model_config(small)


def test_a_tag_takes_open_clips_preprocessing_and_activation(hub, tmp_path):
    name = "ViT-B-32/laion400m_e32"
    wrong = {"model_cfg": open_clip.get_model_config("ViT-B-32"), "preprocess_cfg": {"mean": [0, 0, 0]}}
    publish_tag(hub, tmp_path, name, wrong)
    config = clip_spec(name).settings["config"]
    assert config["model_cfg"] == open_clip.get_model_config("ViT-B-32-quickgelu")
    assert config["preprocess_cfg"]["mean"] == list(open_clip.OPENAI_DATASET_MEAN)


def test_a_tag_needs_only_the_file_that_open_clip_downloads(hub, tmp_path):
    publish_tag(hub, tmp_path, "ViTamin-S/datacomp1b", None, "pytorch_model.bin")
    spec = clip_spec("ViTamin-S/datacomp1b")
    hub.requests.clear()
    assert kind_of(spec).weights().name == "pytorch_model.bin" and hub.requests == []


def test_a_model_of_sound_is_refused_before_any_download(hub):
    with pytest.raises(ReelError, match="embeds images and text"):
        clip_spec("CLAP-HTSAT-tiny-Roberta-base/laion")
    assert hub.requests == []


def test_the_usual_box_models_are_specified_without_torch(tmp_path):
    folders = [str(make_timm(tmp_path / name, name)) for name in ("resnet10t", "test_convnext")]
    specs = f"[make_spec('boxes', {{'model': folder}}) for folder in {folders}]"
    script = f"import sys; from reelqa.extract.kinds import make_spec; {specs}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"

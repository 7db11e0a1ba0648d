"""Each variant of RoBERTa and GPT-2 against transformers' own forward pass, and folders that must be refused."""

import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_language import make_gpt2, make_roberta

from reelqa.common.errors import ReelError
from reelqa.common.records import Clip, Question
from reelqa.train.data.videos import Videos
from reelqa.train.heads.generator.embedder import run_gpt2, visibility
from reelqa.train.heads.generator.head import GeneratorConfig, GeneratorHead
from reelqa.train.heads.language.loading import load_architecture, load_pretrained, save_architecture
from reelqa.train.heads.language.masked import Roberta

MASK = torch.arange(9) < torch.tensor([[9], [3], [5]])
IDS = torch.randint(5, 200, MASK.shape, generator=torch.Generator().manual_seed(0)).where(MASK, 1)
STRONG = {"initializer_range": 0.3}  # with the usual small weights, every variant gives nearly the same numbers


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def by_transformers(folder):
    return transformers.AutoModel.from_pretrained(folder)(IDS, attention_mask=MASK).last_hidden_state[MASK]


def by_roberta(model, frozen_layers=1):
    backbone = Roberta(model, frozen_layers).eval()
    return backbone.upper(backbone.lower(IDS, MASK), MASK)[MASK]


def restored(language, run):
    """As a run loads it."""
    save_architecture(*language, run)
    model, _ = load_architecture(run)
    model.load_state_dict(language[0].state_dict(), strict=False)
    return model.eval()


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("xlm-roberta", {}),
        ("roberta-prelayernorm", {}),
        ("xlm-roberta-xl", {}),
        ("roberta", {"attn_implementation": "eager"}),
        ("roberta", {"output_attentions": True}),
        ("roberta", {"is_decoder": True}),
    ],
    ids=str,
)
def test_a_variant_of_roberta_gives_the_librarys_result(tmp_path, model_type, settings):
    folder = make_roberta(tmp_path / "model", model_type=model_type, **STRONG)
    edit_json(folder / "config.json", **settings)
    language, expected = load_pretrained(str(folder), "roberta"), by_transformers(folder)
    for frozen_layers in (0, 1, 2):
        torch.testing.assert_close(by_roberta(language[0], frozen_layers), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(by_roberta(restored(language, tmp_path / "run")), expected, atol=1e-4, rtol=0)


def test_a_format_1_run_keeps_the_network_that_it_was_trained_with(tmp_path):
    folder = make_roberta(tmp_path / "tokenizer", model_type="roberta-prelayernorm", **STRONG)
    model, _ = load_architecture(tmp_path)
    model.load_state_dict(load_file(folder / "model.safetensors"))
    torch.testing.assert_close(model.LayerNorm(by_roberta(model)), by_transformers(folder), atol=1e-4, rtol=0)
    assert not torch.allclose(by_roberta(model), by_transformers(folder), atol=0.1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"activation_function": "relu"},
        {"attn_implementation": "eager"},
        {"attn_implementation": "eager", "reorder_and_upcast_attn": True},
        {"scale_attn_by_inverse_layer_idx": True},
        {"scale_attn_weights": False},
    ],
    ids=str,
)
def test_a_variant_of_gpt2_gives_the_librarys_result(tmp_path, settings):
    folder = make_gpt2(tmp_path / "model", **STRONG)
    edit_json(folder / "config.json", **settings)
    videos, questions = Videos({"v": Clip("v", "v")}, {}, {}), [Question("1", "val", "v", "what")]
    head = GeneratorHead.create(GeneratorConfig(language_model=str(folder)), questions, videos, torch.device("cpu"))
    for model in (head.backbone, restored((head.backbone, head.tokenizer), tmp_path / "run")):
        hidden = run_gpt2(model, model.wte(IDS), torch.arange(9), visibility(MASK.long() - 1))
        torch.testing.assert_close(hidden[MASK], by_transformers(folder), atol=1e-4, rtol=0)


def without(*names):
    return lambda folder, _: [(folder / name).unlink() for name in names]


def configured(**changes):
    return lambda folder, _: edit_json(folder / "config.json", **changes)


def rename_weights(folder, _):
    file = folder / "model.safetensors"
    save_file({f"module.net.{name}": value.clone() for name, value in load_file(file).items()}, file)


def swap_tokenizer(folder, other):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{other}/{name}", folder)


@pytest.mark.parametrize("family", ["roberta", "gpt2"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without("tokenizer.json", "tokenizer_config.json"), "no tokenizer files"),
        (without("tokenizer.json"), "no tokenizer files"),
        (without("model.safetensors"), "no model.safetensors"),
        (lambda folder, _: (folder / "model.safetensors").write_bytes(b"cut"), "cannot read the weights"),
        (lambda folder, _: (folder / "tokenizer.json").write_text("{}"), "cannot read the tokenizer"),
        (rename_weights, "has no weights for"),
        (configured(num_hidden_layers=3), "has no weights for"),
        (configured(num_hidden_layers=1), "has no place for"),
        (configured(vocab_size=999), r"of shape .* needs \[999, 32\]"),
        (swap_tokenizer, "does not fit the model"),
    ],
)
def test_a_broken_folder_is_refused(tmp_path, roberta, gpt2, family, damage, message):
    own, other = (roberta, gpt2) if family == "roberta" else (gpt2, roberta)
    damage(shutil.copytree(own, tmp_path / "model"), other)
    with pytest.raises(ReelError, match=message) as raised:
        load_pretrained(str(tmp_path / "model"), family)
    assert str(tmp_path / "model") in str(raised.value)


def test_a_gpt2_with_an_output_layer_of_its_own_is_refused(tmp_path):
    with pytest.raises(ReelError, match="output layer of its own"):
        load_pretrained(str(make_gpt2(tmp_path, tie_word_embeddings=False)), "gpt2")


def test_a_models_own_code_is_not_run_or_offered(tmp_path, roberta, monkeypatch):
    folder = shutil.copytree(roberta, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    edit_json(folder / "config.json", model_type="own-roberta", auto_map={"AutoConfig": "own.Config"})
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    with pytest.raises(ReelError, match="custom code"):
        load_pretrained(str(folder), "roberta")
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "tokenizer.json"])
def test_a_full_disk_while_saving_the_architecture_is_a_message(tmp_path, roberta, name):
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "tokenizer" / name).symlink_to("/dev/full")
    with pytest.raises(ReelError, match="cannot write .*tokenizer: .*No space left"):
        save_architecture(*load_pretrained(roberta, "roberta"), tmp_path)

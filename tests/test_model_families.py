"""Tiny random models of each of open_clip's and timm's families, against those libraries' own results."""

import base64
import json
import shutil
from dataclasses import replace

import open_clip
import pytest
import sentencepiece
import torch
import transformers
from test_backbones import CPU, agree, by_timm, noise, run
from tiny_backbones import boxes_spec, clip_spec, make_open_clip, make_timm

from reelqa.common.errors import ReelError
from reelqa.train.heads.diffusion.clip_text import ClipText

TEXTS = ["a photo of Red circle!", "a", "what " * 40]
VIT = {"image_size": 32, "patch_size": 16, "width": 32, "head_width": 16, "layers": 1}
TOKENS = VIT | {"output_tokens": True}
TIMM = {"image_size": 32, "timm_model_name": "test_vit", "timm_model_kwargs": {"img_size": 32}, "timm_pool": "avg"}
TEXT = {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2}
# "roberta" stands for a folder with a tiny RoBERTa and its tokenizer.
HF_TEXT = TEXT | {"vocab_size": 600, "hf_tokenizer_name": "roberta"}
BOTH_WAYS = HF_TEXT | {"no_causal_mask": True, "pool_type": "last"}
COCA_TEXT = TEXT | {"embed_cls": True, "output_tokens": True}
FAMILIES = {
    "siglip": {
        "custom_text": True,
        "init_logit_bias": -10,
        "vision_cfg": TIMM,
        "text_cfg": BOTH_WAYS | {"proj_bias": True, "tokenizer_kwargs": {"clean": "canonicalize"}},
    },
    "clipa": {"text_cfg": BOTH_WAYS | {"tokenizer_kwargs": {"strip_sep_token": True}}},
    "worldwide": {"text_cfg": HF_TEXT | {"pool_type": "eos", "eos_id": 2}},
    "roberta": {"text_cfg": {"hf_model_name": "roberta", "hf_tokenizer_name": "roberta", "context_length": 16}},
    "mt5": {"text_cfg": {"hf_model_name": "mt5", "hf_tokenizer_name": "roberta"}},
    "nllb": {"text_cfg": {"hf_model_name": "m2m_100", "hf_tokenizer_name": "roberta", "hf_pooler_type": "cls_pooler"}},
    "coca": {
        "custom_text": True,
        "vision_cfg": TOKENS | {"attentional_pool": True, "attn_pooler_heads": 2},
        "text_cfg": COCA_TEXT,
        "multimodal_cfg": TEXT,
    },
    "coca-timm": {
        "custom_text": True,
        "vision_cfg": TIMM | {"output_tokens": True, "attentional_pool": "cascade", "attn_pooler_heads": 2},
        "text_cfg": COCA_TEXT,
        "multimodal_cfg": TEXT,
    },
    "mammut": {"vision_cfg": TOKENS, "multimodal_cfg": TEXT | {"cross_attn_ratio": 2}},
    "open-mammut": {"vision_cfg": TOKENS, "text_cfg": TEXT | {"cross_attn_ratio": 2, "does_full_decoding": True}},
    "modern": {
        "text_cfg": TEXT
        | {"text_arch": "modern", "vocab_size": 260, "pool_type": "mean", "pad_id": 257, "tokenizer_type": "tiktoken"}
        | {"tiktoken_bpe_path": "bytes.tiktoken", "tiktoken_config_path": "bytes.json"}
    },
}
OTHER_TOWERS = {
    "mt5": {"d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2},
    "m2m_100": {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16},
}


def make_family(folder, family, roberta):
    """The model's folder, complete with its tokenizer."""
    shutil.copytree(roberta, folder, ignore=shutil.ignore_patterns("config.json", "model.safetensors"))
    (folder / "bytes.tiktoken").write_bytes(
        b"\n".join(b"%s %d" % (base64.b64encode(bytes([n])), n) for n in range(256))
    )
    (folder / "bytes.json").write_text(json.dumps({"pat_str": r"\S+|\s+"}))
    config = json.dumps({"embed_dim": 16, "vision_cfg": VIT} | FAMILIES[family]).replace('"roberta"', f'"{roberta}"')
    for name, sizes in OTHER_TOWERS.items():
        transformers.AutoConfig.for_model(name, vocab_size=600, d_model=16, **sizes).save_pretrained(folder / name)
        config = config.replace(f'"{name}"', f'"{folder / name}"')
    return make_open_clip(folder, json.loads(config))


@torch.no_grad()
def by_open_clip(folder, pixels):
    """The embeddings of `pixels` and of TEXTS."""
    model = open_clip.create_model(f"local-dir:{folder}").eval()
    mean, std = (torch.tensor(model.visual.preprocess_cfg[key]) for key in ("mean", "std"))
    images = model.encode_image(((pixels / 255 - mean) / std).permute(0, 3, 1, 2), normalize=False)
    return images, model.encode_text(open_clip.get_tokenizer(f"local-dir:{folder}")(TEXTS), normalize=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_both_towers_are_open_clips(tmp_path, roberta, family, caplog):
    folder, pixels = make_family(tmp_path / "model", family, roberta), noise(2, 32, 32)
    images, texts = by_open_clip(folder, pixels)
    if family != "siglip":  # the others must find their tokenizer by the name in their configuration
        (folder / "tokenizer.json").unlink()
    caplog.clear()
    spec = clip_spec(str(folder))
    agree(run(spec, pixels), images, 0.999999)
    torch.testing.assert_close(ClipText(spec)(TEXTS, CPU), texts)
    assert not caplog.records


def test_a_tokenizer_that_has_only_a_sentencepiece_model_is_read(tmp_path, roberta):
    """As google/mt5-base, which the worldwide models name."""
    folder = make_family(tmp_path / "model", "siglip", roberta)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "T5Tokenizer", "extra_ids": 0}))
    special = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_prefix=folder / "spiece", vocab_size=20, minloglevel=2, **special
    )
    embeddings = ClipText(clip_spec(str(folder)))(TEXTS, CPU)
    torch.testing.assert_close(embeddings, by_open_clip(folder, noise(1, 32, 32))[1])
    assert len(embeddings.unique(dim=0)) == len(TEXTS)


def test_a_vit_at_another_size_than_its_weights_is_open_clips(tmp_path, clip_model):
    folder, pixels = shutil.copytree(clip_model, tmp_path / "model"), noise(2, 96, 96)
    file = folder / "open_clip_config.json"
    file.write_text(file.read_text().replace('"image_size": 64', '"image_size": 96'))
    agree(run(clip_spec(str(folder)), pixels), by_open_clip(folder, pixels)[0], 0.999999)


def test_moved_weights_embed_text_as_the_features_own_configuration_says(tmp_path, clip_model):
    spec = replace(clip_spec(clip_model), origin=str(tmp_path / "moved"))
    with pytest.raises(ReelError, match=r"(?s)moved does not exist.*--clip-model"):
        ClipText(spec)(TEXTS, CPU)
    file = shutil.copytree(clip_model, tmp_path / "moved") / "open_clip_config.json"
    file.write_text(file.read_text().replace('"quick_gelu": true', '"quick_gelu": false'))
    torch.testing.assert_close(ClipText(spec)(TEXTS, CPU), by_open_clip(clip_model, noise(1, 64, 64))[1])


def test_a_clip_tokenizers_own_code_is_not_run_or_offered(tmp_path, roberta, monkeypatch):
    folder = make_family(tmp_path / "model", "siglip", roberta)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    with pytest.raises(ReelError, match="custom code"):
        ClipText(clip_spec(str(folder)))(TEXTS, CPU)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("architecture", ["mobilenetv3_small_050", "ghostnet_050", "efficientvit_b0", "test_convnext"])
def test_box_features_have_the_pooled_width(tmp_path, architecture):
    folder, pixels = make_timm(tmp_path, architecture), noise(2, 64, 64)
    spec, expected = boxes_spec(str(folder)), by_timm(f"local-dir:{folder}", pixels)
    assert spec.dim == expected.shape[1]
    agree(run(spec, pixels), expected, 0.999999)

"""Each family of language model against transformers' own forward pass, and those that must be refused."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_generator import plain_inputs, questions_about, scene
from tiny_language import make_causal, make_gpt2, make_masked, make_roberta
from toy import FAST

from reelqa.common.errors import ReelError
from reelqa.train import evaluate, train
from reelqa.train.heads import TrainingStart
from reelqa.train.heads.generator.config import GeneratorConfig
from reelqa.train.heads.generator.head import GeneratorHead
from reelqa.train.heads.language.causal import CausalLanguageModel, visibility
from reelqa.train.heads.language.masked import MaskedLanguageModel
from reelqa.train.heads.language.roberta import Packing

CPU = torch.device("cpu")
LENGTHS = [40, 3, 5]  # the first is longer than the local attention of the models that have it
MASK = torch.arange(40) < torch.tensor(LENGTHS)[:, None]
WORDS = torch.randint(5, 60, MASK.shape, generator=torch.Generator().manual_seed(0))
QUESTIONS = [tuple(row[:length]) for row, length in zip(WORDS.tolist(), LENGTHS, strict=True)]
STRONG = {"initializer_range": 0.3}  # with the usual small weights, every variant gives nearly the same numbers
RELATIVE = {"relative_attention": True, "position_biased_input": False, "pos_att_type": ["p2c", "c2p"]}
DEBERTA_V3 = RELATIVE | {"position_buckets": 16, "norm_rel_ebd": "layer_norm", "share_att_key": True}
MASKED = [
    ("roberta", {}),
    ("roberta", {"is_decoder": True}),
    ("xlm-roberta", {}),
    ("roberta-prelayernorm", {}),
    ("xlm-roberta-xl", {}),
    ("bert", {}),
    ("distilbert", {"hidden_dim": 32}),
    ("modernbert", {"local_attention": 8, "global_attn_every_n_layers": 2}),
    ("deberta", RELATIVE),
    ("deberta-v2", DEBERTA_V3),
    ("deberta-v2", DEBERTA_V3 | {"conv_kernel_size": 3}),
    ("electra", {"embedding_size": 16}),
    ("mpnet", {}),
    ("albert", {"embedding_size": 16}),
    ("squeezebert", {"embedding_size": 32}),
]
CAUSAL = [
    ("gpt2", {}),
    ("gpt2", {"tie_word_embeddings": False, "activation_function": "relu", "scale_attn_by_inverse_layer_idx": True}),
    ("llama", {"num_key_value_heads": 1}),
    ("llama", {"tie_word_embeddings": True}),  # as SmolLM2
    ("qwen2", {}),
    ("qwen3", {}),
    ("mistral", {"sliding_window": 96}),
    ("gemma2", {"final_logit_softcapping": 2.0, "sliding_window": 96}),
    ("granite", {"logits_scaling": 4.0, "embedding_multiplier": 3.0}),
    ("gpt_neox", {}),
    ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 16, "init_std": 0.3}),
    ("phi", {}),
]
WORD_TABLES = ("word_embeddings.weight", "tok_embeddings.weight")
LOADERS = {"roberta": MaskedLanguageModel.from_pretrained, "gpt2": CausalLanguageModel.from_pretrained}


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@torch.no_grad()
def by_transformers(folder):
    """One question at a time."""
    model = transformers.AutoModel.from_pretrained(folder)
    return torch.cat([model(torch.tensor([question])).last_hidden_state[0] for question in QUESTIONS])


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("model_type, settings", MASKED, ids=str)
def test_a_masked_model_gives_the_librarys_result(tmp_path, model_type, settings):
    folder = make_masked(tmp_path / "model", model_type, **STRONG, **settings)
    expected = by_transformers(folder)
    for frozen in range(1 if model_type in ("albert", "squeezebert") else 4):
        language = MaskedLanguageModel.from_pretrained(str(folder))
        language.freeze(frozen)
        ids, mask = language.padded(QUESTIONS)
        with torch.no_grad():
            assert_same(language(ids, mask)[mask], expected)
            assert language.store(QUESTIONS, lambda count: None) == (frozen > 0)
        words = language(ids, mask, language.stored(QUESTIONS) if frozen else None)[mask]
        assert_same(words, expected)

        trained = [weight for weight in language.parameters() if weight.requires_grad]
        assert [all(w.requires_grad for w in layer.parameters()) for layer in language.layers] == [
            number >= frozen for number in range(len(language.layers))
        ]
        [table] = (w for name, w in language.named_parameters() if name.endswith(WORD_TABLES))
        assert table.requires_grad == (frozen == 0)
        if trained:  # storing cuts off no gradient, and no trained weight is left without one
            whole = language(ids, mask)[mask]
            assert_same(*(torch.autograd.grad(found[:, 0].mean(), trained) for found in (words, whole)))

    with torch.autocast("cpu", torch.bfloat16):  # as on any GPU
        assert torch.cosine_similarity(language(ids, mask)[mask].float(), expected).mean() > 0.99

    language.save(tmp_path / "run")
    restored = MaskedLanguageModel.from_run(tmp_path / "run", frozen).eval()
    restored.load_state_dict(language.state_dict())
    assert_same(restored(ids, mask)[mask], expected)


def test_packed_batches_keep_every_word_and_come_in_few_sizes():
    """A new size at every step would make the heap grow without end."""
    random, sizes = torch.Generator().manual_seed(0), set()
    for _ in range(200):
        mask = torch.arange(20) < torch.randint(1, 21, (128, 1), generator=random)
        words, packing = torch.randn(128, 20, 2, generator=random), Packing(mask)
        rows = packing.packed(words)
        assert torch.equal(packing.padded(rows)[mask], words[mask])
        assert len(rows) < 1.1 * mask.sum()
        sizes.add(len(rows))
    assert len(sizes) < 10


@pytest.mark.parametrize("changes", [{"attn_implementation": "eager"}, {"output_attentions": True}], ids=str)
def test_a_configuration_cannot_choose_an_attention_that_misreads_the_mask(tmp_path, changes):
    edit_json(make_roberta(tmp_path, **STRONG) / "config.json", **changes)
    language = MaskedLanguageModel.from_pretrained(str(tmp_path))
    assert_same(language(*language.padded(QUESTIONS))[MASK], by_transformers(tmp_path))


def test_deberta_may_carry_positions_that_it_does_not_use(tmp_path):
    """Its published files do."""
    file = make_masked(tmp_path, "deberta-v2", **DEBERTA_V3) / "model.safetensors"
    weights = {f"deberta.{name}": value.clone() for name, value in load_file(file).items()}
    save_file(weights | {"deberta.embeddings.position_embeddings.weight": torch.ones(66, 32)}, file)
    assert MaskedLanguageModel.from_pretrained(str(tmp_path)).positions == 66


def test_a_format_1_run_keeps_the_network_that_it_was_trained_with(tmp_path):
    folder = make_roberta(tmp_path / "tokenizer", model_type="roberta-prelayernorm", **STRONG)
    language = MaskedLanguageModel.from_run(tmp_path, 1).eval()
    language.model.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    words, norm = language(*language.padded(QUESTIONS))[MASK], language.model.LayerNorm
    assert_same(torch.nn.LayerNorm.forward(norm, words), by_transformers(folder))
    assert not torch.allclose(words, by_transformers(folder), atol=0.1)


def test_a_stored_tokenizer_does_what_it_did_in_training(tmp_path):
    """A plug-in may use any of it."""
    trained = MaskedLanguageModel.from_pretrained(str(make_roberta(tmp_path / "model")))
    trained.save(tmp_path / "run")
    before, after = trained.tokenizer, MaskedLanguageModel.from_run(tmp_path / "run", 1).tokenizer
    assert after("what is the dog").input_ids == (ids := before("what is the dog").input_ids)
    assert after.decode(ids) == before.decode(ids) and after.mask_token == before.mask_token


def generator_on(folder, videos, **changes):
    torch.manual_seed(0)
    config = GeneratorConfig(language_model=str(folder), inputs="S,M,V,B", answer_tokens=6, precision="fp32")
    return GeneratorHead.create(config.updated(changes), TrainingStart(questions_about(videos), videos, CPU)).eval()


@pytest.mark.parametrize("model_type, settings", CAUSAL, ids=str)
def test_a_causal_model_gives_the_librarys_loss_and_answers(tmp_path, model_type, settings):
    folder, videos = make_causal(tmp_path / "model", model_type, **STRONG, **settings), scene(2, 2)
    head, questions = generator_on(folder, videos), questions_about(videos)[:6]
    assert head.config.max_positions == settings.get("sliding_window", 128)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    start = head.tokenizer.convert_tokens_to_ids("<|endoftext|>" if model_type == "gpt2" else ":")
    examples, loss = head.examples(questions, videos), 0
    for prompt in examples.prompts:
        embedded = plain_inputs(head, videos, prompt, [start, *prompt.target])
        labels = torch.tensor([[-100] * (embedded.shape[1] - len(prompt.target)) + prompt.target])
        loss += reference(inputs_embeds=embedded, labels=labels).loss.item() * len(prompt.target)
    [step] = examples.steps(np.random.default_rng(0))
    assert head(examples.batch(step)).item() == pytest.approx(loss, rel=1e-5)

    head.embedder.segments.weight.data[head.story.segments["ANS"]] = 0  # `generate` adds none to what it writes
    for decoding, options in ("greedy", {}), ("beam", {"num_beams": 5, "length_penalty": 0.0}):
        expected = []
        for prompt in head._prompts(questions[:3], videos):
            [ids] = reference.generate(
                inputs_embeds=plain_inputs(head, videos, prompt, [start]), max_new_tokens=6, **options
            )
            expected.append(head.tokenizer.decode(ids, skip_special_tokens=True).strip())
        assert [prediction.answer for prediction in head.predict(questions[:3], videos, decoding)] == expected


@pytest.mark.parametrize(
    "changes",
    [{"attn_implementation": "eager", "reorder_and_upcast_attn": True}, {"scale_attn_weights": False}],
    ids=str,
)
def test_a_variant_of_gpt2_gives_the_librarys_result(tmp_path, changes):
    edit_json(make_gpt2(tmp_path, **STRONG) / "config.json", **changes)
    language = CausalLanguageModel.from_pretrained(str(tmp_path))
    ours = language(language.embed(WORDS), torch.arange(40).expand(3, -1), visibility(torch.zeros_like(WORDS)))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(WORDS).logits.log_softmax(-1)
    assert_same(ours, theirs.flatten(0, 1))


def test_the_image_side_of_a_multimodal_model_is_not_trained(tmp_path):
    text = transformers.AutoConfig.from_pretrained(make_causal(tmp_path, "gemma3_text"))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=sizes | {"image_size": 32}, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    videos = scene(1, 1)
    head = generator_on(tmp_path, videos)
    examples = head.examples(questions_about(videos), videos)
    head(examples.batch(examples.steps(np.random.default_rng(0))[0])).backward()
    assert all((weight.grad is not None) == weight.requires_grad for weight in head.parameters())
    assert not all(weight.requires_grad for weight in head.parameters())


def test_a_text_opens_as_its_tokenizer_opens_it(tmp_path):
    videos = scene(1, 1)
    for name, opens in ("plain", False), ("opening", True):
        head = generator_on(make_causal(tmp_path / name, "llama", opens=opens), videos)
        [prompt] = head._prompts(questions_about(videos)[:1], videos)
        assert (prompt.context.items[0].tolist() == [head.story.segments["QUE"], 0]) == opens


@pytest.mark.parametrize(
    "model_type, settings",
    [
        ("bloom", {}),  # places tokens by their distance in the row
        ("mpt", {}),
        ("gemma4_text", {"vocab_size_per_layer_input": 600, "hidden_size_per_layer_input": 8}),  # takes only words
        ("mamba", {}),  # has no attention to mask
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 100, "num_layers": 2}),
    ],
    ids=str,
)
def test_a_causal_model_that_cannot_share_a_context_is_refused(tmp_path, model_type, settings):
    with pytest.raises(ReelError, match="cannot be computed exactly"):
        generator_on(make_causal(tmp_path, model_type, **STRONG, **settings), scene(1, 1))


@pytest.mark.parametrize("model_type", ["fnet", "convbert"])
def test_a_masked_model_that_reads_its_padding_is_refused(tmp_path, model_type):
    with pytest.raises(ReelError, match="cannot be computed exactly.*padding"):
        MaskedLanguageModel.from_pretrained(str(make_masked(tmp_path, model_type, **STRONG)))


def test_a_model_of_the_other_sort_is_sent_to_the_other_head(roberta, gpt2):
    with pytest.raises(ReelError, match="is for --head gpt2"):
        MaskedLanguageModel.from_pretrained(gpt2)
    with pytest.raises(ReelError, match="is for --head diffusion"):
        CausalLanguageModel.from_pretrained(roberta)


@pytest.mark.parametrize(
    "head, model_type, settings, precision",
    [
        ("diffusion", "distilbert", {}, "fp32"),
        ("diffusion", "deberta-v2", DEBERTA_V3, "bf16"),
        ("diffusion", "modernbert", {}, "bf16"),
        ("gpt2", "qwen2", {"tie_word_embeddings": True}, "bf16"),
    ],
    ids=str,
)
def test_a_run_learns_and_needs_its_language_model_no_more(toy, tmp_path, head, model_type, settings, precision):
    make = make_masked if head == "diffusion" else make_causal
    own = {"width": 32, "epochs": 8} if head == "diffusion" else {"epochs": 20, "questions_per_row": 2}
    options = FAST | own | {"language_model": make(tmp_path / "model", model_type, **settings), "precision": precision}
    run = train(head, out=tmp_path / "run", cache=toy.cache, settings=options)
    shutil.rmtree(tmp_path / "model")
    assert evaluate(run, cache=toy.cache, model_metrics=False)["accuracy"] >= 90
    assert run.settings.get("frozen_layers", 2) == 2  # all but the top one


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
        LOADERS[family](str(tmp_path / "model"))
    assert str(tmp_path / "model") in str(raised.value)


def test_a_models_own_code_is_not_run_or_offered(tmp_path, roberta, monkeypatch):
    folder = shutil.copytree(roberta, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    edit_json(folder / "config.json", model_type="own-roberta", auto_map={"AutoConfig": "own.Config"})
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    with pytest.raises(ReelError, match="custom code"):
        MaskedLanguageModel.from_pretrained(str(folder))
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "tokenizer.json"])
def test_a_full_disk_while_saving_the_architecture_is_a_message(tmp_path, roberta, name):
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "tokenizer" / name).symlink_to("/dev/full")
    with pytest.raises(ReelError, match="cannot write .*tokenizer: .*No space left"):
        MaskedLanguageModel.from_pretrained(roberta).save(tmp_path)

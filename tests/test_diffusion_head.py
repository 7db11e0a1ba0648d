from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny_backbones import clip_spec
from tiny_language import make_masked, make_roberta
from toy import FAST, make_toy, store, write_questions
from transformers import AutoModel

from reelqa.cache import FeatureCache, FeatureSpec
from reelqa.common.errors import ReelError
from reelqa.common.limits import MAX_QUESTION_CHARS
from reelqa.common.records import Question
from reelqa.train import evaluate, train
from reelqa.train.ablations import PAPERS
from reelqa.train.data.corpus import Corpus
from reelqa.train.data.vocabulary import count_answers
from reelqa.train.heads import TrainingStart
from reelqa.train.heads.diffusion.clip_text import ClipText
from reelqa.train.heads.diffusion.head import DiffusionHead
from reelqa.train.heads.language.masked import MaskedLanguageModel
from reelqa.train.heads.layers import Attention, BatchNorm

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
SMALL = {"default": {"width": 32, "epochs": 3}, "paper": {"epochs": 12}}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, clip_model):
    """Made-up features under the tiny CLIP's spec, so that its text tower is used."""
    folder = tmp_path_factory.mktemp("corpus")
    make_toy(folder / "data", folder / "cache", spec=clip_spec(clip_model))
    cache = FeatureCache(folder / "cache")
    return Corpus(cache, cache.manifest(), cache.manifest().dataset(), ["clip"])


def fresh(corpus, roberta, recipe, device="cpu", **changes):
    """An untrained head, its silent layers given random weights."""
    torch.manual_seed(0)
    options = SMALL[recipe] | {"language_model": roberta, "precision": "fp32", "blocks": 2} | changes
    config = DiffusionHead.recipes[recipe].updated(options)
    config = config.with_rows({"clip": 16})
    head = DiffusionHead.create(config, TrainingStart(corpus.usable("train"), corpus.videos, torch.device(device)))
    for name, weight in head.named_parameters():
        if not (name.startswith("backbone.") or weight.any()):
            torch.nn.init.normal_(weight, std=0.2)
    return head.eval()


def scores(head, questions, videos, **options):
    predictions = head.predict(questions, videos, **options)
    return np.array([[p for _, p in sorted(prediction.candidates)] for prediction in predictions]), predictions


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe, sampler", [("paper", "ddim"), ("paper", "ddpm"), ("default", "ddim")])
def test_a_question_gets_the_same_answer_alone_as_in_a_batch(corpus, roberta, recipe, sampler, device):
    head, questions = fresh(corpus, roberta, recipe, device, sampler=sampler), corpus.usable("val")[:8]
    together, predictions = scores(head, questions, corpus.videos)
    for question, expected, prediction in zip(questions, together, predictions, strict=True):
        alone, [own] = scores(head, [question], corpus.videos)
        assert own.answer == prediction.answer
        np.testing.assert_allclose(alone[0], expected, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", ["paper", "default"])
def test_in_bf16_probabilities_stay_within_three_hundredths(corpus, roberta, recipe, device):
    questions, answers = corpus.usable("val"), list(count_answers(corpus.usable("train")))
    exact, rough = (
        scores(
            fresh(corpus, roberta, recipe, device, precision=precision), questions, corpus.videos, candidates=answers
        )[0]
        for precision in ("fp32", "bf16")
    )
    assert 0 < np.abs(exact - rough).max() < 0.03


def test_stored_lower_layers_give_robertas_own_output(corpus, roberta):
    head = fresh(corpus, roberta, "default", blank_only=False)
    batch = head.examples(corpus.usable("val"), corpus.videos).batch([0, 1, 2])
    assert "lower" in batch and not batch["mask"].all()
    expected = AutoModel.from_pretrained(roberta)(batch["ids"], batch["mask"]).last_hidden_state
    torch.testing.assert_close(head.words(batch)[batch["mask"]], expected[batch["mask"]])


@pytest.mark.parametrize("model_type", ["roberta", "bert"])
def test_mixed_lengths_without_their_padding_give_the_librarys_output_and_gradients(tmp_path, model_type):
    folder = str(make_masked(tmp_path, model_type, initializer_range=0.3))
    model, ours = (
        AutoModel.from_pretrained(folder, add_pooling_layer=False),
        MaskedLanguageModel.from_pretrained(folder),
    )
    mask = torch.arange(20) < torch.linspace(3, 20, 70).round()[:, None]
    ids = torch.randint(5, 60, mask.shape, generator=torch.Generator().manual_seed(0)).where(mask, 1)
    expected = model(ids, mask).last_hidden_state[mask]
    positions = []
    ours.layers[0].register_forward_pre_hook(lambda _, inputs: positions.append(inputs[0][..., 0].numel()))
    found = ours(ids, mask)[mask]
    words_rounded_up = 13 * 64  # from 805
    assert positions == ([words_rounded_up] if model_type == "roberta" else [32 * 11, 32 * 19, 6 * 20])
    torch.testing.assert_close(found, expected)
    (found[:, 0].mean() + expected[:, 0].mean()).backward()
    gradients = [{name: weight.grad for name, weight in each.named_parameters()} for each in (ours.model, model)]
    torch.testing.assert_close(*gradients)


def test_batch_norm_is_torchs_and_a_batch_of_one_uses_the_running_statistics():
    ours, theirs, x = BatchNorm(4), torch.nn.BatchNorm1d(4), torch.randn(5, 4)
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(ours(x[:1]), theirs.eval()(x[:1]))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("positions, whole", [(66, False), (8300, True)])
def test_a_question_is_read_as_far_as_the_model_has_positions(corpus, tmp_path, positions, whole):
    head = fresh(corpus, str(make_roberta(tmp_path, max_position_embeddings=positions)), "default")
    asked = [corpus.usable("val")[0]._replace(text="what is it " * 22 + end) for end in ("red", "blue")]
    probabilities, predictions = scores(head, asked, corpus.videos)
    assert [prediction.shortened for prediction in predictions] == [not whole] * 2
    tokens, _ = head._tokens(asked)
    assert (tokens[0] != tokens[1]) == whole and np.isfinite(probabilities).all()
    [longest], [was_cut] = head._tokens([asked[0]._replace(text="\N{DOG}" * MAX_QUESTION_CHARS)])
    assert (len(longest), was_cut) == ((8005, False) if whole else (64, True))


@pytest.mark.parametrize("queries", [1, 3])
def test_attention_with_reused_keys_is_torchs(queries):
    ours, theirs = Attention(16, 4, 0.0), torch.nn.MultiheadAttention(16, 4, batch_first=True)
    theirs.in_proj_weight.data = torch.cat([ours.query.weight, ours.key_value.weight])
    theirs.in_proj_bias.data = torch.cat([ours.query.bias, ours.key_value.bias])
    theirs.out_proj.load_state_dict(ours.out.state_dict())
    x, source, mask = torch.randn(2, queries, 16), torch.randn(2, 5, 16), torch.arange(5) < torch.tensor([[5], [2]])
    expected, _ = theirs(x, source, source, key_padding_mask=~mask)
    torch.testing.assert_close(ours(x, ours.memory(source), mask), expected)


def test_text_embeddings_are_open_clips(clip_model):
    import open_clip

    texts = ["a photo of cat", "a", "a photo of " + "very " * 90 + "long", "a"]
    model = open_clip.create_model(f"local-dir:{clip_model}").eval()
    expected = model.encode_text(open_clip.tokenize(texts), normalize=True)
    torch.testing.assert_close(ClipText(clip_spec(clip_model))(texts, torch.device("cpu")), expected)


def test_every_ablation_of_the_paper_changes_the_model_and_trains_all_its_weights(corpus, roberta):
    rows = {str(changes): changes for group in PAPERS["diffans"][1].values() for changes in group.values()}
    usual, outcomes = replace(DiffusionHead.recipes["paper"], blocks=2), {}
    for changes in rows.values():
        head = fresh(corpus, roberta, "paper", **changes)
        loss = head(head.examples(corpus.usable("val"), corpus.videos).batch(range(8)))
        loss.backward()
        assert all(weight.grad is not None for weight in head.parameters()), changes
        outcomes[usual.updated(changes)] = (
            loss.item(),
            head.predict(corpus.usable("val")[:1], corpus.videos)[0].candidates[0],
        )
    assert len(set(outcomes.values())) == len(outcomes) > 20


def test_candidates_may_be_new_to_the_default_recipe_only(corpus, roberta):
    questions = corpus.usable("val")[:1]
    for candidates in ["Red", "blue"], ["red", "a zebra", "Mauve"]:
        [prediction] = fresh(corpus, roberta, "default").predict(questions, corpus.videos, candidates=candidates)
        assert sorted(text for text, _ in prediction.candidates) == sorted(candidates)
        assert sum(p for _, p in prediction.candidates) == pytest.approx(1)
    with pytest.raises(ReelError, match="a zebra: not among"):
        fresh(corpus, roberta, "paper").predict(questions, corpus.videos, candidates=["red", "a zebra"])


def test_the_trace_ends_at_the_answer(corpus, roberta):
    head, question = fresh(corpus, roberta, "paper"), corpus.usable("val")[0]
    trace, [prediction] = head.explain(question, corpus.videos), head.predict([question], corpus.videos)
    assert len(trace.probabilities) == 51
    assert (trace.answers[0], trace.probabilities[-1][0]) == pytest.approx(prediction.candidates[0])


def test_the_vocabulary_breaks_ties_whatever_the_order():
    questions = [Question("", "train", "", "", answer) for answer in ["b", "Z", "a", "z ", "c"]]
    assert list(count_answers(questions, 3)) == list(count_answers(questions[::-1], 3)) == ["z", "a", "b"]


def test_only_the_default_recipe_sees_frame_order(tmp_path, roberta):
    """Each clip comes forwards and backwards, and drifts only a little beside its content."""
    random, features, root = np.random.default_rng(0), {}, tmp_path / "data"
    root.mkdir()
    drift = np.linspace(-0.2, 0.2, 16)[:, None] * random.normal(size=32)
    for split, count in ("train", 60), ("val", 8), ("test", 20):
        rows = []
        for number in range(count):
            clip = random.normal(size=32) + drift + 0.1 * random.normal(size=(16, 32))
            for answer, values in ("left", clip), ("right", clip[::-1]):
                features[video := f"{split}{number}{answer}"] = values
                (root / f"{video}.mp4").write_text(video)
                rows.append((video, "where does it end", answer))
        write_questions(root / f"{split}.csv", rows)
    store(root, None, "order", FeatureSpec(kind="clip", dim=32, settings={}), features)
    accuracy = {}
    for recipe, size in ("default", 4), ("paper", 16):
        settings = FAST | SMALL[recipe] | {"language_model": roberta, "epochs": 6, "batch_size": size}
        accuracy[recipe] = evaluate(train(out=tmp_path / recipe, recipe=recipe, settings=settings))["accuracy"]
    assert accuracy["default"] >= 95 and accuracy["paper"] == 50


@pytest.mark.parametrize("head, recipe", [("diffusion", "paper"), ("diffusion", "default"), ("classifier", "paper")])
def test_it_learns_from_the_video(toy, roberta, tmp_path, head, recipe):
    settings = FAST | SMALL[recipe] | {"language_model": roberta, "epochs": 25 if recipe == "paper" else 8}
    metrics = evaluate(
        train(head, out=tmp_path / "run", cache=toy.cache, recipe=recipe, settings=settings), cache=toy.cache
    )
    assert metrics["accuracy"] >= 90 and metrics["baselines"]["commonest answer of the type"] < 35
    assert ("estimates" in metrics) == (head == "diffusion")


def test_the_blind_baseline_sees_nothing(toy, roberta, tmp_path):
    settings = FAST | SMALL["default"] | {"language_model": roberta, "blind": True}
    assert evaluate(train(out=tmp_path / "run", cache=toy.cache, settings=settings), cache=toy.cache)["accuracy"] < 35

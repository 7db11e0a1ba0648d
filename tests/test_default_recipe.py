"""What the default recipe has beside the paper's: the blank's own path, RoBERTa's words, and settings by the data."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tiny_backbones import clip_spec
from tiny_language import make_masked, make_roberta
from toy import FAST, make_toy, store, write_questions
from transformers import AutoModelForMaskedLM

from reelqa.cache import FeatureSpec, Rows
from reelqa.common.errors import ReelError
from reelqa.common.records import Question
from reelqa.train import Run, evaluate, train
from reelqa.train.data.videos import Videos
from reelqa.train.data.vocabulary import words_by_video
from reelqa.train.heads import HEADS, TrainingStart
from reelqa.train.heads.diffusion.head import DiffusionHead
from reelqa.train.heads.language.masked import MaskedLanguageModel
from reelqa.train.migration import EARLIER_DEFAULT_RECIPE

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
STEPS = np.arange(16)
VIDEOS = Videos(
    {},
    {"clip": FeatureSpec(kind="clip", dim=8, settings={})},
    {"clip": lambda video: Rows(np.random.default_rng(int(video)).normal(size=(16, 8)).astype("f2"), STEPS, STEPS)},
)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """With the usual small weights and zero biases, wrong arithmetic would give nearly the same numbers."""
    folder = tmp_path_factory.mktemp("deep")
    make_roberta(folder, auto_class=AutoModelForMaskedLM, num_hidden_layers=4, initializer_range=0.3)
    model = AutoModelForMaskedLM.from_pretrained(folder)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(folder)
    return str(folder)


def questions_of(*rows):
    return [Question(str(number), "train", str(video), *rest) for number, (video, *rest) in enumerate(rows)]


def settled(questions, model, **given):
    config = DiffusionHead.recipes["default"].updated({"language_model": str(model), **given})
    config = config.for_dataset(SimpleNamespace(questions=questions), given)
    config = DiffusionHead.sized(config, questions, VIDEOS, given)
    return config.for_language(MaskedLanguageModel.from_pretrained(str(model)), len(questions), given)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tuned", [1, 3])
def test_the_blank_alone_gets_the_state_and_gradients_of_transformers_layers(deep, tuned, device):
    """There, the blank is one more token at the end, which none attends to."""
    theirs = AutoModelForMaskedLM.from_pretrained(deep, attn_implementation="eager").roberta.to(device)
    ours = MaskedLanguageModel.from_pretrained(deep).to(device)
    ours.freeze(4 - tuned)
    ours.model.freeze_all_but_attention()
    texts, blanks = [(0, 9, 4, 2), (0, 7, 8, 30, 31, 4, 12, 2), (0, 4, 2)], [2, 5, 1]
    expected = []
    for text, place in zip(texts, blanks, strict=True):
        states = theirs(torch.tensor([text], device=device), output_hidden_states=True).hidden_states
        words = states[4 - tuned].detach()
        blank, hidden = words[:, place], torch.tensor([[[[0.0] * len(text) + [-1e9]]]], device=device)
        for layer in theirs.encoder.layer[4 - tuned :]:
            blank = layer(torch.cat([words, blank[:, None]], 1), hidden)[:, -1]
        if tuned == 1:
            torch.testing.assert_close(blank, states[-1][:, place], atol=1e-4, rtol=0)
        expected.append(blank)

    ids, mask = (tensor.to(device) for tensor in ours.padded(texts))
    found = ours.advance_blanks(ids, mask, None, torch.tensor(blanks, device=device))[range(3), blanks]
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=0)
    (found[:, 0].sum() + torch.cat(expected)[:, 0].sum()).backward()
    gradients = {name: weight.grad for name, weight in ours.model.named_parameters() if weight.requires_grad}
    assert len(gradients) == 9 * tuned
    torch.testing.assert_close(
        gradients, {name: theirs.get_parameter(name).grad for name in gradients}, atol=1e-3, rtol=1e-3
    )


def test_before_training_the_prior_is_robertas_own_logit_less_its_mean(deep):
    texts = ["what is it", "Who says hello?", "where is the red circle at the end"]
    questions = questions_of(*zip(range(3), texts, ["red", "Anna is", "blue"], strict=True))
    config = settled(questions, deep, mentions=False, language_prior=0.5, precision="fp32")
    head = DiffusionHead.create(config, TrainingStart(questions, VIDEOS, torch.device("cpu"))).eval()
    assert head.vocabulary == ["anna is", "blue", "red"]
    logits = head.logits(head.examples(questions, VIDEOS).batch(range(3))) - head.network.log_prior

    model, tokenizer = AutoModelForMaskedLM.from_pretrained(deep), head.backbone.tokenizer
    inputs = tokenizer([f"{text.lower().rstrip('?')}?<mask>." for text in texts], padding=True, return_tensors="pt")
    theirs = model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id]
    theirs = theirs[:, tokenizer.convert_tokens_to_ids(["Ġblue", "Ġred"])]
    torch.testing.assert_close(logits[:, 1:], 0.5 * (theirs - theirs.mean(0)), atol=1e-4, rtol=0)
    assert logits[:, 1:].abs().max() > 0.05 and not logits[:, 0].any()  # two tokens cannot fill one blank


def test_a_videos_words_are_its_answers_and_those_that_its_questions_name():
    answers = ["man", "dog", "ice cream", "run", "cat"]
    questions = questions_of((1, "Who feeds the Dog ice cream?", "man"), (1, "what runs", "Dog."), (2, "who", "cat"))
    assert words_by_video(questions, answers, 9) == {("1",): [1, 0, 2], ("2",): [4]}
    assert words_by_video(questions, answers, 1) == {("1",): [1], ("2",): [4]}


@pytest.mark.parametrize("lone, epochs", [(0, 6), (3, 6), (4, 4), (17, 3), (34, 2), (100, 2)])
def test_the_more_answers_have_only_one_video_the_fewer_the_epochs(roberta, lone, epochs):
    rows = [(0, "what", "zebra")] * lone + [(video, "what", "dog") for video in range(1, 101 - lone)]
    assert settled(questions_of(*rows), roberta).epochs == epochs
    assert settled(questions_of(*rows), roberta, epochs=6).epochs == 6


def test_layers_follow_the_size_and_the_form_and_a_users_choice_is_of_whole_layers(deep):
    def tuning(questions, **given):
        config = settled(questions, deep, **given)
        again = config.for_language(MaskedLanguageModel.from_pretrained(deep), len(questions), ())
        assert again == config  # as when the run is resumed
        return config.frozen_layers, config.blank_only, config.language_rate

    few, many = (questions_of(*((number % 9, "what", "dog") for number in range(count))) for count in (50, 20_000))
    assert tuning(few) == tuning(few, frozen_layers=-1) == (3, True, 0.2 * 4 / 128)
    assert tuning(few, blank_rate=0.2) == (3, True, 0.2)
    assert tuning(many) == (1, True, 0.2)
    assert tuning(many, frozen_layers=2) == (2, False, 0.03)
    assert tuning(many, frozen_layers=2, blank_only=True) == (2, True, 0.2)
    assert tuning(many, backbone_rate=0.1) == (3, False, 0.1)
    assert tuning(many, cloze=False) == (3, False, 0.03)
    assert tuning([question._replace(options=("dog", "cat")) for question in many]) == (3, False, 0.03)


@pytest.mark.parametrize(
    "model_type, given, lost, need",
    [
        ("bert", {}, "blank_only", "a RoBERTa"),
        ("bert", {}, "language_prior", "a RoBERTa"),
        ("roberta", {}, "language_prior", "lm_head"),
        ("roberta", {"cloze": False}, "full_stop", "cloze=true"),
    ],
)
def test_a_part_that_lacks_what_it_needs_is_off_or_refused(tmp_path, model_type, given, lost, need):
    model, questions = make_masked(tmp_path, model_type), questions_of((1, "what", "dog"))
    assert not getattr(settled(questions, model, **given), lost)
    with pytest.raises(ReelError, match=f"{lost}=.* needs .*{need}"):
        settled(questions, model, **given, **{lost: getattr(DiffusionHead.recipes["default"], lost)})


def test_a_new_candidate_is_scored_as_the_same_word_of_the_vocabulary_would_be(deep, clip_model):
    spec = clip_spec(clip_model)
    rows = Rows(np.random.default_rng(0).normal(size=(16, spec.dim)).astype("f2"), STEPS, STEPS)
    videos = Videos({}, {"clip": spec}, {"clip": lambda _: rows})
    questions = questions_of((1, "what is it", "red"), (2, "who is it", "blue"), (3, "where", "green"))
    config = replace(DiffusionHead.recipes["default"], language_model=deep, precision="fp32", denoiser=False)
    head = DiffusionHead.create(config.with_rows({"clip": 16}), TrainingStart(questions, videos, torch.device("cpu")))
    torch.nn.init.normal_(head.network.word_terms.to_word.weight, std=0.2)

    def odds(*others):
        found = dict(head.predict(questions[:1], videos, candidates=["red", "blue", *others])[0].candidates)
        return found["red"] / found["blue"]

    assert odds("a zebra") == pytest.approx(odds(), rel=1e-4) and abs(np.log(odds())) > 0.05


def test_it_finds_the_two_frames_that_a_question_is_about(tmp_path, roberta):
    """Eight things have two frames each, anywhere, and each a colour. The frames' mean does not say which has which."""
    things = ["circle", "square", "triangle", "shape", "Anna", "Hun", "start", "end"]
    colours = ["red", "green", "blue", "yellow", "happy", "sad", "angry", "calm"]
    random, features, root = np.random.default_rng(0), {}, tmp_path / "data"
    thing_vectors, colour_vectors = random.normal(size=(2, 8, 64))
    root.mkdir()
    for split, count in ("train", 200), ("val", 10), ("test", 40):
        rows = []
        for video in (f"{split}{number}" for number in range(count)):
            colour_of, shown = random.integers(8, size=8), random.permutation(16) % 8
            scenery = random.normal(size=64) + 0.5 * random.normal(size=(16, 64))
            features[video] = scenery + thing_vectors[shown] + colour_vectors[colour_of[shown]]
            (root / f"{video}.mp4").write_text(video)
            rows += [(video, f"what colour is the {thing}", colours[colour_of[n]]) for n, thing in enumerate(things)]
        write_questions(root / f"{split}.csv", rows)
    store(root, None, "things", FeatureSpec(kind="clip", dim=64, settings={}), features)

    def accuracy(name, **changes):
        return evaluate(train(out=tmp_path / name, settings={"language_model": roberta, "width": 128, **changes}))

    assert accuracy("default")["accuracy"] >= 90
    assert accuracy("mean", frame_attention=False)["accuracy"] < 40


@pytest.mark.parametrize("head", ["diffusion", "mine"])
def test_a_run_from_before_these_settings_resumes_and_starts_others_as_it_was(tmp_path, roberta, clip_model, head):
    make_toy(tmp_path / "data", None, spec=clip_spec(clip_model))
    HEADS.register("mine")(type("Mine", (DiffusionHead,), {}))
    earlier = FAST | EARLIER_DEFAULT_RECIPE | {"language_model": roberta, "width": 32, "epochs": 1}
    whole = train(head, out=tmp_path / "whole", settings=earlier)
    folder = shutil.copytree(whole.folder, tmp_path / "earlier")
    record = json.loads((folder / "run.json").read_text())
    record["settings"] = {name: v for name, v in record["settings"].items() if name not in EARLIER_DEFAULT_RECIPE}
    (folder / "run.json").write_text(json.dumps(record))
    assert Run.open(folder).settings == record["settings"]  # of which digests were made

    later = train(out=tmp_path / "later", from_run=folder, settings={"epochs": 1, "precision": "fp32"})
    assert later.history[0]["val"] == whole.history[0]["val"]
    assert (later.config.blank_only, later.config.language_rate) == (False, 0.03)

    (folder / "run.json").write_text(json.dumps(record | {"history": None}))
    train(out=folder, resume=True)
    torch.testing.assert_close(*(load_file(run / "model.safetensors") for run in (folder, whole.folder)))


def test_from_keeps_the_blanks_path_or_refuses(toy, deep, tmp_path):
    def begun(name, origin=None, **settings):
        return train(out=tmp_path / name, cache=toy.cache, from_run=origin, settings=FAST | {"epochs": 1} | settings)

    first = begun("first", language_model=deep, width=32, frozen_layers=1, blank_only=True)
    later = begun("later", first, frozen_layers=1)
    assert later.config.blank_only and later.history[0]["val"] == first.history[0]["val"]
    for name, value in ("frozen_layers", 4), ("similarity_start", 5), ("backbone_rate", 0.5):
        with pytest.raises(ReelError, match=f"{name}.*leave it out"):
            begun("refused", first, **{name: value})
    assert begun("whole", first, frozen_layers=0, blank_only=False).config.frozen_layers == 0
    with pytest.raises(ReelError, match="similarity_start=5.0 would have no effect"):
        begun("refused", language_model=deep, similarity_start=5)


@pytest.mark.parametrize("answers, is_kept", [(("red", "blue", "zebra"), True), (("red", "cat", "zebra"), False)])
def test_from_chooses_frames_anew_for_mostly_new_answers(roberta, answers, is_kept):
    def start(*answers):
        return TrainingStart(questions_of(*((1, "what", answer) for answer in answers)), VIDEOS, torch.device("cpu"))

    config = settled(start("red", "blue").questions, roberta)
    earlier = DiffusionHead.create(config, start("red", "blue"))
    for weight in earlier.network.readers.parameters():
        torch.nn.init.ones_(weight)
    reader = DiffusionHead.continued(config, start(*answers), earlier).network.readers["clip"]
    assert reader.query.weight.any() == reader.query.bias.any() == is_kept
    assert reader.position.weight.any() == is_kept and (reader.project.weight == 1).all()


def test_loading_the_prior_costs_a_run_none_of_its_random_numbers(deep):
    language, state = MaskedLanguageModel.from_pretrained(deep), torch.get_rng_state()
    assert language.predictor_weights and torch.equal(torch.get_rng_state(), state)


def test_before_training_the_second_loss_is_that_of_the_words_frequencies(roberta):
    """Two videos have "red", and one each "blue" and "green". Each count gets a half more."""
    questions = questions_of((1, "is it blue", "red"), (1, "what", "blue"), (2, "what", "red"), (3, "what", "green"))
    config = settled(questions, roberta, video_words=2, precision="fp32")
    head = DiffusionHead.create(config, TrainingStart(questions, VIDEOS, torch.device("cpu")))
    batches, red, other = head.examples(questions, VIDEOS), -np.log(2.5 / 5.5), -np.log(1.5 / 5.5)
    losses = [head.network.side_loss(batches.batch([item])).item() for item in range(4)]
    assert losses == pytest.approx([red + other, red + other, 2 * red, 2 * other])

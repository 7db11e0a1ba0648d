from dataclasses import replace
from enum import IntEnum

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toy import FAST
from transformers import GPT2LMHeadModel

from reelqa.cache import FeatureSpec, Rows
from reelqa.common.errors import ReelError
from reelqa.common.records import Box, Clip, Person, Question, Subtitle
from reelqa.train import evaluate, train
from reelqa.train.data.videos import Videos
from reelqa.train.heads import TrainingStart
from reelqa.train.heads.generator.config import GeneratorConfig
from reelqa.train.heads.generator.decoding import nucleus
from reelqa.train.heads.generator.head import GeneratorHead
from reelqa.train.heads.generator.story import SEGMENTS, build_context

Segment = IntEnum("Segment", SEGMENTS, start=0)
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
TEXTS = ["who is it ?", "how does Anna feel at the end ?", "what", "what does Hun say first ?", "which colour is shown"]


def scene(shots, frames, lines=1):
    """Shots of `frames` frames, with two people in each frame, of whom only the first has a box."""
    clips, rows = {}, {"i3d": {}, "boxes": {}}
    for shot in range(shots):
        random, name = np.random.default_rng(shot), f"shot{shot}"
        people = []
        for frame in range(frames):
            people += [Person(frame / 3, "Anna", "say", "happy", Box(0, 0, 9, 9)), Person(frame / 3, "Hun", "", "sad")]
        spoken = [Subtitle(shot * 10 + line, shot * 10 + line + 1, "Anna", "hello goodbye") for line in range(lines)]
        clips[name] = Clip(name, name, tuple(people), tuple(spoken))
        steps = np.arange(frames)
        rows["i3d"][name] = Rows(random.normal(size=(frames, 8)).astype("f2"), steps, np.float32(steps / 3))
        rows["boxes"][name] = Rows(random.normal(size=(frames, 6)).astype("f2"), 2 * steps, np.float32(steps / 3))
    specs = {
        kind: FeatureSpec(kind=kind, dim=dim, settings={}, per_person=kind == "boxes")
        for kind, dim in (("i3d", 8), ("boxes", 6))
    }
    return Videos(clips, specs, {kind: by_clip.__getitem__ for kind, by_clip in rows.items()})


def story(inputs):
    return GeneratorConfig(inputs=inputs).story


def encode(text):
    return [len(word) for word in text.split()]


def segments(context):
    return " ".join(Segment(number).name for number in context.items[:, 0])


def make_head(gpt2, videos, questions, device="cpu", **changes):
    torch.manual_seed(0)
    config = GeneratorConfig(language_model=gpt2, inputs="S,M,V,B", answer_tokens=6, precision="fp32").updated(changes)
    head = GeneratorHead.create(config, TrainingStart(questions, videos, torch.device(device))).eval()
    with torch.no_grad():  # fresh weights would only ever repeat their input, and never end
        for weight in head.backbone.model.transformer.h.parameters():
            weight.mul_(12 if weight.ndim > 1 else 1)
        for weight in head.backbone.model.transformer.wte.weight, *head.embedder.parameters():
            weight.mul_(12)
        head.backbone.model.transformer.ln_f.bias.copy_(head.backbone.model.transformer.wte.weight[0] * 0.4)
    return head


def questions_about(videos):
    names = list(videos.clips)
    return [
        Question(str(n), "val", "scene", text, "she is happy", shots=tuple(names[: n % len(names) + 1]))
        for n, text in enumerate(TEXTS * 2)
    ]


def test_the_sequence_is_the_papers():
    context = build_context(scene(1, 2), ["shot0"], story("S,M,V,B"), 100, encode)
    assert segments(context) == "V BBF PER BEH EMO PER EMO " * 2 + "SPK SCR SCR"
    assert not context.shortened
    assert segments(build_context(scene(1, 2), ["shot0"], story("B"), 100, encode)) == "BBF BBF"
    assert segments(build_context(scene(1, 2), ["shot0"], story("S"), 100, encode)) == "SPK SCR SCR"


def test_the_length_rule_merges_then_thins_then_trims():
    def cut(room, lines=1):
        return build_context(scene(1, 9, lines), ["shot0"], story("S,M,V"), room, encode)

    assert segments(cut(17)) == "V PER BEH EMO PER EMO" + " V" * 8 + " SPK SCR SCR"
    thinned = cut(11).items
    assert thinned[thinned[:, 0] == Segment.V, 1].tolist() == [0, 4, 8]
    assert segments(cut(11)).endswith("SPK SCR SCR")
    assert segments(cut(24, lines=9)) == "V PER BEH EMO PER EMO" + " SPK SCR SCR" * 6


def test_a_line_that_spans_shots_counts_once():
    videos = scene(2, 1)
    videos.clips["shot1"] = videos.clips["shot1"]._replace(subtitles=videos.clips["shot0"].subtitles)
    assert segments(build_context(videos, ["shot0", "shot1"], story("S"), 99, encode)) == "SPK SCR SCR"


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 4), st.integers(1, 20), st.integers(0, 9), st.integers(0, 200))
def test_a_context_always_fits_and_keeps_its_order(shots, frames, lines, room):
    videos = scene(shots, frames, lines)
    context = build_context(videos, list(videos.clips), story("S,M,V,B"), room, encode)
    assert len(context.items) <= room
    assert context.shortened == (shots * (frames * 7 + lines * 3) > room)
    assert (np.diff(context.items[context.items[:, 0] == Segment.V, 1]) > 0).all()


@pytest.mark.parametrize("device", DEVICES)
def test_sharing_a_row_gives_the_loss_of_plain_gpt2_one_question_at_a_time(gpt2, device):
    videos = scene(2, 2)
    questions = questions_about(videos)
    head = make_head(gpt2, videos, questions, device)
    examples = head.examples(questions, videos)
    [step] = examples.steps(np.random.default_rng(0))
    assert max(map(len, step)) == 4
    reference, expected = plain_gpt2(head), 0
    for prompt in examples.prompts:
        embedded = plain_inputs(head, videos, prompt, [0, *prompt.target])
        labels = torch.tensor([[-100] * (embedded.shape[1] - len(prompt.target)) + prompt.target], device=device)
        expected += reference(inputs_embeds=embedded, labels=labels).loss.item() * len(prompt.target)
    assert head(head.upload(examples.batch(step))).item() == pytest.approx(expected, rel=1e-5)


def test_padding_to_few_shapes_leaves_the_loss_as_it_is(gpt2):
    videos = scene(2, 2)
    head = make_head(gpt2, videos, questions_about(videos))
    examples = head.examples(questions_about(videos), videos)
    [step] = examples.steps(np.random.default_rng(0))
    padded = replace(examples, few_shapes=True).batch(step)
    assert head(padded).item() == pytest.approx(head(examples.batch(step)).item(), rel=1e-5)


def plain_gpt2(head):
    model = GPT2LMHeadModel(head.backbone.model.config).eval().to(head.device)
    model.transformer.load_state_dict(head.backbone.model.transformer.state_dict())
    return model


def plain_inputs(head, videos, prompt, answer):
    """[1, L, D], built position by position."""
    items = [*prompt.context.items.tolist(), *((Segment.QUE, t) for t in prompt.question)]
    vectors = []
    for segment, value in items + [(Segment.ANS, token) for token in answer]:
        if kind := {Segment.V: "i3d", Segment.BBF: "boxes"}.get(segment):
            row = torch.tensor(videos.values(kind, prompt.clip_ids)[value], device=head.device)
            vector = head.embedder.project[kind](head.embedder.standardise[kind](row))
        else:
            vector = head.backbone.embed(torch.tensor(value, device=head.device))
        vectors.append(vector + head.embedder.segments.weight[segment])
    return torch.stack(vectors)[None].detach()


@pytest.mark.parametrize("decoding, beams", [("greedy", 1), ("beam", 5)])
def test_decoding_agrees_with_transformers(gpt2, decoding, beams):
    videos = scene(3, 2)
    questions = questions_about(videos)
    head = make_head(gpt2, videos, questions)
    head.embedder.segments.weight.data[Segment.ANS] = 0  # `generate` adds no segment to what it writes
    options = {"num_beams": beams, "max_new_tokens": 6, "pad_token_id": 0} | (
        {"length_penalty": 0.0} if beams > 1 else {}
    )
    reference, expected = plain_gpt2(head), []
    for prompt in head._prompts(questions, videos):
        [ids] = reference.generate(inputs_embeds=plain_inputs(head, videos, prompt, [0]), **options)
        expected.append(head.tokenizer.decode(ids, skip_special_tokens=True).strip())
    assert [p.answer for p in head.predict(questions, videos, decoding)] == expected
    assert len(set(expected)) > 3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("decoding", ["greedy", "beam", "nucleus"])
def test_batched_generation_equals_one_at_a_time(gpt2, decoding, device):
    videos = scene(3, 2)
    questions = questions_about(videos)
    head = make_head(gpt2, videos, questions, device)
    for question, together in zip(questions, head.predict(questions, videos, decoding), strict=True):
        [alone] = head.predict([question], videos, decoding)
        assert [c.answer for c in alone.candidates] == [c.answer for c in together.candidates]
        assert alone.candidates[0].probability == pytest.approx(together.candidates[0].probability, rel=1e-3)


def test_nucleus_draws_in_proportion_within_the_nucleus():
    chances = (torch.arange(1000)[:, None] + 0.5) / 1000
    drawn = nucleus(torch.tensor([0.05, 0.6, 0.15, 0.2]).log().expand(1000, -1), 0.7, chances)
    assert torch.bincount(drawn[:, 0], minlength=4).tolist() == [0, 750, 0, 250]


def test_a_five_minute_scene_trains_and_generates(gpt2):
    videos = scene(100, 9, lines=2)  # 900 frames at 3 a second
    questions = [Question("1", "train", "scene", "who is it ?", "hello " * 100, shots=tuple(videos.clips))]
    head = make_head(gpt2, videos, questions, answer_tokens=32)
    examples = head.examples(questions, videos)
    batch = examples.batch(examples.steps(np.random.default_rng(0))[0])
    assert 900 < batch["positions"].max() < 1024
    assert head(batch).isfinite()
    assert head.predict(questions, videos, "beam")[0].shortened
    short = head.examples([questions[0]._replace(answer="it")], videos)
    assert np.array_equal(short.prompts[0].context.items, examples.prompts[0].context.items)


def test_special_tokens_in_a_question_stay_text(gpt2):
    videos = scene(1, 1)
    questions = [Question("1", "val", "shot0", "who <|endoftext|> is it")]
    head = make_head(gpt2, videos, questions)
    assert head.tokenizer.eos_token_id not in head._prompts(questions, videos)[0].question
    head.config = replace(head.config, max_positions=12)
    with pytest.raises(ReelError, match="the limit is 6"):
        head.predict(questions, videos)


def test_it_learns_from_clip_rows_and_not_without_them(toy, gpt2, tmp_path):
    options = FAST | {"language_model": gpt2, "epochs": 30, "questions_per_row": 2}
    seeing = train("gpt2", out=tmp_path / "seeing", cache=toy.cache, settings=options)
    assert seeing.settings["inputs"] == "C"
    metrics = evaluate(seeing, cache=toy.cache, decoding="beam", model_metrics=False)
    assert metrics["accuracy"] > 90 and metrics["bleu1"] > 90
    blind = train("gpt2", out=tmp_path / "blind", cache=toy.cache, settings=options | {"blind": True, "epochs": 8})
    assert evaluate(blind, cache=toy.cache, model_metrics=False)["accuracy"] < 35


@pytest.mark.parametrize(
    "inputs, message", [("S", "needs subtitles"), ("B", "no boxes features"), ("X", "unknown inp")]
)
def test_inputs_that_a_set_lacks_are_refused(toy, inputs, message):
    with pytest.raises(ReelError, match=message):
        train("gpt2", cache=toy.cache, settings={"inputs": inputs})

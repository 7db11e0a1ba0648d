"""Each frame's evidence: against a head whose arithmetic is known, and in trained heads of each sort."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from test_multiple_choice import make_set
from toy import COLOURS, FAST
from videos import write_video

from reelqa.cache import FeatureSpec, Rows
from reelqa.common.records import Clip, Question
from reelqa.extract import sample_frames
from reelqa.infer import Answerer
from reelqa.infer.plot import plot_trace
from reelqa.train import train
from reelqa.train.data.videos import Videos
from reelqa.train.heads.base import Candidate, Head, Prediction
from reelqa.train.heads.config import LoopConfig
from reelqa.train.heads.evidence import frame_evidence

QUESTION = Question("", "", "v", "what is it")
HALVES = np.repeat([1.0, 0.0], 8)


class Known(Head):
    """Its log-odds of "dog" are a given function of the rows."""

    config, vocabulary = LoopConfig(), ["dog", "cat"]
    create = restore = save = examples = forward = None

    def __init__(self, function):
        super().__init__()
        self.function = function

    def predict(self, questions, videos, decoding=None, candidates=()):
        rows = ([videos.values(kind, q.clip_ids)[:, 0].astype(float) for kind in videos.specs] for q in questions)
        odds = (torch.tensor([self.function(*own), 0]).float().softmax(0).tolist() for own in rows)
        return [Prediction(list(map(Candidate, self.vocabulary, own, strict=True))) for own in odds]


def videos_of(**kinds):
    """Each kind is its rows' values and times."""
    specs = {kind: FeatureSpec(kind=kind, dim=1, settings={}) for kind in kinds}
    rows = {
        kind: {"v": Rows(np.array(values, np.float16)[:, None], np.arange(len(values)), np.array(times))}.get
        for kind, (values, times) in kinds.items()
    }
    return Videos({"v": Clip("v", "v")}, specs, rows)


def evidence(function, values, answer="dog"):
    return frame_evidence(Known(function), QUESTION, videos_of(clip=(values, range(len(values)))), answer)


def test_a_linear_heads_terms_come_out_exactly_even_at_certainty():
    values, weights = np.arange(16) % 5 / 4, np.linspace(-1, 2, 16)
    terms = weights * (values - values.mean())
    assert evidence(lambda rows: 25 + weights @ rows, values) == pytest.approx(terms, abs=1e-3)
    assert evidence(lambda rows: weights @ rows, values, "Cat.") == pytest.approx(-terms, abs=1e-3)


def test_frames_that_are_not_read_get_nothing_and_twins_share():
    assert evidence(lambda rows: rows[0], HALVES) == pytest.approx([0.5] + [0] * 15, abs=1e-5)
    for values in HALVES, HALVES[::-1]:  # leaving out any one frame changes nothing here
        assert (np.array(evidence(np.max, values)) > 0.2).tolist() == (values > 0).tolist()
    assert evidence(np.sum, np.ones(16) / 4) == [0] * 16


def test_there_is_none_where_a_head_does_not_list_the_answer():
    class Terse(Known):
        def predict(self, *arguments):
            return [Prediction([max(made.candidates, key=lambda c: c[1])]) for made in super().predict(*arguments)]

    videos = videos_of(clip=(HALVES, range(16)))
    assert frame_evidence(Terse(lambda rows: rows[0] - 0.75), QUESTION, videos, "dog") is None
    assert frame_evidence(Terse(lambda rows: rows[0] + 1), QUESTION, videos, "dog")[0] == pytest.approx(0.5, abs=1e-4)


def test_a_frame_stands_for_the_rows_nearest_to_it_and_for_its_repeats():
    short = videos_of(clip=([1, 0, 0, 0], [0, 1, 2, 2]), i3d=([0, 0, 0, 1, 1], [0, 0.6, 1.2, 1.8, 2.4]))
    assert frame_evidence(Known(lambda clip, i3d: clip.sum()), QUESTION, short, "dog") == pytest.approx(
        [0.75, -0.25, -0.5], abs=1e-3
    )
    assert frame_evidence(Known(lambda clip, i3d: i3d.sum()), QUESTION, short, "dog") == pytest.approx(
        [-0.4, -0.8, 1.2], abs=1e-3
    )
    assert np.argmax(evidence(np.sum, np.eye(46)[31])) == 10


def colours_shown(first, last, chance):
    for colour in COLOURS:
        yield f"is it {colour}", "yes" if colour in (first, last) else "no"
    yield "what colour is it at the start", first
    yield "what colour is it at the end", last


@pytest.fixture(scope="module")
def trained(tmp_path_factory, roberta, gpt2):
    folder = tmp_path_factory.mktemp("evidence")
    store = make_set(folder, ["answer"], colours_shown)
    small = FAST | {"language_model": roberta, "epochs": 6, "precision": "auto"}
    no_dropout = {"question_dropout": 0, "video_dropout": 0, "output_dropout": 0}
    kinds = {
        "default": {"settings": small | no_dropout | {"width": 32, "epochs": 20}},
        "gpt2": {"settings": small | {"language_model": gpt2, "epochs": 8, "answer_tokens": 3}, "head": "gpt2"},
    }
    return cache(lambda kind: Answerer.load(train(out=folder / kind, cache=store, **kinds[kind]), "cpu", store))


@pytest.mark.parametrize("kind", ["default", "gpt2"])
@pytest.mark.parametrize("options", [(), COLOURS])
def test_an_answer_rests_on_the_half_that_shows_it(trained, kind, options):
    answerer, asked = trained(kind), {"start": (COLOURS[0], 1), "end": (COLOURS[1], -1)}
    for side, (colour, sign) in asked.items():
        answer = answerer.ask("test0", f"what colour is it at the {side}", candidates=options)
        found = answerer.explain("test0", replace(answer, answer=colour), options)
        assert sign * sum(found.evidence[:8]) > 0 > sign * sum(found.evidence[8:]), found.evidence
    assert answerer.head.config.precision == "auto"


def test_the_generators_odds_are_those_of_the_answer_that_it_wrote(trained):
    head, (videos, blank, _) = trained("gpt2").head, trained("gpt2")._cached("test0", None)
    question = blank._replace(text="what colour is it at the end")
    with head.in_fp32():
        [(answer, probability)] = head.predict([question], videos)[0].candidates
        assert head.log_odds([question], videos, answer) == pytest.approx(
            [math.log(probability / (1 - probability))], abs=1e-3
        )


def test_the_plot_has_the_answers_one_confidence(trained):
    answerer = trained("default")
    answer = answerer.ask_many("test0", ["is it red", "$x^$ \\frac " * 40])[1]
    found = answerer.explain("test0", answer)
    assert list(zip(found.answers, found.probabilities[-1], strict=True))[:5] == answer.candidates
    figure = plot_trace(answer.question, found, None)
    figure.draw_without_rendering()
    legend = figure.axes[-1].get_legend().get_texts()[0].get_text()
    assert legend == f"{answer.answer}  {answer.confidence:.0%}" and f"{answer.confidence:.0%}" in figure.get_suptitle()
    assert figure.texts[0].get_window_extent().width < figure.bbox.width


def test_a_real_dog_rests_on_the_dogs_frames_in_either_half(real_data, tmp_path):
    from reelqa.cache import FeatureCache
    from reelqa.cache.exchange import import_features

    folder = real_data / "msrvtt-1760"
    import_features(FeatureCache(), folder / "clip-b32.npz", "msrvtt", folder, clip_model="ViT-B-32")
    answerer = Answerer.load(train(out=tmp_path / "run", settings={"epochs": 1, "frozen_layers": 12}))
    dog = list(sample_frames(real_data / "gifs/4.gif", 8)[:, :200, :200])
    black = [frame * 0 for frame in dog]
    for name, frames in ("first", dog + black), ("last", black + dog):
        found = answerer.explain(write_video(tmp_path / f"{name}.mp4", frames), "what animal is shown?")
        assert found.answer.answer == "dog"
        assert [value > 0 for value in found.evidence] == [frame.any() for frame in frames]

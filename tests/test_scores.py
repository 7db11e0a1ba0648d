import math

import numpy as np
import pytest
import torch
from torchmetrics.functional.classification import binary_calibration_error

from reelqa.common.records import Question
from reelqa.train.data.training_set import TrainingSet
from reelqa.train.heads.base import Candidate, Prediction
from reelqa.train.scoring import bootstrap
from reelqa.train.scoring.baselines import guesses
from reelqa.train.scoring.bootstrap import interval, paired_interval
from reelqa.train.scoring.calibration import Calibration, calibration_error
from reelqa.train.scoring.figures import describe
from reelqa.train.scoring.scores import UNKNOWN_OVERLAP, score, text_summaries


def test_scores_by_hand():
    def asked(answer, kind, level):
        return Question("", "test", f"video {answer}", "?", answer, kind, levels=(level,))

    def said(*answers, classifier):
        return Prediction([Candidate(answer, 0.75) for answer in answers], {"classifier": classifier, "one_step": "x"})

    questions = [
        asked("cat", "what", "easy"),
        asked("dog", "what", "hard"),
        asked("emu", "who", "hard"),
        asked("man", "who", "hard"),
    ]
    predictions = [
        said("cat", classifier="cat"),
        said("cat", "dog", classifier="dog"),
        said("cat", classifier="cat"),
        None,
    ]
    training = TrainingSet(
        train_videos=[], val_videos=[], content_digest="", commonest_answer="cat", commonest_by_type={"who": "man"}
    )
    metrics = score(questions, predictions, guesses(training, questions), ["cat", "dog", "man"])
    assert [metrics[name] for name in ("accuracy", "top5", "coverage", "missing_features")] == [25, 50, 75, 1]
    assert metrics["estimates"] == {"classifier": 50, "one_step": 0, "all_steps": 25}
    groups = metrics["by_type"] | metrics["by_level"]
    figures = {name: (group["accuracy"], group["questions"]) for name, group in groups.items()}
    assert [figures[name] for name in ("what", "who", "easy")] == [(50, 2), (0, 2), (100, 1)]
    assert groups["easy"]["interval"] == pytest.approx((2.5, 100), abs=0.7)  # Clopper and Pearson's for 1 of 1
    assert list(metrics["baselines"].values()) == [25, 50]
    assert metrics["calibration_error"] == pytest.approx(0.75 - 1 / 3)
    assert "50.0 / 0.0 / 25.0" in describe(metrics | UNKNOWN_OVERLAP | {"split": "test"})


def test_generated_answers_are_scored_the_right_way_round():
    questions = [Question("", "val", "v", "?", "the cat sat down")]
    summaries, _ = text_summaries(questions, ["the cat"], generated=True, wups=False, models=False, device="cpu")
    assert summaries[0]([0])["bleu1"] == pytest.approx(100 * np.exp(1 - 4 / 2))  # swapped, it would be 50


def test_wups_counts_the_second_reference():
    questions = [Question("", "test", "v", "?", "sofa", "where", other_answers=("garden",))] * 2
    summaries, about = text_summaries(questions, ["garden", ""], generated=False, wups=True, models=False, device="cpu")
    if about["unavailable"]:
        pytest.skip(about["unavailable"]["wups0"])
    assert summaries[0]([0, 1]) == {"wups0": 50, "wups9": 50}


def test_intervals_resample_videos_and_not_questions():
    right = np.random.default_rng(0).random(400) < 0.3
    found = interval(np.repeat(right, 10), np.repeat(np.arange(400), 10).astype(str))
    assert found.mean == pytest.approx(100 * right.mean())
    assert found.high - found.low == pytest.approx(2 * 1.96 * 100 * right.std() / 400**0.5, rel=0.08)


@pytest.mark.parametrize("videos, right", [(2, 0), (2, 2), (10, 3), (40, 39), (300, 0)])
def test_few_videos_or_few_exceptions_get_the_exact_binomial_bounds(videos, right):
    def at_most(count, p):
        return sum(math.comb(videos, k) * p**k * (1 - p) ** (videos - k) for k in range(count + 1))

    found = interval(np.repeat(np.arange(videos) < right, 3), np.repeat(np.arange(videos), 3))
    assert found.high == 100 if right == videos else at_most(right, found.high / 100) == pytest.approx(0.025, abs=0.01)
    assert found.low == 0 if right == 0 else at_most(right - 1, found.low / 100) == pytest.approx(0.975, abs=0.01)


def test_runs_that_agree_on_every_question_may_still_differ_on_other_videos():
    right, videos = np.arange(60) % 3 == 0, np.arange(60) // 3
    bound = 100 * (1 - 0.025 ** (1 / 20))
    assert paired_interval(right, right, videos) == pytest.approx((0, -bound, bound), rel=0.1)


@pytest.mark.parametrize(
    "sizes, truth",
    [([3, 3], 0.3), ([10] * 8, 0.1), ([5] * 30, 0.97), ([400] + [2] * 120, 0.3), ([5] * 200, 0.01), ([8] * 120, 0.3)],
    ids=["two videos", "eight", "nearly all right", "one has most questions", "rarely right", "ordinary"],
)
def test_intervals_cover_the_truth(monkeypatch, sizes, truth):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 200)
    random, videos = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    covered = []
    for _ in range(150):
        chances = random.beta(truth, 1 - truth, len(sizes))
        found = interval(random.random(len(videos)) < chances[videos], videos)
        covered.append(found.low <= 100 * truth <= found.high)
    assert np.mean(covered) >= 0.91


def test_thirty_videos_of_many_questions_get_about_students_interval():
    random, videos = np.random.default_rng(0), np.repeat(np.arange(30), 25)
    one = random.random(len(videos)) < 0.3
    other = one ^ (random.random(len(videos)) < 0.1)
    leads = np.bincount(videos, 1.0 * one - other) / 25
    found = paired_interval(one, other, videos)
    assert found.high - found.low == pytest.approx(2 * 100 * 2.045 * leads.std(ddof=1) / 30**0.5, rel=0.07)


def test_a_hundred_ordinary_videos_get_the_plain_percentile_interval():
    random = np.random.default_rng(1)
    sizes = random.integers(1, 40, 100)
    videos = np.repeat(np.arange(100), sizes)
    one = random.random(len(videos)) < random.beta(2, 4, 100)[videos]
    other = one ^ (random.random(len(videos)) < 0.1)
    for values, found in (one, interval(one, videos)), (1.0 * one - other, paired_interval(one, other, videos)):
        draws = np.random.default_rng(0).integers(100, size=(2000, 100))
        means = np.bincount(videos, values)[draws].sum(1) / sizes[draws].sum(1)
        assert found[1:] == pytest.approx(100 * np.percentile(means, [2.5, 97.5]), abs=0.01)


def test_calibration_recovers_a_known_distortion_and_its_error_is_torchmetrics():
    random = np.random.default_rng(0)
    raw = random.uniform(0.02, 0.99, 20_000)
    correct = random.random(len(raw)) < 1 / (1 + np.exp(-(0.5 * np.log(raw / (1 - raw)) - 1)))
    fitted = Calibration.fit(raw.tolist(), correct.tolist())
    assert fitted == pytest.approx((0.5, -1), abs=0.04)
    expected = binary_calibration_error(torch.tensor(raw), torch.tensor(correct), n_bins=10)
    assert calibration_error(raw, correct) == pytest.approx(expected.item(), abs=1e-6)
    assert calibration_error([fitted.apply([Candidate("a", p)])[0].probability for p in raw], correct) < 0.02


@pytest.mark.parametrize("calibration", [Calibration(0.3, -2), Calibration(3, 2)])
@pytest.mark.parametrize("raw", [[0.4, 0.35, 0.25], [1.0, 0.0], [0.02, 0.02]])
def test_calibration_keeps_the_order_and_a_sum_of_at_most_one(calibration, raw):
    shown = [p for _, p in calibration.apply([Candidate("", p) for p in raw])]
    assert sum(shown) <= 1 + 1e-9 and np.diff(shown).max() <= 1e-12


def test_a_flawless_small_val_gives_no_certainty():
    assert 0.9 < Calibration.fit([0.99] * 20, [True] * 20).apply([Candidate("a", 0.99)])[0].probability < 0.99

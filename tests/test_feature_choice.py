"""How many frames, which feature set a name means, `--like`, and the reference networks."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from test_backbones import agree, by_open_clip, noise
from text_videos import follow_advice, make_set, reelqa
from tiny_backbones import clip_spec, make_clip
from toy import FAST, write_questions
from videos import write_video

from reelqa.cache import FeatureCache
from reelqa.cache.exchange import import_features
from reelqa.common.errors import ReelError
from reelqa.extract import extract, sample_frames
from reelqa.extract.kinds import kind_of, make_spec
from reelqa.extract.networks import vit
from reelqa.extract.pipeline.model_runner import load_runners
from reelqa.infer import Answerer
from reelqa.infer.plot import plot_trace
from reelqa.train import Run, evaluate, train
from reelqa.train.data.corpus import Corpus

CPU = torch.device("cpu")
LENGTHS = {"a": 31, "b": 61, "c": 5, "d": 2, "e": 16, "f": 46}  # frames


@pytest.fixture(scope="module")
def clips(tmp_path_factory, clip_model):
    """A set with 16 frames a video in one cache, and 4 in another."""
    home = tmp_path_factory.mktemp("frames")
    (home / "data").mkdir()
    for seed, (name, length) in enumerate(LENGTHS.items()):
        blocks = np.random.default_rng(seed).integers(256, size=(length, 4, 4, 3), dtype=np.uint8)
        write_video(home / f"data/{name}.mp4", blocks.repeat(16, 1).repeat(16, 2))
    for split, videos in {"train": "abcd", "val": "e", "test": "f"}.items():
        write_questions(home / f"data/{split}.csv", [(video, "what is it", "xy"[video in "ace"]) for video in videos])
    for frames in 16, 4:
        extract("own", home / "data", cache=home / str(frames), clip_model=clip_model, frames=frames, precision="fp32")
    return home


def videos_in(cache):
    cache = FeatureCache(cache)
    return Corpus(cache, cache.manifest(), cache.manifest().dataset(), ["clip"]).videos


def test_four_of_sixteen_cached_frames_are_the_four_that_extract_takes(clips):
    four, thinned = videos_in(clips / "4"), videos_in(clips / "16").with_frames(4)
    assert four.rows["clip"]("b").sources.tolist() == [0, 20, 40, 60]
    for video in LENGTHS:
        for ours, extracted in zip(thinned.rows["clip"](video), four.rows["clip"](video), strict=True):
            np.testing.assert_allclose(ours, extracted, atol=2e-3)


def test_a_single_frame_is_the_middle_one(clips):
    assert np.array_equal(sample_frames(clips / "data/c.mp4", 1)[0], sample_frames(clips / "data/c.mp4", 5)[2])
    assert videos_in(clips / "16").with_frames(1).rows["clip"]("c").sources.tolist() == [2]


@pytest.mark.parametrize("head, recipe", [("diffusion", "default"), ("diffusion", "paper"), ("gpt2", "default")])
def test_a_run_on_fewer_frames_is_the_run_on_a_cache_of_fewer(clips, tmp_path, roberta, gpt2, head, recipe):
    settings = FAST | {"language_model": gpt2 if head == "gpt2" else roberta, "epochs": 2}
    losses = []
    for cache, changes in ("4", {}), ("16", {"frames": 4}), ("16", {}):
        out = tmp_path / str(len(losses))
        run = train(head, out=out, cache=clips / cache, recipe=recipe, settings=settings | changes)
        evaluate(run, cache=clips / cache, model_metrics=False)
        scored = json.loads((out / "test/predictions.jsonl").read_text())["confidence"]
        answerer = Answerer.load(run, cache=clips / cache)
        assert answerer.ask("f", "what is it").confidence == pytest.approx(scored, abs=1e-4)
        losses.append(run.history[-1]["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3) and losses[1] != losses[2]


@pytest.mark.parametrize("frames, shown", [(1, [24]), (3, [0, 24, 45]), (9, [0, 6, 12, 18, 24, 27, 33, 39, 45])])
def test_an_explanation_shows_the_very_frames_that_the_head_read(clips, tmp_path, roberta, frames, shown):
    settings = FAST | {"language_model": roberta, "epochs": 1, "width": 16, "frames": frames}
    answerer = Answerer.load(train(out=tmp_path / "run", cache=clips / "16", settings=settings), cache=clips / "16")
    trace, pictures = answerer.explain("f", "what is it"), answerer.frames("f")
    assert np.array_equal(pictures, sample_frames(clips / "data/f.mp4", 46)[shown])
    assert len(trace.evidence) == frames and len(plot_trace("what", trace, pictures).axes) == frames + 1
    assert trace.times == pytest.approx([index / 25 for index in shown])


def test_a_new_video_gets_as_many_rows_as_were_imported(clips, tmp_path, roberta, clip_model):
    np.savez(tmp_path / "four.npz", **FeatureCache(clips / "4").features())
    import_features(FeatureCache(), tmp_path / "four.npz", "own", clips / "data", clip_model=clip_model)
    run = train(out=tmp_path / "run", settings=FAST | {"language_model": roberta, "epochs": 3, "width": 16})
    assert run.settings["rows"] == "clip:4"
    answerer = Answerer.load(run)
    cached, new = (answerer.explain(video, "what is it") for video in ("f", clips / "data/f.mp4"))
    np.testing.assert_allclose(new.probabilities, cached.probabilities, atol=2e-3)


@pytest.mark.parametrize(
    "options, message",
    [
        (["--frames", 0], "frames=0: it must be above 0"),
        (["--frames", 1025], "at most 1024"),
        (["--frames", 4, "--features", "i3d"], "no effect on i3d"),
        (["--frames", 4, "--set", "clip.frames=8"], "disagree"),
        (["--set", "frames=8"], "name the kind too"),
        (["--set", "clip.frame=8"], "unknown setting 'frame'. There are: model, frames"),
        (["--features", "ViT-B-32"], "Give a new CLIP model as --clip-model"),
        (["--backend", "reference", "--precision", "fp8"], "has no fp8"),
        (["--like", "nowhere"], "nowhere is not a run"),
    ],
)
def test_options_that_cannot_be_met_are_refused(pets, options, message):
    make_set(pets, 2)
    assert message in reelqa("extract", "--dataset", "pets", *options, status=1)


def test_a_set_is_chosen_by_any_name_of_its_model(pets):
    make_set(pets, 2)
    models = ["ViT-B-32", "ViT-B-32/laion400m_e32", "hf-hub:timm/ViT-B-16-SigLIP2", "ViT-L-14/datacomp_xl"]
    for model in models:
        extract("pets", clip_model=model)
    names = {
        "ViT-B/32": 0,
        "timm/vit_base_patch32_clip_224.openai": 0,
        "ViT-B-32/laion400m_e32": 1,
        "laion400m_e32": 1,
        "timm/ViT-B-16-SigLIP2": 2,
        "ViT-B-16-SigLIP2": 2,
    }
    for name, number in names.items():
        assert FeatureCache().features("pets", name).spec.origin == models[number]
    with pytest.raises(ReelError, match="no ViT-L-14 features"):  # that name is OpenAI's model
        FeatureCache().features("pets", "ViT-L-14")

    extract("pets", clip_model="ViT-B-32", frames=4, limit=1)
    with pytest.raises(ReelError, match="(?s)several ViT-B-32 feature sets.*frames 4"):
        FeatureCache().features("pets", "ViT-B-32")
    listed = [line.split("|")[2:4] for line in reelqa("cache", "ls").splitlines() if line.startswith("| clip-")]
    assert len({tuple(cells) for cells in listed}) == len(listed) == 5


def test_like_extracts_what_a_run_needs_in_any_cache(pets, roberta):
    make_set(pets)
    extract("pets", clip_model="ViT-B-32", frames=4)
    run = train(
        out="run", features=["ViT-B/32"], settings=FAST | {"language_model": roberta, "epochs": 1}, recipe="paper"
    )
    assert "20 cached" in reelqa("extract", "--like", "run", "--frames", 4)
    assert "another frames setting" in reelqa("extract", "--like", "run", "--frames", 8, status=1)
    assert "give one" in reelqa("extract", "--like", "run", "--features", "clip", status=1)
    assert extract(like=run, cache="other").done == 20
    assert FeatureCache("other").features().spec == run.features[0]

    shutil.copytree(pets, "data/more")
    reelqa("extract", "--dataset", "more", "--cache", "third")
    assert "20 done" in follow_advice(reelqa("evaluate", "run", "--dataset", "more", "--cache", "third", status=1))
    assert evaluate("run", dataset="more", cache="third")["missing_features"] == 0


def test_like_follows_a_model_that_has_moved_but_takes_no_other(clips, tmp_path, roberta, clip_model):
    model = shutil.copytree(clip_model, tmp_path / "model")
    extract("own", clips / "data", clip_model=model, frames=2)
    run = train(out=tmp_path / "run", recipe="paper", settings=FAST | {"language_model": roberta, "epochs": 1})
    moved, options = model.rename(tmp_path / "moved"), {"like": run, "data": clips / "data", "cache": tmp_path / "new"}
    with pytest.raises(ReelError, match="SHA-256 differs"):
        extract(**options, clip_model=make_clip(tmp_path / "other", seed=1))
    assert extract(**options, clip_model=moved).done == 6
    assert Run.open(run).features[0].id == FeatureCache(tmp_path / "new").features(kind=str(moved)).spec.id


def test_a_folder_means_the_weights_that_it_holds_now(clips, tmp_path):
    ids = []
    for seed in 0, 1:
        model = str(make_clip(tmp_path / "tuned", seed))
        with pytest.raises(ReelError, match="has no"):
            FeatureCache().features(kind=model)
        extract("own", clips / "data", clip_model=model, frames=1)
        ids += {FeatureCache().features(kind=name).spec.id for name in (model, "tuned")}
    assert len(ids) == len(set(ids)) == 2


def test_any_name_of_a_model_finds_every_set_of_its_weights(clips, tmp_path, clip_model):
    for frames, model in enumerate([clip_model, shutil.copytree(clip_model, tmp_path / "copy")], 1):
        extract("own", clips / "data", clip_model=model, frames=frames, limit=1)
    with pytest.raises(ReelError, match="several copy feature sets"):
        FeatureCache().features(kind="copy")


def fail(*arguments, **options):
    raise RuntimeError("no kernel image\nmore")


def test_the_reference_backend_never_runs_our_network_and_has_a_set_of_its_own(clips, clip_model, monkeypatch, capsys):
    shutil.copytree(clips / "4", FeatureCache().path)
    monkeypatch.setattr(vit, "VisionTransformer", fail)
    options = {"clip_model": clip_model, "frames": 4, "precision": "fp32"}
    assert extract("own", clips / "data", backend="reference", **options).done == 6
    assert "reference network" not in capsys.readouterr().err
    ours, theirs = (
        FeatureCache().features(kind=make_spec("clip", {"model": clip_model, "frames": 4}, backend=backend).id)
        for backend in ("auto", "reference")
    )
    np.testing.assert_allclose(ours["a"], theirs["a"], atol=4e-3)
    assert "backend reference" in reelqa("cache", "ls")


@pytest.mark.parametrize("moment", ["__init__", "__call__"])
def test_a_fused_network_that_fails_gives_way_to_the_reference(clip_model, monkeypatch, capsys, moment):
    monkeypatch.setattr(vit.VisionTransformer, moment, fail)
    [runner], pixels = load_runners(kind_of(clip_spec(clip_model)), [CPU], "fp32"), noise(20, 64, 64)
    agree(runner(pixels), by_open_clip(Path(clip_model), pixels), 0.999999)
    [said] = capsys.readouterr().err.splitlines()
    assert "reference network" in said and "no kernel image" in said


def test_where_the_reference_fails_too_both_causes_are_named_every_time(clip_model, monkeypatch):
    [runner] = load_runners(kind_of(clip_spec(clip_model)), [CPU], "fp32")
    monkeypatch.setattr(vit.VisionTransformer, "__call__", fail)
    monkeypatch.setattr("reelqa.common.clip_towers.image_model", lambda *arguments: 1 / 0)
    for _ in range(2):
        with pytest.raises(ReelError, match="ZeroDivisionError.*no kernel image"):
            runner(noise(1, 64, 64))

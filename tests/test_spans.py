"""Questions about a span: its frames, subtitles and boxes are those of a clip that was cut there."""

import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
from browsing import report_column
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_question_files import seeded, table
from text_videos import reelqa
from tiny_backbones import make_i3d, make_timm
from toy import FAST
from videos import decode_all, number_on, numbered, write_folder, write_gif, write_video

from reelqa.cache import FeatureCache, exchange, upkeep
from reelqa.common import content
from reelqa.common.errors import ReelError
from reelqa.common.records import Clip, Person, Span, Subtitle
from reelqa.extract import Crop, UniformFrames, extract, sample_frames
from reelqa.extract.decode.chunks import Chunk
from reelqa.extract.decode.video import DecodeOptions, VideoFile
from reelqa.extract.pipeline import decoder_worker
from reelqa.infer import Answerer
from reelqa.train import QuestionDataset, evaluate, train

RATE, LOSSLESS = 10, {"crf": "0"}
PEOPLE = "time,name,left,top,right,bottom\n"


def ask_about(folder, spans, name="train.csv"):
    rows = [(video, "what colour is it", f"thing {n % 2}", start, end) for n, (video, start, end) in enumerate(spans)]
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(table([("video", "question", "answer", "start", "end"), *rows]))


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    folder, frames = tmp_path_factory.mktemp("forms"), numbered(60)
    return {
        write_video(folder / "a.mp4", frames, rate=RATE): RATE,
        write_video(folder / "a.avi", frames, "mpeg4", rate=RATE, options={"qmin": "2", "qmax": "2", "bf": "2"}): RATE,
        write_gif(folder / "a.gif", frames, 1000 // RATE): RATE,
        write_folder(folder / "frames", frames): 3,
    }


@seeded
@given(st.lists(st.tuples(st.integers(0, 59), st.integers(1, 70)), min_size=1, max_size=6), st.integers(0, 3))
def test_each_span_gets_its_own_frames_however_they_overlap(forms, stretches, form):
    path, rate = list(forms.items())[form]
    sampler, messages = UniformFrames(count=2, crop=Crop(size=96, fit="squash")), []
    spans = [Span(round(first / rate, 3), round((first + count) / rate, 3)) for first, count in stretches]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder_worker, "OPEN_CLIPS", 2)
        orders = [(Clip("", "", span=span), {"clip": sampler}) for span in spans]
        decoder_worker.decode(str(path), orders, messages.append, DecodeOptions())
    chunks = (message for message in messages if isinstance(message, Chunk))
    shown = {c.clip: [number_on(c.pixels[item]) for item in c.items[c.item_of_row]] for c in chunks}
    assert shown == {n: [first, min(first + count, 60) - 1] for n, (first, count) in enumerate(stretches)}


def test_a_second_pass_over_an_apng_starts_from_an_empty_canvas(tmp_path):
    frames = np.zeros((3, 16, 48, 4), np.uint8)
    for number, frame in enumerate(frames):
        frame[:, 16 * number : 16 * number + 16] = 200, 0, 0, 255
    first, *rest = map(Image.fromarray, frames)
    first.save(tmp_path / "a.apng", save_all=True, append_images=rest, blend=1, duration=100)
    video = VideoFile(tmp_path / "a.apng", DecodeOptions())
    np.testing.assert_array_equal(*([picture.scaled(48, 16) for _, picture in video.pictures([0, 2])] for _ in "12"))


def test_a_span_between_two_frames_shows_the_one_on_screen(forms):
    frames = sample_frames(next(iter(forms)), 2, Span(1.23, 1.27))
    assert list(map(number_on, frames)) == [12, 12]


def test_spans_of_joined_clips_have_those_clips_features_of_every_kind(tmp_path, clip_model):
    parts = [numbered(count, first=100 * number) for number, count in enumerate((20, 7, 31))]
    starts = np.cumsum([0, *map(len, parts)]) / RATE
    write_video(tmp_path / "long/all.mp4", sum(parts, []), rate=RATE, options=LOSSLESS)
    people = PEOPLE
    for number, frames in enumerate(parts):
        write_video(tmp_path / f"short/{number}.mp4", frames, rate=RATE, options=LOSSLESS)
        (tmp_path / f"short/{number}.people.csv").write_text(f"{PEOPLE}0,a,5,5,70,60\n0.5,b,60,9,140,80")
        people += f"{starts[number]},a,5,5,70,60\n{starts[number] + 0.5},b,60,9,140,80\n"
    (tmp_path / "long/all.people.csv").write_text(people)
    ask_about(tmp_path / "long", [("all", starts[n], starts[n + 1]) for n in (0, 1, 2, 1)])
    models = {"box_model": make_timm(tmp_path / "timm"), "i3d_weights": make_i3d(tmp_path / "i3d.pt"), "i3d_stride": 9}
    kinds = ["clip", "i3d", "boxes"]
    for name in "long", "short":
        assert (
            extract(name, tmp_path / name, features=kinds, clip_model=clip_model, precision="fp32", **models).done == 3
        )
    for kind in kinds:
        spans, clips = (FeatureCache().features(name, kind) for name in ("long", "short"))
        assert list(spans) == ["all#t=0,2", "all#t=2,2.7", "all#t=2.7,5.8"]
        for span, clip in zip(spans, "012", strict=True):
            for ours, theirs in zip(spans.rows(span), clips.rows(clip), strict=True):
                np.testing.assert_allclose(ours, theirs, atol=2e-3, rtol=2e-3)


def test_a_span_has_the_people_and_subtitles_of_its_time():
    people = tuple(Person(time, str(time)) for time in (1.0, 2.0, 3.5, 4.0))
    lines = tuple(Subtitle(start, end, "", str(start)) for start, end in ((0, 2), (1, 3), (3, 9), (4, 5)))
    part = Clip("v", "v.mp4", people, lines).during(Span(2, 4))
    assert part.people == (Person(0, "2.0"), Person(1.5, "3.5"))
    assert part.subtitles == (Subtitle(0, 1, "", "1"), Subtitle(1, 2, "", "3"))


def test_a_video_is_indexed_once_for_all_its_spans(forms, monkeypatch):
    scans, scan = [], VideoFile._scan
    monkeypatch.setattr(VideoFile, "_scan", lambda self: scans.append(scan(self)))
    orders = [
        (Clip("", "", span=Span(0, 1 + n / 20)), {"clip": UniformFrames(count=2, crop=Crop(size=8))}) for n in range(80)
    ]
    messages = []
    decoder_worker.decode(str(next(iter(forms))), orders, messages.append, DecodeOptions())
    assert len(scans) == 1 and sum(isinstance(message, Chunk) for message in messages) == 80


def test_spans_in_the_cache_are_hashed_once_kept_and_redone_with_their_video(pets, monkeypatch):
    hashed, key = [], content.content_key
    monkeypatch.setattr(content, "content_key", lambda path: hashed.append(path) or key(path))
    (pets / "a.mp4").write_text("first")
    spans = [("a", start, start + 2) for start in range(30)]
    ask_about(pets, [*spans, ("a", "0:00", "0:02.0")])
    assert "30 done" in reelqa("extract", "--dataset", "pets") and len(hashed) == 1
    ask_about(pets, [*spans[:2], ("a", "", "")])
    assert "1 done, 2 cached" in reelqa("extract", "--dataset", "pets") and len(hashed) == 1
    cache = FeatureCache()
    upkeep.collect(cache, delete=True)
    ask_about(pets, spans)
    assert "0 done, 30 cached" in reelqa("extract", "--dataset", "pets")
    (pets / "moved").mkdir()
    (pets / "a.mp4").rename(pets / "moved/a.mp4")
    assert "0 done, 30 cached" in reelqa("extract", "--dataset", "pets")
    (pets / "moved/a.mp4").write_text("another")
    assert "30 done" in reelqa("extract", "--dataset", "pets")
    upkeep.collect(cache, delete=True)
    assert len(cache.features("pets")) == 30 and not upkeep.verify(cache).problems
    for file in cache.path.glob("features/*/*-*.*"):
        file.unlink()
    assert "30 videos of pets lack their rows" in str(upkeep.verify(cache))


def test_spans_are_exported_and_imported_by_their_ids(pets):
    (pets / "a.mp4").write_text("first")
    ask_about(pets, [("a", 0, 1.5), ("a", 2, "")])
    reelqa("extract", "--dataset", "pets")
    exchange.export_features(FeatureCache(), "pets", "clip", pets.parent / "out.npz")
    (pets / "a.mp4").unlink()
    other = FeatureCache(pets.parent / "other")
    exchange.import_features(other, pets.parent / "out.npz", "pets", pets)
    np.testing.assert_equal(dict(other.features("pets")), dict(FeatureCache().features("pets")))
    np.savez(pets.parent / "whole.npz", a=np.ones((4, 8)))
    with pytest.raises(ReelError, match="imported rows cannot be cut, so name them like a#t=0,1.5"):
        exchange.import_features(other, pets.parent / "whole.npz", "pets", pets)


def test_from_extraction_to_asking(tmp_path, clip_model, roberta, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = tmp_path / "data/long"
    for number, split in enumerate(("train", "val", "test")):
        write_video(data / f"{split}.mp4", numbered(40, first=50 * number), rate=RATE)
        ask_about(data, [(split, 0, 1), (split, 1, 2.5), (split, "0:03", 9)], f"{split}.csv")
    ask_about(data, [("test", 0, 1), ("test", 1, 2.5), ("test", 4, 5)], "test.csv")
    summary = extract("long", clip_model=clip_model, precision="fp32")
    assert summary.done == 8 and summary.failed == {"test#t=4,5": "the span starts at 4 s, and the video ends at 4 s"}
    run = train(settings=FAST | {"language_model": roberta, "epochs": 1}, skip_missing=True, device="cpu")
    assert evaluate(run, frames=sample_frames)["missing_features"] == 1
    assert [1, 2.5] in report_column(run.folder / "test", "span")
    assert len(QuestionDataset("long")) == 3

    answerer, question = Answerer.load(run, "cpu"), "what colour is it"
    copy = shutil.copy(data / "val.mp4", tmp_path / "new.mp4")
    cached, anew = (answerer.ask(video, question, start="0:01", end=2.5).confidence for video in ("val", copy))
    assert anew == pytest.approx(cached, abs=0.02)
    assert answerer.ask("val", question, start=2).answer  # no question names this span, and the file is at hand
    assert [number_on(frame) for frame in answerer.frames(copy, start=1, end=2.5)[[0, -1]]] == [60, 74]
    assert question in reelqa("ask", run.folder, copy, question, "--start", "0:01", "--end", 2, "--plot", "steps.png")
    assert "the video ends at 4 s" in reelqa("ask", run.folder, copy, question, "--start", "1:00", status=1)
    assert "Are its times in seconds?" in reelqa("ask", run.folder, copy, question, "--end", 1500, status=1)
    (data / "val.mp4").unlink()
    with pytest.raises(ReelError, match="val#t=2 of long is not extracted. Its file is needed"):
        answerer.ask("val", question, start=2)


def test_three_real_clips_joined_give_their_own_features(tmp_path, real_data):
    def aspect(clip):
        with av.open(clip) as container:
            return Fraction(*(getattr(container.streams.video[0].sample_aspect_ratio, part) for part in ("num", "den")))

    found = sorted((real_data / "msrvtt-560/video").glob("*.mp4"))[:20]
    clips = [clip for clip in found if aspect(clip) == aspect(found[0])][:3]  # a video has one shape of pixel
    parts = list(map(decode_all, clips))
    write_video(tmp_path / "long/all.mp4", sum(parts, []), rate=3, sample_aspect_ratio=aspect(clips[0]))
    starts = np.cumsum([0, *map(len, parts)]) / 3
    ask_about(tmp_path / "long", [("all", f"{starts[n]:.3f}", f"{starts[n + 1]:.3f}") for n in range(3)])
    (tmp_path / "short").mkdir()
    for clip in clips:
        shutil.copy(clip, tmp_path / "short")
    features = []
    for name in "long", "short":
        extract(name, tmp_path / name, clip_model="ViT-B-32", precision="fp32")
        found = FeatureCache().features(name)
        values = np.array(list(found.values()), float)
        features.append(
            (values / np.linalg.norm(values, axis=-1, keepdims=True), [found.rows(id).sources for id in found])
        )
    (spans, span_frames), (whole, frames) = features
    np.testing.assert_array_equal(span_frames, frames)
    cosines = (spans * whole).sum(-1)
    print(f"cosines: mean {cosines.mean():.4f}, least {cosines.min():.4f}")
    assert cosines.mean() > 0.98 and cosines.min() > 0.95

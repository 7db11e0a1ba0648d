"""Ordinary videos that a plain decoder gets wrong: clocks that jump, stills, rare matrices, alpha and frame names."""

import os
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from videos import decode_all, number_on, numbered, write_folder, write_gif, write_video

from reelqa.common.errors import ReelError
from reelqa.extract import sample_frames
from reelqa.extract.decode import video
from reelqa.extract.decode.frame_names import in_number_order
from reelqa.extract.decode.frames import read_video
from reelqa.extract.decode.revisions import decodes_differently
from reelqa.extract.decode.samplers import Windows
from reelqa.extract.decode.video import DecodeOptions

HOUR = 3600 * 25  # in frames
WRAP = 2**33 // 3600  # the last frame before MPEG's 90 kHz clock starts again
MPEG2 = {"codec": "mpeg2video", "options": {"qmin": "2", "qmax": "3", "g": "6", "bf": "2"}}
# Several frames then share one packet of MPEG-PS, and its one timestamp.
SMALL_MPEG2 = {"codec": "mpeg2video", "options": {"qmin": "20", "qmax": "20", "g": "6", "bf": "2"}}
RECORDERS = {"h264.ts": {}, "mpeg2.ts": MPEG2, "mpeg2.mpg": MPEG2, "small.mpg": SMALL_MPEG2}
STARTS = {
    "ahead": (0, HOUR),
    "back": (HOUR, 0),
    "a little ahead": (0, 400),
    "a little back": (100, 0),
    "overlapping": (0, 3),
    "thrice": (HOUR, 0, 2 * HOUR),
    "past the wrap": (WRAP - 40, HOUR),
}
LOSSY_ALPHA = {"pixel_format": "yuva420p", "options": {"auto-alt-ref": "0", "deadline": "realtime", "b": "1M"}}
WITH_ALPHA = {
    "vp8.webm": {"codec": "libvpx", **LOSSY_ALPHA},
    "vp9.webm": {"codec": "libvpx-vp9", **LOSSY_ALPHA},
    "bt709.mkv": {"codec": "libvpx-vp9", "colorspace": 1, **LOSSY_ALPHA},
    "prores.mov": {"codec": "prores_ks", "pixel_format": "yuva444p10le"},
    "animation.mov": {"codec": "qtrle", "pixel_format": "argb"},
    "ffv1.mkv": {"codec": "ffv1", "pixel_format": "yuva420p"},
}
ORDERS = {
    "decimals": "0.0 0.25 0.5 0.75 1.0 1.25 10.0",
    "under a second": "0.0 0.04 0.08 0.1 0.12",
    "irregular times": "t0.3 t0.45 t0.7 t2.125 t2.9",
    "whole numbers among decimals": "1 1.25 1.5 2 10",
    "with a unit": "1s 1.5s 2s",
    "decimal commas": "0 0,25 0,5 0,75 1",
    "after a hyphen": "clip-0.25 clip-0.5 clip-0.75 clip-1.0",
    "after a version": "v1.10_0.25 v1.10_0.5 v1.10_1.0",
    "mixed case": "frame1 Frame2 frame3 FRAME10",
}
PLAIN_ORDERS = {  # those of whole numbers, compared one by one
    "hyphens": "frame-1 frame-2 frame-10",
    "after a dot": "frame.1 frame.2 frame.10 frame.25",
    "dotted counter": "clip.1.1 clip.1.2 clip.1.9 clip.1.10 clip.1.11 clip.2.1",
    "every fifth": "1.1 1.6 1.11 1.16 2.1",
    "keyframes of one video": "video7.3 video7.17 video7.142",
    "padded counter that overflows": "1.09 1.10 1.99 1.100",
    "times": "11.59.59 12.00.01 12.00.10 12.01.00",
    "dates": "2024.1.5 2024.1.15 2024.2.1 2024.11.3",
    "fixed decimals": "0.00 0.25 0.50 1.00",
    "like exponents": "s1e2 s1e10 s2e1",
    "nanoseconds": "1700000000000000001 1700000000000000002 1700000000000000010",
}


def timeline(path: Path) -> tuple[np.ndarray, float]:
    def read(opened):
        list(opened.pictures([0]))
        return opened.times, opened.duration

    return read_video(path, read, DecodeOptions())


def i3d_rows(path: Path) -> int:
    windows = Windows(rate=3, window=16, stride=1, crop=None)
    return read_video(path, lambda opened: len(windows.select(opened).frames), DecodeOptions())


def numbers(path: Path, count: int) -> list[int | None]:
    return [number_on(frame) for frame in sample_frames(path, count)]


def write_joined(path: Path, starts, *recorders) -> Path:
    """Recordings of ten frames each, one after the other as `cat` joins them."""
    parts = [
        write_video(path, numbered(10, 10 * number), stamps=range(start, start + 10), **how).read_bytes()
        for number, (start, how) in enumerate(zip(starts, recorders, strict=False))
    ]
    path.write_bytes(b"".join(parts))
    return path


def write_paused(path: Path, frames: int) -> Path:
    return write_video(path, numbered(20), stamps=[n + frames * (n >= 10) for n in range(20)], options={"bf": "0"})


def write_streams(path: Path, counts, default=None) -> Path:
    """Stream n holds `counts[n]` frames, numbered from 100 n."""
    with av.open(path, "w") as container:
        streams = [container.add_stream("mpeg4", 25, width=160, height=96) for _ in counts]
        if default is not None:
            streams[default].disposition = av.stream.Disposition.default.value
        for number, (stream, count) in enumerate(zip(streams, counts, strict=True)):
            for pixels in numbered(count, 100 * number):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())
    return path


def write_named(folder: Path, stems: str) -> Path:
    for stem, frame in zip(stems.split(), numbered(len(stems.split()), width=40, height=16), strict=True):
        write_folder(folder, [frame], f"{stem}.png")
    return folder


def sliding_bar() -> np.ndarray:
    frames = np.zeros((4, 32, 64, 4), np.uint8)
    frames[..., :3] = 200, 40, 40
    for number, frame in enumerate(frames):
        frame[:, 16 * number : 16 * number + 16, 3] = 255
    frames[:, 16:, :, 3] //= 2
    return frames


@pytest.mark.parametrize("order", STARTS)
@pytest.mark.parametrize("name", RECORDERS)
def test_joined_recordings_follow_each_other(tmp_path, name, order):
    path, count = write_joined(tmp_path / name, STARTS[order], *[RECORDERS[name]] * 3), 10 * len(STARTS[order])
    times, duration = timeline(path)
    assert np.allclose([*times, duration], np.arange(count + 1) / 25)
    assert i3d_rows(path) == np.ceil(count / 25 * 3)
    assert np.array_equal(sample_frames(path, count), decode_all(path))
    assert numbers(path, 2) == [0, count - 1]


@pytest.mark.parametrize("held", [True, False])
def test_joined_recordings_keep_their_own_rates(tmp_path, monkeypatch, held):
    monkeypatch.setattr(video, "HELD_BYTES", video.HELD_BYTES * held)
    path = write_joined(tmp_path / "a.ts", (HOUR, 0), {}, {"rate": 10, "options": {"bf": "0"}})
    assert np.allclose(timeline(path)[0], [*np.arange(10) / 25, *0.4 + np.arange(10) / 10])
    assert numbers(path, 20) == list(range(20))


@pytest.mark.parametrize("name", ["h264.ts", "mpeg2.mpg"])
def test_a_clock_that_wraps(tmp_path, name):
    path = write_video(tmp_path / name, numbered(40), stamps=range(WRAP - 30, WRAP + 10), **RECORDERS[name])
    assert np.allclose(timeline(path)[0], np.arange(40) / 25)


def test_a_true_pause_stays(tmp_path):
    for name in ("a.mp4", "a.mkv", "a.flv"):
        assert timeline(write_paused(tmp_path / name, HOUR))[0][-1] == pytest.approx(3600 + 19 / 25)
    assert timeline(write_paused(tmp_path / "short.ts", 200))[0][-1] == pytest.approx(8 + 19 / 25)
    assert timeline(write_gif(tmp_path / "a.gif", numbered(3), [100, 60_000, 100]))[1] == pytest.approx(60.2)
    slides = write_video(tmp_path / "slides.ts", numbered(6), rate=Fraction(1, 15))
    assert np.allclose(timeline(slides)[0], np.arange(6) * 15)


def test_a_pause_stays_where_the_sound_goes_on(tmp_path):
    with av.open(write_paused(tmp_path / "a.ts", 300)) as source, av.open(tmp_path / "b.ts", "w") as target:
        picture, sound = target.add_stream_from_template(source.streams.video[0]), target.add_stream("mp2", 16000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 13 * 16000), np.int16), "s16", "mono")
        silence.rate, silence.pts = 16000, 0
        packets = [packet for packet in source.demux() if packet.size]
        for packet in packets:
            packet.stream = picture
        target.mux(sorted(packets + sound.encode(silence), key=lambda packet: packet.dts * packet.time_base))
    assert timeline(tmp_path / "a.ts")[1] == pytest.approx(0.8)
    assert timeline(tmp_path / "b.ts")[1] == pytest.approx(12.8)


def test_timestamps_cannot_ask_for_more_rows_than_memory_holds(tmp_path):
    assert i3d_rows(write_paused(tmp_path / "a.mkv", HOUR)) == 3 * 3600 + 3
    with pytest.raises(ReelError, match="25.0 hours without a new frame; the limit for i3d and other windows is 6"):
        i3d_rows(write_paused(tmp_path / "b.mkv", 25 * HOUR))
    assert numbers(tmp_path / "b.mkv", 20) == list(range(20))


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4"])
@pytest.mark.parametrize(
    ("counts", "default", "chosen"),
    [((1, 20), None, 1), ((1, 20), 0, 1), ((3, 1, 20), None, 2), ((20, 1), 1, 0), ((8, 20), None, 0), ((8, 20), 1, 1)],
)
def test_a_moving_stream_is_preferred_to_a_still(tmp_path, name, counts, default, chosen):
    path = write_streams(tmp_path / name, counts, default)
    assert numbers(path, 2) == [100 * chosen, 100 * chosen + counts[chosen] - 1]


def write_with_matrix(path: Path, matrix: int) -> Path:
    """Only the tag differs from one matrix to the next."""
    with av.open(write_video(path, numbered(2), options={"colorspace": str(matrix)})) as container:
        assert next(container.decode()).colorspace == matrix
    return path


@pytest.mark.parametrize(("matrix", "stand_in"), [(8, 5), (10, 9), (11, 5), (12, 5), (13, 5), (14, 5)])
def test_matrices_that_swscale_lacks(tmp_path, matrix, stand_in):
    ours = sample_frames(write_with_matrix(tmp_path / "a.mp4", matrix), 2)
    assert np.array_equal(ours, decode_all(write_with_matrix(tmp_path / "b.mp4", stand_in)))


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")
@pytest.mark.parametrize("matrix", [8, 10], ids=["ycgco", "bt2020c"])
def test_the_ffmpeg_program_shows_rare_matrices_the_same_way(tmp_path, matrix):
    path = write_with_matrix(tmp_path / "a.mp4", matrix)
    command = ["ffmpeg", "-nostdin", "-i", path, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    if not (raw := subprocess.run(command, capture_output=True).stdout):
        pytest.skip("this version of ffmpeg refuses the matrix")
    assert np.abs(sample_frames(path, 2).ravel().astype(int) - np.frombuffer(raw, np.uint8)).mean() < 1


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize("name", WITH_ALPHA)
def test_videos_with_alpha_are_shown_on_white(tmp_path, monkeypatch, name, held):
    monkeypatch.setattr(video, "HELD_BYTES", video.HELD_BYTES * held)
    frames = sliding_bar()
    expected = 255 - (255 - frames[..., :3]) * (frames[..., 3:] / 255)
    ours = sample_frames(write_video(tmp_path / name, frames, **WITH_ALPHA[name]), 4)
    assert np.abs(ours - expected)[:, 8::16, 8::16].max() <= 6


def test_a_turned_webm_with_alpha(tmp_path):
    upright = write_video(tmp_path / "a.webm", sliding_bar(), **WITH_ALPHA["vp9.webm"])
    turned = write_video(tmp_path / "b.webm", sliding_bar(), matrix=(0, 1, -1, 0), **WITH_ALPHA["vp9.webm"])
    assert np.array_equal(sample_frames(turned, 4), np.rot90(sample_frames(upright, 4), -1, (1, 2)))


def test_hdr_with_alpha(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "reelqa.extract.decode.colour._tone_mapped", lambda frame: np.zeros((32, 64, 3), np.uint8)
    )  # slow
    path = write_video(tmp_path / "a.mkv", sliding_bar(), color_trc=18, **WITH_ALPHA["ffv1.mkv"])
    assert np.array_equal(sample_frames(path, 4)[..., 0], 255 - sliding_bar()[..., 3])
    assert decodes_differently(str(path))


@pytest.mark.parametrize("stems", (ORDERS | PLAIN_ORDERS).values(), ids=ORDERS | PLAIN_ORDERS)
def test_frames_are_in_the_order_of_their_numbers(tmp_path, stems):
    assert numbers(write_named(tmp_path, stems), len(stems.split())) == list(range(len(stems.split())))


@pytest.mark.parametrize("stems", ["3.25 3.5 3.875", "12.12 12.4 12.76", "clip.mp4.0.25 clip.mp4.0.5 clip.mp4.1.0"])
def test_uneven_times_within_a_second_and_after_a_videos_name(stems):
    names = [f"{stem}.png" for stem in stems.split()]
    assert in_number_order(reversed(names)) == names


def test_times_and_counters_in_names_at_any_rate():
    chance = random.Random(0)
    for _ in range(100):
        rate, count, step = chance.choice([2, 3, 4, 8, 24, 25, 29.97]), chance.randint(4, 150), chance.randint(1, 7)
        times = [f"{round(n / rate, 3)}.png" for n in range(count)]
        counters = [f"clip.{shot}.{1 + n * step}.png" for shot in (1, 2) for n in range(count)]
        for names in (times, counters):
            assert in_number_order(chance.sample(names, len(names))) == names


def test_only_the_videos_concerned_decode_differently(tmp_path):
    concerned = [
        *(write_joined(tmp_path / f"{o}-{n}", STARTS[o], *[RECORDERS[n]] * 3) for o in STARTS for n in RECORDERS),
        *(write_video(tmp_path / name, sliding_bar(), **WITH_ALPHA[name]) for name in ("vp8.webm", "vp9.webm")),
        *(write_named(tmp_path / name, stems) for name, stems in ORDERS.items()),
        write_streams(tmp_path / "still-first.mkv", (1, 20)),
        write_with_matrix(tmp_path / "ycgco.mp4", 8),
    ]
    ordinary = [
        *(write_video(tmp_path / name, numbered(20), **how) for name, how in RECORDERS.items()),
        *(write_paused(tmp_path / name, HOUR) for name in ("paused.mp4", "paused.mkv")),
        *(write_named(tmp_path / name, stems) for name, stems in PLAIN_ORDERS.items()),
        write_video(tmp_path / "wraps.ts", numbered(40), stamps=range(WRAP - 30, WRAP + 10)),
        write_video(tmp_path / "opaque.webm", numbered(2), "libvpx"),
        write_video(tmp_path / "prores.mov", sliding_bar(), **WITH_ALPHA["prores.mov"]),
        write_streams(tmp_path / "still-last.mkv", (20, 1)),
        write_gif(tmp_path / "a.gif", numbered(3)),
    ]
    (tmp_path / "page.mp4").write_text("<html>")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile vp8.webm\n")
    os.mkfifo(tmp_path / "pipe.mp4")
    unreadable = [tmp_path / name for name in ("page.mp4", "list.mp4", "pipe.mp4")]
    paths = concerned + ordinary + unreadable
    with ThreadPoolExecutor(4) as pool:
        verdicts = pool.map(decodes_differently, map(str, paths))
    assert [path for path, differs in zip(paths, verdicts, strict=True) if differs] == concerned

"""The decoder, on generated videos whose frames show their own number."""

import csv
import ctypes
import os
import shutil
import socket
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from videos import PATCHES, cells, decode_all, draw, number_on, numbered, write_folder, write_gif, write_video

from reelqa.common.errors import ReelError
from reelqa.common.records import Box, Person
from reelqa.extract import Boxes, Crop, UniformFrames, Windows, sample_frames
from reelqa.extract.decode import integrity, picture, video
from reelqa.extract.decode.chunks import CHUNK_IMAGES
from reelqa.extract.decode.frames import read_video
from reelqa.extract.decode.nvdec import Nvdec
from reelqa.extract.decode.picture import Picture
from reelqa.extract.decode.video import DecodeOptions
from reelqa.extract.pipeline.decoder_pool import has_nvdec

QUICK = settings(max_examples=40, deadline=None, derandomize=True, database=None)
FINE = {"qmin": "2", "qmax": "3", "g": "12"}
X265 = {"preset": "ultrafast", "crf": "12", "x265-params": "log-level=none:keyint=12:pools=none"}
FORMATS = {
    "b-frames.mp4": {},
    "open-gop.mp4": {"options": {"x264-params": "open-gop=1"}},
    "refresh.mp4": {"options": {"x264-params": "intra-refresh=1"}},
    "fragments.mp4": {"muxer_options": {"movflags": "frag_keyframe+empty_moov"}},
    "variable-rate.mp4": {"stamps": [n if n < 30 else 4 * n - 90 for n in range(60)]},
    "interlaced.mp4": {"options": {"flags": "+ildct+ilme"}},
    "bt709.mp4": {"colorspace": 1},
    "full-range.mp4": {"colorspace": 1, "color_range": 2},
    "444.MOV": {"pixel_format": "yuv444p"},
    "hevc.mp4": {"codec": "libx265", "options": X265, "pixel_format": "yuv420p10le"},
    "h264.avi": {"options": {"bf": "0"}},
    "b-frames.avi": {},
    "mpeg4.avi": {"codec": "mpeg4", "options": FINE | {"bf": "2"}},
    "mjpeg.avi": {"codec": "mjpeg", "options": FINE, "pixel_format": "yuvj420p"},
    "h264.mkv": {},
    "h264.ts": {},
    "raw.h264": {},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": FINE | {"bf": "2"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": FINE | {"b": "2M", "deadline": "realtime", "cpu-used": "8"}},
    "vp8.webm": {"codec": "libvpx", "options": {"qmax": "8", "b": "2M", "deadline": "realtime"}},
    "sorenson.flv": {"codec": "flv", "options": FINE},
    "h264.flv": {},
    "wmv2.wmv": {"codec": "wmv2", "options": FINE},
    "misnamed.gif": {"muxer": "mp4"},
    "-a name: é.mp4": {},
}


def evenly(frames: int, count: int = 16) -> list[int]:
    return [round(n * (frames - 1) / (count - 1)) if frames >= count else min(n, frames - 1) for n in range(count)]


def numbers(path: Path, count: int = 16) -> list[int | None]:
    return [number_on(frame) for frame in sample_frames(path, count)]


def colour_error(frames: np.ndarray) -> np.ndarray:
    """The worst error of each of the three colours and two greys."""
    return np.abs([cells(frame, 2, 5) - PATCHES for frame in frames]).max((0, 2))


def read(path: Path, wanted: list[int], options: DecodeOptions | None = None) -> list[np.ndarray]:
    return read_video(
        path, lambda opened: [shown.pixels for _, shown in opened.pictures(wanted)], options or DecodeOptions()
    )


def remux(source: Path, target: Path, change) -> Path:
    """Copy the packets for which `change(number, packet)` is true, as it leaves them."""
    with av.open(source) as reader, av.open(target, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for number, packet in enumerate(reader.demux(video=0)):
            if packet.size and change(number, packet):
                packet.stream = stream
                writer.mux(packet)
    return target


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    return {name: write_video(folder / name, numbered(60), **how) for name, how in FORMATS.items()}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_right_frames_and_colours(formats, name):
    frames = sample_frames(formats[name])
    assert frames.shape == (16, 96, 160, 3) and frames.dtype == np.uint8
    assert [number_on(frame) for frame in frames] == evenly(60)
    assert colour_error(frames).max() <= 8


@settings(QUICK, max_examples=150)
@given(st.sampled_from(list(FORMATS)), st.sets(st.integers(0, 59), max_size=6), st.booleans(), st.integers(1, 3))
def test_any_choice_of_frames_equals_a_full_decode(formats, name, wanted, held, threads):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(video, "HELD_BYTES", video.HELD_BYTES * held)
        ours = read(formats[name], sorted(wanted), DecodeOptions(threads=threads))
    everything = decode_all(formats[name])
    assert np.array_equal(ours, [everything[index] for index in sorted(wanted)])


@pytest.mark.parametrize("name", ["b-frames.mp4", "open-gop.mp4", "h264.avi", "hevc.mp4", "vp9.webm"])
def test_only_the_wanted_stretch_is_decoded(formats, name):
    ticks = []
    read(formats[name], [50], DecodeOptions(tick=lambda: ticks.append(1)))
    assert len(ticks) <= 61 + 24  # every packet is counted, and at most two groups are decoded


@pytest.mark.parametrize("frames", [1, 7, 16, 40])
def test_gifs_and_short_videos(tmp_path, frames):
    gif = write_gif(tmp_path / "a.gif", numbered(frames, width=163, height=97), duration=0)
    assert numbers(gif) == numbers(write_video(tmp_path / "a.mp4", numbered(frames))) == evenly(frames)
    gif.write_bytes(gif.read_bytes() + b"<!-- a server's comment -->")
    assert numbers(gif) == evenly(frames)


def test_an_edit_list_hides_frames(formats, tmp_path):
    def start_later(number, packet):
        packet.pts, packet.dts = packet.pts - 5 * packet.duration, packet.dts - 5 * packet.duration
        return True

    assert numbers(remux(formats["b-frames.mp4"], tmp_path / "a.mp4", start_later)) == [5 + n for n in evenly(55)]


@pytest.mark.parametrize("name", ["b-frames.mp4", "open-gop.mp4"])
def test_a_stream_that_starts_between_keyframes(formats, tmp_path, name):
    path = remux(formats[name], tmp_path / "a.mkv", lambda number, packet: number >= 3)
    assert numbers(path) == [12 + n for n in evenly(48)]


def test_wrong_timestamps_and_keyframe_flags_are_noticed(formats, tmp_path):
    def in_decoding_order(number, packet):
        packet.pts = packet.dts = number * packet.duration
        return True

    def all_keyframes(number, packet):
        packet.is_keyframe = True
        return True

    assert numbers(remux(formats["b-frames.mp4"], tmp_path / "a.mp4", in_decoding_order)) == evenly(60)
    mpeg4 = write_video(tmp_path / "b.mp4", numbered(60), "mpeg4", options=FINE)
    assert np.array_equal(sample_frames(remux(mpeg4, tmp_path / "c.mp4", all_keyframes)), sample_frames(mpeg4))


@pytest.mark.parametrize(
    ("matrix", "store"),
    [
        ((0, 1, -1, 0), np.rot90),  # a phone held upright: the player turns it clockwise
        ((0, -1, 1, 0), lambda frame: np.rot90(frame, -1)),
        ((-1, 0, 0, -1), lambda frame: np.rot90(frame, 2)),
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, 1, 0), lambda frame: frame.transpose(1, 0, 2)),
        ((0, -1, -1, 0), lambda frame: np.rot90(frame, 2).transpose(1, 0, 2)),
    ],
)
def test_rotated_and_mirrored_clips(tmp_path, matrix, store):
    frames = sample_frames(write_video(tmp_path / "a.mov", map(store, numbered(20)), matrix=matrix))
    assert frames.shape == (16, 96, 160, 3)
    assert [number_on(frame) for frame in frames] == evenly(20)


def test_pixels_that_are_not_square(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered(20, width=120), sample_aspect_ratio=Fraction(4, 3))
    assert sample_frames(path).shape == (16, 96, 160, 3) and numbers(path) == evenly(20)
    upright = map(np.rot90, numbered(20, height=64))
    turned = write_video(tmp_path / "b.mp4", upright, matrix=(0, 1, -1, 0), sample_aspect_ratio=Fraction(3, 2))
    assert sample_frames(turned).shape == (16, 96, 160, 3)


@pytest.mark.parametrize("first_stamp", [0, 20])
def test_a_size_change_in_mid_stream(tmp_path, first_stamp):
    small = write_video(tmp_path / "a.ts", numbered(20), options={"bf": "0"})
    stamps = range(first_stamp, first_stamp + 20)
    large = write_video(tmp_path / "b.ts", numbered(20, 20, width=320, height=192), stamps=stamps, options={"bf": "0"})
    small.write_bytes(small.read_bytes() + large.read_bytes())
    assert sample_frames(small).shape == (16, 96, 160, 3) and numbers(small) == evenly(40)


def test_transparent_parts_are_white(tmp_path):
    frames = np.zeros((3, 32, 32, 4), np.uint8)
    for number, frame in enumerate(frames):
        frame[:, 8 * number : 8 * number + 8] = (200, 40, 40, 255)
    expected = np.where(frames[..., 3:], frames[..., :3], 255)
    assert np.array_equal(sample_frames(write_gif(tmp_path / "a.gif", frames, disposal=2), 3), expected)
    assert np.array_equal(sample_frames(write_folder(tmp_path / "b", frames), 3), expected)
    first, *rest = map(Image.fromarray, frames)
    first.save(tmp_path / "c.apng", save_all=True, append_images=rest)
    assert np.array_equal(sample_frames(tmp_path / "c.apng", 3), expected)


def as_hdr(frame: np.ndarray, transfer: str) -> np.ndarray:
    """BT.709 levels as BT.2100 levels, with white at 203 cd/m2 (BT.2408)."""
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * (frame / 255) ** 2.4 @ to_bt2020.T
    if transfer == "pq":
        y = (nits / 10000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * y) / (1 + 18.6875 * y)) ** 78.84375
    else:
        luminance = np.maximum(nits @ [0.2627, 0.6780, 0.0593], 1e-9)[..., None] / 1000
        scene = nits / 1000 * luminance ** (-0.2 / 1.2)
        bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    return np.round(255 * signal).astype(np.uint8)


@pytest.mark.parametrize(("transfer", "tag"), [("hlg", 18), ("pq", 16)])
def test_hdr_is_converted(tmp_path, transfer, tag):
    frames = [as_hdr(frame, transfer) for frame in numbered(16)]
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": tag, "pixel_format": "yuv420p10le"}
    sampled = sample_frames(write_video(tmp_path / "a.mp4", frames, "libx265", options=X265, **tags))
    assert [number_on(frame) for frame in sampled] == evenly(16)
    assert (colour_error(sampled) <= [40, 40, 40, 5, 5]).all()


def test_frame_folders_go_by_number_and_skip_litter(tmp_path):
    write_folder(tmp_path, numbered(23), "frame{}.JPG")
    (tmp_path / "._frame1.JPG").write_bytes(b"\0\5\26\7")
    (tmp_path / "notes.txt").write_text("none")
    assert numbers(tmp_path) == evenly(23)
    (tmp_path / "frame22.JPG").write_bytes((tmp_path / "frame22.JPG").read_bytes()[:900])
    with pytest.raises(ReelError, match="frame22.JPG cannot be read"):
        sample_frames(tmp_path)


@pytest.mark.parametrize("share", [0.6, 0.95])
@pytest.mark.parametrize("name", ["a.gif", "a.mp4", "fragments.mp4", "h264.avi", "h264.mkv", "h264.flv", "wmv2.wmv"])
def test_a_cut_off_download_is_refused(formats, tmp_path, name, share):
    write_gif(tmp_path / "a.gif", numbered(20))
    write_video(tmp_path / "a.mp4", numbered(20))
    whole = formats.get(name, tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(ReelError, match=f"{name}.*(cut short|no decoder|no frame)"):
        sample_frames(tmp_path / name)


def test_what_is_no_video_is_refused_with_its_cause(formats, tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "page.gif").write_text("<!DOCTYPE html><html><body>Not Found</body></html>")
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe.mp4")
    with av.open(tmp_path / "sound.mp4", "w") as container:
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        silence.rate, stream = 8000, container.add_stream("aac", 8000)
        container.mux(stream.encode(silence) + stream.encode())
    whole = formats["b-frames.mp4"].read_bytes()
    middle, index = whole.index(b"moov") // 2, whole.index(b"moov") - 4
    (tmp_path / "zeros.mp4").write_bytes(whole[:middle] + bytes(index - middle) + whole[index:])
    causes = {
        "empty.mp4": "empty",
        "page.gif": "not a video",
        "folder": "no frames",
        "pipe.mp4": "neither a file",
        "sound.mp4": "holds no video",
        "zeros.mp4": "damaged",
        "absent.mp4": "No such file",
    }
    for name, cause in causes.items():
        with pytest.raises(ReelError, match=f"{name}: .*{cause}"):
            sample_frames(tmp_path / name)


def test_content_opens_no_other_file_or_address(tmp_path, monkeypatch):
    write_video(tmp_path / "other.ts", numbered(5))
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        for text in ("ffconcat version 1.0\nfile other.ts\n", playlist.format("other.ts"), playlist.format(address)):
            for name in ("a.mp4", "a.m3u8"):
                (tmp_path / name).write_text(text)
                with pytest.raises(ReelError, match="not a video"):
                    sample_frames(tmp_path / name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_limits(formats, tmp_path, monkeypatch):
    gif = bytearray(write_gif(tmp_path / "a.gif", numbered(2)).read_bytes())
    gif[6:10] = (12000).to_bytes(2, "little") * 2
    (tmp_path / "a.gif").write_bytes(gif)
    with pytest.raises(ReelError, match="frames exceed 67,108,864 pixels"):
        sample_frames(tmp_path / "a.gif")
    monkeypatch.setattr(picture, "MAX_FRAME_PIXELS", 100)
    with pytest.raises(ReelError, match="the limit is 100"):
        sample_frames(write_folder(tmp_path / "frames", numbered(1)))
    monkeypatch.setattr(integrity, "MAX_VIDEO_BYTES", 100)
    with pytest.raises(ReelError, match="bytes; the limit is 100"):
        sample_frames(formats["h264.mkv"])


@pytest.mark.parametrize(("width", "height"), [(160, 96), (97, 163), (40, 30), (333, 251)])
def test_crops_match_open_clips_transforms(width, height):
    from open_clip import image_transform

    pixels = np.asarray(Image.fromarray(draw(5, 40, 32) // 2 + 64).resize((width, height)))
    shown = Picture(pixels, width, height)
    crops = {"shortest": shown.centre(64, 64, "bicubic"), "squash": shown.scaled(64, 64)}
    for fit, ours in (crops | {"longest": shown.padded(64, "bicubic", 0)}).items():
        theirs = image_transform(64, False, (0, 0, 0), (1, 1, 1), resize_mode=fit)(Image.fromarray(pixels))
        assert np.abs(theirs.permute(1, 2, 0).numpy() * 255 - ours).max() <= 2.01


def sample(sampler, times, images, people=()):
    """The chunks of a video whose frame n is `images[n]`."""
    collector = sampler.collector("kind", SimpleNamespace(times=times, duration=times[-1] + 0.04), people)
    pictures = ((n, Picture(images[n], *images[n].shape[1::-1])) for n in sorted(collector.frames))
    return [chunk for frame in pictures if (chunk := collector.add(*frame))]


def pixels_of_rows(chunks) -> np.ndarray:
    return np.concatenate([chunk.pixels[chunk.items[chunk.item_of_row]] for chunk in chunks])


@QUICK
@given(st.integers(1, 200), st.integers(1, 80))
def test_uniform_frames_and_each_repeat_encoded_once(frames, still):
    images = [np.full((2, 2, 3), n // still, np.uint8) for n in range(frames)]
    [chunk] = sample(UniformFrames(count=16, crop=Crop(size=2)), np.arange(frames) / 25, images)
    assert chunk.sources.tolist() == evenly(frames)
    assert pixels_of_rows([chunk])[:, 0, 0, 0].tolist() == [n // still for n in evenly(frames)]
    assert len(chunk.items) == len({n // still for n in evenly(frames)})


@QUICK
@given(
    st.integers(1, 250),
    st.sampled_from([0.04, 1 / 3, 0.9]),
    st.integers(1, 40),
    st.integers(1, 5),
    st.sampled_from([16, 16, 3, 64]),
)
def test_windows_stream_in_bounded_chunks(frames, period, stride, still, window):
    times, images = np.arange(frames) * period, [np.full((2, 2, 3), n // still, np.uint8) for n in range(frames)]
    chunks = sample(Windows(rate=3, window=window, stride=stride, crop=Crop(size=2)), times, images)
    shown = [int(tick / 3 / period + 1e-6) for tick in range(999) if tick / 3 < times[-1] + 0.039]
    padded = shown[:1] * (window // 2) + shown + shown[-1:] * window
    expected = [[n // still for n in padded[centre : centre + window]] for centre in range(0, len(shown), stride)]
    assert pixels_of_rows(chunks)[:, :, 0, 0, 0].tolist() == expected
    assert np.concatenate([chunk.sources for chunk in chunks]).tolist() == shown[::stride]
    assert max(len(chunk.pixels) for chunk in chunks) <= max(CHUNK_IMAGES, window + stride)


def test_boxes_are_cut_from_the_frame_on_screen():
    images = [np.full((20, 30, 3), 10 * n, np.uint8) for n in range(3)]
    images[1][5:15, 20:] = 200
    boxes = [Box(0, 0, 9, 9), None, Box(20, 5, 99, 15), Box(40, 0, 50, 9), Box(3, 3, 3, 9), Box(-9, -9, 5, 5)]
    people = [Person(time, box=box) for time, box in zip([0.9, 1, 1, 1.5, 2, 7], boxes, strict=True)]
    [chunk] = sample(Boxes(size=4, interpolation="bilinear"), np.arange(3.0), images, people)
    assert chunk.sources.tolist() == [0, 2, 5]
    assert [np.unique(crop).tolist() for crop in chunk.pixels] == [[0], [200], [20]]
    assert (Picture(images[1], 60, 20).cut(Box(40, 5, 60, 15), 4, "bilinear") == 200).all()  # wide pixels


def awkward_files():
    manifest = Path(os.environ.get("REELQA_TEST_AWKWARD", ""), "manifest.tsv")
    if not manifest.is_file():
        return [pytest.param(*[None] * 6, marks=pytest.mark.skip(reason="$REELQA_TEST_AWKWARD is not set"))]
    rows = csv.reader(manifest.read_text().splitlines(), delimiter="\t")
    return [pytest.param(manifest.with_name(name), expect, *map(int, facts), id=name) for name, expect, *facts in rows]


@pytest.mark.parametrize(("path", "expect", "first", "count", "width", "height"), awkward_files())
def test_awkward_files(path, expect, first, count, width, height):
    if expect in ("error", "partial"):
        with pytest.raises(ReelError, match=path.name):
            sample_frames(path)
        return
    frames = sample_frames(path)
    assert frames.shape == (16, height, width, 3)
    assert [number_on(frame) for frame in frames] == [first + n for n in evenly(count)]
    colours = 255 if expect == "gray" else 40 if "hdr" in path.name else 5
    assert (colour_error(frames) <= [colours] * 3 + [5, 5]).all()


def real_clips(folder: Path) -> list[Path]:
    return [*folder.glob("gifs/*.gif"), *folder.glob("msvd/*/*.avi"), *sorted(folder.glob("msrvtt*/**/*.mp4"))[:8]]


def test_real_clips_equal_a_full_decode(real_data):
    assert len(real_clips(real_data)) >= 16
    for path in real_clips(real_data):
        everything = decode_all(path)
        wanted = sorted(set(evenly(len(everything))))
        assert read_video(path, lambda opened: len(opened.times), DecodeOptions()) == len(everything)
        assert np.array_equal(read(path, wanted), [everything[n] for n in wanted]), path


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")
def test_the_ffmpeg_program_turns_a_clip_the_same_way(tmp_path):
    import ffmpeg

    path = write_video(tmp_path / "a.mp4", numbered(16), matrix=(0, 1, -1, 0))
    raw, _ = (
        ffmpeg.input(str(path)).output("pipe:", format="rawvideo", pix_fmt="rgb24").run(capture_stdout=True, quiet=True)
    )
    theirs = np.frombuffer(raw, np.uint8).reshape(16, 160, 96, 3)
    assert np.abs(sample_frames(path).astype(int) - theirs).mean() < 2


class SoftwareSession:
    """Stands in for an NVDEC session, so that all but the hardware is tested without a GPU."""

    def __init__(self, **options):
        self.codec = av.CodecContext.create("h264", "r")

    def SetSeekPTS(self, pts):
        self.seek = pts

    def Decode(self, data):
        packet = av.Packet(ctypes.string_at(data.bsl_data, data.bsl)) if vars(data) else None
        if packet:
            packet.pts = data.pts
        for frame in self.codec.decode(packet):
            if frame.pts >= self.seek:
                planes = frame.to_ndarray(format="nv12")
                yield SimpleNamespace(getPTS=lambda frame=frame: frame.pts, __dlpack__=planes.__dlpack__)
        if not packet:
            self.codec.flush_buffers()


def stand_in(session) -> Nvdec:
    nvdec, codecs = Nvdec(0), SimpleNamespace(H264=None)
    nvdec._library = SimpleNamespace(CreateDecoder=session, PacketData=SimpleNamespace, cudaVideoCodec=codecs)
    nvdec._context = {}
    return nvdec


@pytest.fixture(params=["stand-in", "gpu"])
def nvdec(request):
    import torch

    if request.param == "gpu" and not (torch.cuda.is_available() and has_nvdec()):
        pytest.skip("needs a GPU and PyNvVideoCodec")
    return Nvdec(0) if request.param == "gpu" else stand_in(SoftwareSession)


def test_nvdec_gives_the_cpus_frames(formats, tmp_path, nvdec):
    odd = write_video(tmp_path / "odd.mp4", numbered(60, width=150, height=90), matrix=(0, 1, -1, 0))
    taken = set()
    for path in [*formats.values(), odd]:
        for wanted in (evenly(60), [14, 15, 50]):
            before = nvdec.decoded
            assert np.array_equal(read(path, wanted, DecodeOptions(nvdec=nvdec)), read(path, wanted)), path.name
            taken |= {path.name} if nvdec.decoded > before else set()
    assert taken >= {"b-frames.mp4", "h264.avi", "h264.mkv", "h264.ts", "bt709.mp4", "full-range.mp4", "odd.mp4"}
    assert not taken & {"interlaced.mp4", "open-gop.mp4", "444.MOV", "hevc.mp4"}


def test_nvdec_on_real_and_awkward_files(real_data, nvdec):
    awkward = [case.values[0] for case in awkward_files() if case.values[1] == "ok"]
    for path in real_clips(real_data) + [path for path in awkward if "hdr" not in path.name]:
        wanted = sorted(set(evenly(read_video(path, lambda opened: len(opened.times), DecodeOptions()))))
        assert np.array_equal(read(path, wanted, DecodeOptions(nvdec=nvdec)), read(path, wanted)), path.name
    assert nvdec.decoded >= 11


def test_wrong_frames_from_nvdec_are_not_used(formats):
    class Dimmed(SoftwareSession):
        def Decode(self, data):
            for frame in super().Decode(data):
                yield SimpleNamespace(getPTS=frame.getPTS, __dlpack__=(np.from_dlpack(frame) // 2).__dlpack__)

    nvdec, path = stand_in(Dimmed), formats["b-frames.mp4"]
    assert np.array_equal(read(path, [5, 30], DecodeOptions(nvdec=nvdec)), read(path, [5, 30])) and not nvdec.decoded


DRIVER_CALLS = [
    "cuInit",
    "cuDeviceGet",
    "cuDevicePrimaryCtxSetFlags_v2",
    "cuDevicePrimaryCtxRetain",
    "cuCtxSetCurrent",
    "cuStreamCreate",
]


@pytest.mark.parametrize("failing", [*DRIVER_CALLS, None])
def test_an_error_from_the_cuda_driver_leaves_decoding_to_the_cpu(formats, monkeypatch, capsys, failing):
    driver = SimpleNamespace(**{name: lambda *_, name=name: 2 * (name == failing) for name in DRIVER_CALLS})
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    nvdec, path = stand_in(SoftwareSession), formats["b-frames.mp4"]
    del nvdec._context
    for _ in range(2):
        assert np.array_equal(read(path, [5, 30], DecodeOptions(nvdec=nvdec)), read(path, [5, 30]))
    assert nvdec.decoded == (0 if failing else 2)
    assert capsys.readouterr().err.count(f"{failing} gave CUDA error 2") == bool(failing)

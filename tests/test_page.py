"""The web page in a real browser, never reloaded between steps, and the JSON behind it."""

import json
import random
import shutil
import signal
import socket
import tempfile
import threading
from contextlib import closing
from functools import cache
from http.client import HTTPConnection
from io import BytesIO
from pathlib import Path
from urllib.parse import urlsplit

import av
import numpy as np
import pytest
from browsing import HOSTILE, check_layout, chromium, post, visiting
from click.testing import CliRunner
from PIL import Image
from playwright.sync_api import expect
from toy import FAST, write_questions
from videos import PATCHES, cells, decode_all, number_on, numbered, write_folder, write_gif, write_video

from reelqa.cli import main
from reelqa.common.errors import ReelError
from reelqa.common.plugins import load_plugin
from reelqa.extract import extract, sample_frames
from reelqa.extract.decode import playable
from reelqa.infer import Answerer
from reelqa.infer.drawing import draw_clip
from reelqa.infer.page import serve, uploads
from reelqa.train import train

QUESTION = "what colour is it?"
ODD_NAME = "<img src=x id=mine> $blue$ 青.gif"
DROP = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.querySelector("h1").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, clip_model):
    folder, chance, colours = tmp_path_factory.mktemp("page"), random.Random(0), ["red", "blue"] * 12
    for number, colour in enumerate(colours):
        draw_clip(folder / f"data/{number}.gif", "circle", colour, colour, chance)
        (folder / f"data/{number}.srt").write_text(f"1\n00:00:00,000 --> 00:00:01,000\nit is {colour}\n")
    write_questions(
        folder / "data/questions.csv", [(number, QUESTION, colour) for number, colour in enumerate(colours)]
    )
    extract("colours", folder / "data", cache=folder / "cache", clip_model=clip_model)
    draw_clip(folder / ODD_NAME, "circle", "blue", "blue", chance)
    red, blue = (list(sample_frames(folder / f"data/{number}.gif", 8)) for number in (0, 1))
    write_video(folder / "both.mp4", red + blue, rate=10)
    shutil.copy(folder / "data/0.gif", folder / "red.gif")
    (folder / "broken.mp4").write_text("<html>not found</html>")
    (folder / "large.mp4").write_bytes(bytes(3 * 2**20))
    return folder


@pytest.fixture(scope="module")
def answerer(folder, roberta, gpt2):
    small = FAST | {"language_model": roberta, "epochs": 1}
    kinds = {
        "default": {"settings": small | {"width": 32, "epochs": 15}},
        "paper": {"settings": small, "recipe": "paper"},
        "classifier": {"settings": small | {"width": 32}, "head": "classifier"},
        "blind": {"settings": small | {"width": 32, "blind": True}},
        "gated": {"settings": small, "head": "gated"},
        "gpt2": {"settings": small | {"language_model": gpt2, "answer_tokens": 3}, "head": "gpt2"},
    }
    return cache(lambda kind: Answerer.load(train(out=folder / kind, cache=folder / "cache", **kinds[kind])))


@pytest.fixture
def held(tmp_path, monkeypatch):
    """The names of the files that the server holds."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: sorted(path.name for path in tmp_path.glob("reelqa-uploads-*/*/given/*"))


@pytest.fixture
def server(answerer, held):
    with closing(serve(answerer("default"), 0, max_upload=2**20)) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    with visiting(browser, server.local_url) as page:
        yield page


def choose(page, *paths):
    page.locator("#video").set_input_files(paths)


def drop(page, path):
    page.evaluate(DROP, [path.name, list(path.read_bytes())])


def ask(page, text):
    """By keyboard. Returns the answer's place in the list."""
    page.get_by_label("Question", exact=True).fill(text)
    page.keyboard.press("Enter")
    return page.locator("#answers > li").nth(-page.locator("#answers > li").count())


def evidence(item):
    item.get_by_text("Evidence", exact=True).first.press("Enter")
    expect(item.locator(".figure").first).to_be_visible()
    return [float(text) for text in item.locator(".figure").all_inner_texts()]


def expect_held(page, held, names):
    """The page deletes an upload without waiting for that."""
    for _ in range(200):
        if held() != names:
            page.wait_for_timeout(50)
    assert held() == names


def test_answers_pile_up_beside_their_video_until_another_is_dropped(page, folder, held, answerer):
    ask(page, QUESTION)
    expect(page.get_by_role("alert").filter(has_text="choose a video first")).to_be_visible()
    choose(page, folder / ODD_NAME)
    expect(page.get_by_role("heading", name=f"Questions about {ODD_NAME}")).to_be_visible()
    extractions = answerer("default")._rows.cache_info().misses
    expect(ask(page, QUESTION).locator("b")).to_have_text("blue")
    expect(page.locator("#announcer")).to_contain_text("blue, confidence")
    hostile = ask(page, HOSTILE)
    expect(hostile.locator("b")).to_be_visible()
    expect(page.locator("#answers .question")).to_have_text([HOSTILE, QUESTION])
    expect(page.locator("#answers .about")).to_have_text([ODD_NAME] * 2)
    assert answerer("default")._rows.cache_info().misses <= extractions + 1

    first = page.locator("#answers > li").last
    assert len(evidence(first)) == 16
    stated = first.locator(".answer").inner_text().removesuffix(" confident")
    expect(first.locator(".legend li").first).to_have_text(stated)
    expect(page.locator("#player")).to_be_visible()
    assert all(page.locator("img").evaluate_all("images => images.map(image => image.alt)"))
    check_layout(page, "page", [1280, 390])

    drop(page, folder / "red.gif")
    expect(page.locator("#answers > li")).to_have_count(0)
    expect(ask(page, QUESTION).locator("b")).to_have_text("red")
    expect(page.locator("body")).not_to_contain_text("blue$")
    expect_held(page, held, ["red.gif"])


def test_a_late_answer_for_the_old_video_is_discarded(page, folder, answerer, monkeypatch):
    begun, may_end, ask_many = threading.Event(), threading.Event(), answerer("default").ask_many

    def slowly(*arguments, **named):
        answers = ask_many(*arguments, **named)
        begun.set()
        assert may_end.wait(60)
        return answers

    monkeypatch.setattr(answerer("default"), "ask_many", slowly)
    choose(page, folder / ODD_NAME)
    ask(page, QUESTION)
    while not begun.is_set():
        page.wait_for_timeout(20)
    drop(page, folder / "red.gif")
    new = ask(page, QUESTION)
    expect(new).to_contain_text("Answering")
    may_end.set()
    expect(new.locator("b")).to_have_text("red")
    expect(page.locator("#answers .about")).to_have_text(["red.gif"])
    expect(page.locator("#announcer")).to_contain_text("red,")


def test_faults_look_like_faults_and_the_page_goes_on(page, folder, server, held):
    for name, message in ("broken.mp4", "Error: broken.mp4: not a video"), ("large.mp4", "larger than the limit, 1 MB"):
        choose(page, folder / name)
        expect(page.get_by_role("alert").filter(has_text=message)).to_be_visible()
    assert held() == []
    choose(page, folder / "red.gif")
    item = ask(page, "x" * 2001)
    expect(item.get_by_role("alert")).to_contain_text("the limit is 2,000")
    expect(item.locator("b")).to_have_count(0)
    check_layout(page, "page-fault", [390])
    page.get_by_text("Options and span").click()
    page.get_by_label("End, in seconds").fill("1")
    drop(page, folder / "broken.mp4")
    expect(page.locator("#video-error")).to_contain_text("broken.mp4")
    expect(page.locator("#answers .about")).to_have_text(["red.gif"])
    expect(page.get_by_label("End, in seconds")).to_have_value("1")
    expect(page.locator("#player")).to_be_visible()
    assert held() == ["red.gif"]
    for upload in list(server._uploads._held.values()):  # as after a day, or a restart
        server._uploads.remove(upload)
    page.route("**/api/videos", lambda route: route.abort(), times=1)
    expect(ask(page, QUESTION).get_by_role("alert")).to_be_visible()
    expect(ask(page, QUESTION).locator("b")).to_have_text("red")


def test_options_and_a_span(page, folder):
    choose(page, folder / "both.mp4")
    expect(page.locator("#player")).to_be_visible()
    page.get_by_text("Options and span").click()
    page.get_by_label("End, in seconds").fill("0.8")
    expect(ask(page, QUESTION).locator("b")).to_have_text("red")
    page.get_by_label("End, in seconds").fill("")
    page.evaluate("document.querySelector('video').currentTime = 0.8")
    page.get_by_role("button", name="Start here").click()
    page.get_by_label("Options to choose from").fill("Red\n\nBlue")
    item = ask(page, QUESTION)
    expect(item.locator("b")).to_have_text("Blue")
    expect(item).to_contain_text("both.mp4, from 0:00.80 to the end")
    expect(item).to_contain_text("among these options")
    expect(item).to_contain_text("Other options: Red")
    assert len(evidence(item)) == 8
    expect(item.locator(".frames li").first).to_contain_text("0:00.80")
    expect(page.locator("#film li")).to_have_count(8)
    check_layout(page, "page-options", [1280, 390])
    page.get_by_label("Start, in seconds").fill("9")
    expect(ask(page, QUESTION).get_by_role("alert")).to_contain_text("both.mp4: the span starts at 9 s")
    choose(page, folder / "red.gif")
    expect(page.get_by_label("Start, in seconds")).to_have_value("")


def test_it_plays_what_reelqa_reads_and_a_frame_seeks_to_itself(page, tmp_path):
    frames = numbered(46)
    videos = {
        "a.mp4, 0:01.84": [write_video(tmp_path / "a.mp4", frames)],
        "converted": [write_video(tmp_path / "a.avi", frames, "mpeg4", options={"bf": "2", "qmax": "2"})],
        "a.gif, 0:06.90. This is a converted": [write_gif(tmp_path / "a.gif", frames, [50, 250] * 23)],
        "late.mkv": [write_video(tmp_path / "late.mkv", frames, stamps=range(250, 296))],
        "late.mp4": [write_video(tmp_path / "late.mp4", frames, stamps=range(5, 51))],
        "46 frames": sorted(write_folder(tmp_path / "frames", frames).iterdir()),
    }
    for status, paths in videos.items():
        choose(page, *paths)
        expect(page.locator("#video-status")).to_contain_text(status)
        expect(page.locator("#player")).to_be_visible()
        for place in 5, 15, 0:
            page.locator("#film button").nth(place).click()
            page.wait_for_function("() => !document.querySelector('video').seeking")
            page.evaluate("Object.assign(document.querySelector('video'), {controls: false}).style.maxHeight = 'none'")
            shown = np.asarray(Image.open(BytesIO(page.locator("#player").screenshot())).convert("RGB"))
            assert number_on(shown) == 3 * place, (status, place)
        if "converted" in page.locator("#video-status").inner_text():
            assert np.abs(cells(shown, 2, 5) - PATCHES).max() < 12, status


@pytest.mark.parametrize("kind", ["paper", "classifier", "blind", "gpt2", "gated"])
def test_each_kind_of_run(kind, browser, answerer, folder):
    load_plugin(Path(__file__).parents[1] / "examples/gated_head.py")
    with closing(serve(answerer(kind), 0)) as server, visiting(browser, server.local_url) as page:
        choose(page, folder / "both.mp4")
        item = ask(page, "the " * 20 + QUESTION)
        expect(item.locator("b")).to_be_visible()
        expect(item.get_by_text("only a part")).to_have_count(int(kind == "paper"))
        if kind == "gpt2":
            expect(item).to_contain_text("trained with subtitles; none given")
            page.get_by_label("Subtitles").set_input_files(folder / "data/0.srt")
            drop(page, folder / "broken.mp4")
            expect(page.locator("#video-error")).to_contain_text("broken.mp4")
            item = ask(page, QUESTION)
            expect(item.locator("b")).to_be_visible()
            expect(item).to_contain_text("with 0.srt")
            expect(item).not_to_contain_text("none given")
        if kind == "blind":
            item.get_by_text("Evidence").click()
            expect(item).to_contain_text("cannot say what each frame adds")
            expect(page.locator("header")).to_contain_text("blind")
        else:
            assert len(evidence(item)) == 16
        expect(item.get_by_role("img", name="Confidence at each")).to_have_count(int(kind in ("paper", "blind")))
        check_layout(page, f"page-{kind}", [1280, 390])


def test_a_run_that_was_trained_on_options(browser, folder, roberta, clip_model, tmp_path):
    data = shutil.copytree(folder / "data", tmp_path / "data")
    rows = (f"{number},{QUESTION},it is red|it is blue,{'AB'[number % 2]}\n" for number in range(24))
    (data / "questions.csv").write_text("video,question,options,answer\n" + "".join(rows))
    extract(
        "choices", data, cache=(store := shutil.copytree(folder / "cache", tmp_path / "cache")), clip_model=clip_model
    )
    settings = FAST | {"language_model": roberta, "width": 32, "epochs": 1}
    answerer = Answerer.load(train(dataset="choices", out=tmp_path / "run", cache=store, settings=settings))
    expected = answerer.ask(folder / "both.mp4", QUESTION, candidates=["it is red", "it is blue"])
    with closing(serve(answerer, 0)) as server, visiting(browser, server.local_url) as page:
        choose(page, folder / "both.mp4")
        page.get_by_text("Options and span").click()
        page.get_by_label("Options to choose from").fill("it is red\nit is blue")
        item = ask(page, QUESTION)
        expect(item.locator(".answer")).to_have_text(f"{expected.answer} {expected.confidence:.0%} confident")
        assert len(evidence(item)) == 16
        expect(item.locator(".legend li")).to_have_count(2)
        check_layout(page, "page-choices", [1280, 390])


def test_json_is_what_ask_prints(server, folder, held):
    video, asked = folder / "both.mp4", {"question": [QUESTION, HOSTILE], "option": ["red", "blue"], "end": "0:01"}
    words = [folder / "default", video, *asked["question"], "--candidates", "red,blue", "--end", "1", "--json"]
    text = CliRunner().invoke(main, ["ask", *map(str, words)]).stdout
    printed = json.loads(text, parse_float=lambda number: pytest.approx(float(number), abs=0.005))  # bf16's rounding
    response = post(server, "ask", {"video": video}, **asked)
    assert (response.status_code, response.json(), held()) == (200, printed, [])
    stored = post(server, "videos", {"video": video})
    assert (stored.status_code, stored.json()["duration"]) == (201, pytest.approx(1.6))
    assert post(server, "ask", video_id=stored.json()["video_id"], **asked).json() == printed
    assert request(server, "DELETE", f"/api/videos/{stored.json()['video_id']}").status == 204 and held() == []


def request(server, method, path, **headers):
    with closing(HTTPConnection(urlsplit(server.local_url).netloc)) as connection:
        connection.request(method, path, headers=headers)
        return connection.getresponse()


def test_each_refusal_has_its_status_and_cause(server, folder, held, tmp_path):
    video = {"video": folder / "red.gif"}
    refusals = [
        (400, "send either a file", post(server, "ask", question="what")),
        (400, "video is not taken as a text", post(server, "ask", video=str(folder / "red.gif"), question="what")),
        (400, "0 questions", post(server, "ask", video)),
        (400, "51 questions", post(server, "ask", video, question=["what"] * 51)),
        (400, "options is not taken", post(server, "ask", video, question="what", options="a")),
        (400, "end is given more than once", post(server, "ask", video, question="what", end=[1, 2])),
        (400, "give one video", post(server, "ask", {"video": [folder / "red.gif", folder / "both.mp4"]})),
        (404, "upload it again", post(server, "ask", video_id="../..", question="what")),
        (404, "not found", post(server, "asked")),
        (413, "1 MB", post(server, "ask", {"video": folder / "large.mp4"}, question="what")),
        (422, "broken.mp4: not a video", post(server, "ask", {"video": folder / "broken.mp4"}, question="what")),
        (422, "the only option", post(server, "ask", video, question="what", option="red, blue")),
        (422, "the question is empty", post(server, "ask", video, question=" ")),
        (422, "cannot use 0.srt", post(server, "ask", video | {"subtitles": folder / "data/0.srt"}, question="what")),
    ]
    for status, cause, response in refusals:
        assert response.status_code == status and cause in response.json()["error"], response.text
        assert str(tmp_path) not in response.text
    refused = request(server, "GET", "/api/ask")
    assert refused.status == 405 and "POST" in refused.headers["Allow"] and held() == []


def test_only_loopback_names_and_its_own_origin_are_served(server, folder, held):
    own = server.local_url.rstrip("/")
    assert own.startswith("http://127.0.0.1:")
    hosts = dict.fromkeys(["localhost:9000", "LOCALHOST", "[::1]:7860"], 200)
    hosts |= dict.fromkeys(["example.com", "localhost.example.com", "127.0.0.1.example.com:80", "x@localhost", ""], 403)
    assert {host: request(server, "GET", "/", Host=host).status for host in hosts} == hosts
    for origin in "https://example.com", "null", "http://127.0.0.1:1", f"{own}.example.com":
        assert post(server, "videos", {"video": folder / "red.gif"}, {"Origin": origin}).status_code == 403
    assert held() == []
    assert post(server, "videos", {"video": folder / "red.gif"}, {"Origin": own}).status_code == 201


def test_an_uploads_name_cannot_choose_its_place_and_old_uploads_go(server, folder, held, monkeypatch):
    class Named:
        name, read_bytes = "../../" + "é" * 200 + ".gif", (folder / "red.gif").read_bytes

    assert post(server, "videos", {"video": Named}).status_code == 201 and held() == ["é" * 125 + ".gif"]
    monkeypatch.setattr(uploads, "KEPT_SECONDS", 0)
    server._uploads.remove_old()
    server._http.shutdown()
    assert held() == []


def test_a_port_in_use_is_named(answerer):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ReelError, match="in use.*another --port"):
        serve(answerer("default"), taken.getsockname()[1])


def test_uploads_are_deleted_when_the_terminal_closes(folder, answerer, held, monkeypatch, usual_handlers):
    seen = []

    def visit(server):
        try:
            post(server, "videos", {"video": folder / "red.gif"})
            seen.extend(held())
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGHUP)

    def serve_a_visitor(answerer, port):
        server = serve(answerer, 0)
        threading.Thread(target=visit, args=[server]).start()
        return server

    monkeypatch.setattr("reelqa.infer.page.serve", serve_a_visitor)
    run = str(answerer("default").run.folder)
    assert CliRunner().invoke(main, ["serve", run], catch_exceptions=False).exit_code == 0
    assert seen == ["red.gif"] and held() == []


def test_the_playable_copy_has_the_frames_that_the_models_get_at_their_times(tmp_path, monkeypatch):
    stamps = np.cumsum([1, 4] * 15).tolist()
    turned = write_video(tmp_path / "a.mp4", numbered(30), stamps=stamps, matrix=(0, 1, -1, 0))
    playable.write_playable(turned, copy := tmp_path / "copy.mp4", lambda: None)
    difference = sample_frames(copy, 30).astype(int) - sample_frames(turned, 30)
    assert np.abs(difference).mean() < 4
    with av.open(copy) as container:
        assert [frame.time for frame in container.decode()] == pytest.approx([(s - 1) / 25 for s in stamps])
    monkeypatch.setattr(playable, "MOST_FRAMES", 10)
    playable.write_playable(write_gif(tmp_path / "a.gif", numbered(30, width=1281, height=99)), copy, lambda: None)
    assert [(number_on(frame), frame.shape) for frame in decode_all(copy)] == [
        (n, (50, 640, 3)) for n in range(0, 30, 3)
    ]

"""The web page, in a real browser."""

import random
import shutil
import signal
import threading

import pytest
from click.testing import CliRunner
from gradio_client import Client, handle_file
from playwright.sync_api import expect, sync_playwright
from toy import FAST, write_questions

from reelqa.cli import main
from reelqa.extract import extract
from reelqa.infer import Answerer
from reelqa.infer.drawing import draw_clip
from reelqa.infer.page import respond, serve
from reelqa.train import train

QUESTION = "<b id=mine>what</b> colour is it?"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, clip_model):
    folder, chance, colours = tmp_path_factory.mktemp("page"), random.Random(0), ["red", "blue"] * 12
    for number, colour in enumerate(colours):
        draw_clip(folder / f"data/{number}.gif", "circle", colour, colour, chance)
    write_questions(
        folder / "data/questions.csv", [(number, QUESTION, colour) for number, colour in enumerate(colours)]
    )
    extract("colours", folder / "data", cache=folder / "cache", clip_model=clip_model)
    draw_clip(folder / "new.gif", "circle", "blue", "blue", chance)
    return folder


def test_upload_ask_and_read_the_answer(folder, roberta):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    settings = FAST | {"language_model": roberta, "width": 32, "epochs": 15}
    answerer = Answerer.load(train(out=folder / "run", cache=folder / "cache", settings=settings))
    (folder / "broken.mp4").write_text("<html>not found</html>")
    (folder / "large.mp4").write_bytes(bytes(2**21))
    app, elsewhere = serve(answerer, max_upload=2**20), []
    assert app.local_url.startswith("http://127.0.0.1:")
    try:
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
            expect.set_options(timeout=60_000)
            page.route(
                lambda url: not url.startswith(app.local_url), lambda r: (elsewhere.append(r.request.url), r.abort())
            )

            def upload(name):
                page.goto(app.local_url)
                page.locator("#video input[type=file]").set_input_files(folder / name)

            def ask(text):
                expect(page.locator("#video .file-preview")).to_be_visible()
                page.get_by_label("Questions, one a line").fill(text)
                page.get_by_role("button", name="Ask").click()

            upload("new.gif")
            ask(QUESTION)
            expect(page.locator("#answers b")).to_have_text("blue")
            expect(page.locator("#answers")).to_contain_text(QUESTION)
            expect(page.locator("#mine")).to_have_count(0)
            expect(page.locator("#plot img")).to_be_visible()
            ask("one?\ntwo?")
            expect(page.locator("#answers b")).to_have_count(2)
            assert answerer._rows.cache_info().misses == 1

            upload("broken.mp4")
            ask("what?")
            expect(page.locator("#answers")).to_contain_text("broken.mp4: ")
            upload("large.mp4")
            expect(page.get_by_text("exceed").first).to_be_visible()
    finally:
        app.close()
    assert not elsewhere


def test_a_generator_gets_its_sentence_and_the_frames(folder, gpt2):
    settings = FAST | {"language_model": gpt2, "epochs": 1, "answer_tokens": 3}
    answerer = Answerer.load(train("gpt2", out=folder / "writer", cache=folder / "cache", settings=settings))
    shown, picture = respond(answerer, str(folder / "new.gif"), QUESTION, None, None)
    assert "&lt;b id=mine&gt;" in shown and "%" in shown and picture.width == 1000


def test_the_page_says_what_it_cut_and_deletes_uploads_when_its_terminal_closes(folder, roberta, tmp_path, monkeypatch):
    settings = FAST | {"language_model": roberta, "epochs": 1}
    run = train(out=folder / "paper", cache=folder / "cache", recipe="paper", settings=settings)
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(uploads := tmp_path / "uploads"))
    shown, held = [], []

    def visit(address):
        try:
            client = Client(address, verbose=False, download_files=False)
            for question in QUESTION[-13:], "the " * 60 + QUESTION:
                shown.append(client.predict(handle_file(folder / "new.gif"), question, None, None, api_name="/ask")[0])
            held.extend(uploads.rglob("*.gif"))
            client.close()
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGHUP)

    def serve_a_visitor(*arguments):
        app = serve(*arguments)
        assert signal.getsignal(signal.SIGHUP) != signal.SIG_DFL  # which would end the tests
        threading.Thread(target=visit, args=[app.local_url]).start()
        return app

    monkeypatch.setattr("reelqa.infer.page.serve", serve_a_visitor)
    assert CliRunner().invoke(main, ["serve", str(run.folder)], catch_exceptions=False).exit_code == 0
    assert ["only a part" in answer for answer in shown] == [False, True]
    assert held and not list(uploads.rglob("*.gif"))

"""What each address does. The page itself uses the same ones as a program would."""

import math
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from flask import Flask, Response, jsonify, request, send_file
from PIL import Image
from werkzeug.exceptions import BadRequest, Forbidden, HTTPException, RequestEntityTooLarge

from reelqa.common.datasets import FRAME_SUFFIXES
from reelqa.common.errors import ReelError
from reelqa.common.limits import MAX_OPTIONS, MAX_QUESTION_CHARS
from reelqa.common.web import picture_url, render_page
from reelqa.extract.decode.frames import video_extent
from reelqa.infer.answerer import Answerer
from reelqa.infer.explanation import Answer
from reelqa.train.runs.folder import short_name

from .uploads import Upload, Uploads, by_own_name

MAX_QUESTIONS = 50
MAX_PARTS = 1000  # of a form: its files and other fields
FORM_BYTES = 2**20  # that a request may have beside its video
THUMBNAIL = 320  # pixels, at most
LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.I)  # on any port, as through an SSH tunnel
ONE_TEXT = ("video_id", "start", "end", "decoding")
MANY_TEXTS = ("question", "option")
SIDE_FILES = ("subtitles", "metadata")


def make_app(answerer: Answerer, uploads: Uploads, model_thread: Executor, max_upload: int) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config.update(MAX_CONTENT_LENGTH=max_upload + FORM_BYTES, MAX_FORM_PARTS=MAX_PARTS)
    app.json.sort_keys = False  # type: ignore[attr-defined]
    page = _page(answerer, max_upload)
    app.before_request(_refuse_other_sites)
    app.after_request(_with_safe_headers)

    def by_model[T](work: Callable[..., T], *arguments: Any, **named: Any) -> T:
        return model_thread.submit(work, *arguments, **named).result()

    def answers(video: Path, inputs: dict[str, Any], most: int) -> list[Answer]:
        choices = {"candidates": _options(), "decoding": request.form.get("decoding")}
        return by_model(answerer.ask_many, video, _questions(most), **choices, **inputs)

    def shown_frames(video: Path, inputs: dict[str, Any]) -> list[dict[str, Any]]:
        frames = by_model(answerer.timed_frames, video, **inputs)
        assert frames
        return [{"time": time, "picture": _thumbnail(pixels)} for pixels, time in zip(*frames, strict=True)]

    @app.errorhandler(HTTPException)
    def refused(error: HTTPException) -> tuple[Response, int, list[tuple[str, str]]]:
        too_large = f"the limits are {_size(max_upload)} and {MAX_PARTS:,} files or fields"
        cause = too_large if isinstance(error, RequestEntityTooLarge) else error.description
        headers = [(name, value) for name, value in error.get_headers() if name == "Allow"]
        return jsonify(error=cause), error.code or 500, headers

    @app.errorhandler(ReelError)
    def cannot_be_answered(error: ReelError) -> tuple[Response, int]:
        return jsonify(error=str(error)), 422

    @app.errorhandler(OSError)
    def cannot_be_stored(error: OSError) -> tuple[Response, int]:
        return jsonify(error=f"the server cannot store or read the upload: {error.strerror}"), 507

    @app.get("/")
    def index() -> str:
        return page

    @app.post("/api/videos")
    def add_video() -> tuple[Response, int]:
        if not (files := request.files.getlist("video")):
            raise BadRequest("send a file as video, in a multipart form")
        upload = uploads.add(files)
        try:
            with by_own_name(upload):
                origin, duration = video_extent(upload.path)
        except ReelError:
            uploads.remove(upload)
            raise
        return jsonify(video_id=upload.id, duration=duration, first_timestamp=origin), 201

    @app.delete("/api/videos/<id>")
    def remove_video(id: str) -> tuple[str, int]:
        uploads.remove(uploads.find(id))
        return "", 204

    @app.get("/api/videos/<id>/playable.mp4")
    def playable(id: str) -> Response:
        return send_file(uploads.find(id).playable())

    @app.post("/api/ask")
    def ask() -> Response:
        with _subject(uploads) as (video, inputs):
            return jsonify([answer.as_json() for answer in answers(video, inputs, MAX_QUESTIONS)])

    @app.post("/api/frames")
    def frames() -> Response:
        with _subject(uploads) as (video, inputs):
            return jsonify(shown_frames(video, inputs))

    @app.post("/api/explain")
    def explain() -> Response:
        with _subject(uploads) as (video, inputs):
            [answer] = answers(video, inputs, most=1)
            found = by_model(answerer.explain, video, answer, _options(), **inputs)
            pictures = shown_frames(video, inputs)
        return jsonify(vars(found) | {"answer": found.answer.as_json(), "bars": found.bars, "frames": pictures})

    return app


def _page(answerer: Answerer, max_upload: int) -> str:
    run = answerer.run
    return render_page(
        Path(__file__).with_name("page.html"),
        allowed="connect-src 'self'; media-src 'self' blob:",
        run=run,
        name=short_name(run.folder),
        datasets=[ref.partition("@")[0] for ref in run.datasets],
        side_files=answerer.side_files,
        data={
            "maxUpload": max_upload,
            "limit": _size(max_upload),
            "frameSuffixes": FRAME_SUFFIXES,
            "calibratesOptions": run.calibration_of("options") is not None,
        },
    )


def _refuse_other_sites() -> None:
    """Any site that the user visits could post to this address, or have its own name lead here."""
    host = request.headers.get("Host", "")
    if not LOOPBACK.fullmatch(host):
        raise Forbidden("this server answers only as localhost, 127.0.0.1 or [::1]")
    if request.headers.get("Origin", f"http://{host}").lower() != f"http://{host}".lower():
        raise Forbidden("this server answers no page but its own")


def _with_safe_headers(response: Response) -> Response:
    response.headers["Content-Security-Policy"] = "frame-ancestors 'none'"
    response.headers["Cross-Origin-Resource-Policy"] = "same-origin"
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers["Cache-Control"] = "no-store"
    return response


@contextmanager
def _subject(uploads: Uploads) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The request's video, and what else `ask` takes about it. Files that came with it are deleted afterwards."""
    _require_known_fields()
    with ExitStack() as stack:

        def received(field: str) -> Upload:
            upload = uploads.add(request.files.getlist(field))
            stack.callback(uploads.remove, upload)
            return upload

        if ("video" in request.files) == ("video_id" in request.form):
            raise BadRequest("send either a file as video or a video_id, in a multipart form")
        video = received("video") if "video" in request.files else uploads.find(request.form["video_id"])
        side_files = {field: received(field) for field in SIDE_FILES if field in request.files}
        for upload in video, *side_files.values():
            stack.enter_context(by_own_name(upload))
        span = {side: request.form.get(side) for side in ("start", "end")}
        yield video.path, span | {field: upload.path for field, upload in side_files.items()}


def _require_known_fields() -> None:
    """A mistyped one would else give an answer to something other than what was asked."""
    texts, files = (*MANY_TEXTS, *ONE_TEXT), ("video", *SIDE_FILES)
    for given, known, sort in (request.form, texts, "text"), (request.files, files, "file"):
        if unknown := [field for field in given if field not in known]:
            raise BadRequest(
                f"{unknown[0]} is not taken as a {sort}. Texts: {', '.join(texts)}. Files: {', '.join(files)}."
            )
        if twice := [field for field in (*ONE_TEXT, *SIDE_FILES) if len(given.getlist(field)) > 1]:
            raise BadRequest(f"{twice[0]} is given more than once")


def _questions(most: int) -> list[str]:
    questions = request.form.getlist("question")
    if not 0 < len(questions) <= most:
        raise BadRequest(f"there are {len(questions):,} questions: send from 1 to {most}, each as question")
    return questions


def _options() -> list[str]:
    options = request.form.getlist("option")
    if len(options) > MAX_OPTIONS or any(len(option) > MAX_QUESTION_CHARS for option in options):
        raise BadRequest(f"the limit is {MAX_OPTIONS} options of {MAX_QUESTION_CHARS:,} characters")
    return options


def _thumbnail(pixels: np.ndarray) -> str:
    return picture_url(Image.fromarray(pixels).reduce(math.ceil(max(pixels.shape) / THUMBNAIL)))


def _size(count: int) -> str:
    return f"{count / 2**30:g} GB" if count >= 2**30 else f"{count / 2**20:g} MB"

"""`serve`: a web page on this machine's loopback address, with no sharing and no telemetry."""

import html
import io
import os
from pathlib import Path
from typing import Any

from PIL import Image

from reelqa.common.errors import ReelError
from reelqa.common.limits import MAX_UPLOAD_BYTES

from .answerer import Answer, Answerer
from .plot import plot_trace

MAX_QUESTIONS = 50
STYLE = ".answer { margin: 0 0 1rem; overflow-wrap: anywhere } .answer b { font-size: 1.4em } .quiet { opacity: .7 }"


def _answer_html(answer: Answer) -> str:
    others = ", ".join(f"{text} {confidence:.0%}" for text, confidence in answer.candidates[1:])
    lacking = ", ".join(name.partition(" (")[0] for name in answer.lacking)
    asides = [f"next: {others}"] * bool(others) + [f"This run was trained with {lacking}; none given."] * bool(lacking)
    if answer.shortened:
        asides.append("The input was too long for this run, so the model read only a part of it.")
    return (
        f'<p class="answer">{html.escape(answer.question)}<br><b>{html.escape(answer.answer)}</b> '
        f"{answer.confidence:.0%}"
        + "".join(f'<br><span class="quiet">{html.escape(aside)}</span>' for aside in asides)
        + "</p>"
    )


def respond(
    answerer: Answerer, video: str | None, text: str, subtitles: str | None, metadata: str | None
) -> tuple[str, Image.Image | None]:
    """The answers as HTML, and a picture: the last question's plot, or else the frames."""
    questions = [line for line in text.splitlines() if line.strip()]
    try:
        if not video or not questions:
            raise ReelError("Add a video and a question first.")
        if len(questions) > MAX_QUESTIONS:
            raise ReelError(f"That is {len(questions):,} questions; the page takes {MAX_QUESTIONS} at a time.")
        answers = answerer.ask_many(video, questions, subtitles=subtitles, metadata=metadata)
        trace = answerer.explain(video, questions[-1]) if answerer.head.explains else None
        picture = io.BytesIO()
        plot_trace(questions[-1], trace, answerer.frames(video)).savefig(picture, format="png", dpi=100)
    except ReelError as error:
        message = str(error)
        for upload in filter(None, (video, subtitles, metadata)):
            message = message.replace(upload, Path(upload).name)  # the server's folders mean nothing to the visitor
        return f'<p class="answer" role="alert">{html.escape(message)}</p>', None
    return "".join(map(_answer_html, answers)), Image.open(picture)


def serve(answerer: Answerer, port: int | None = None, max_upload: int = MAX_UPLOAD_BYTES) -> Any:
    """Start serving, and return the Gradio app: see its `local_url`, `block_thread()` and `close()`."""
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    try:
        import gradio as gr
    except ImportError as error:
        raise ReelError("the web page needs Gradio: pip install gradio") from error

    _ = answerer.extractor  # or the page would start, and refuse every video
    run, side_files = answerer.run, answerer.side_files
    with gr.Blocks(title="reelqa", analytics_enabled=False, delete_cache=(3600, 86400)) as page:
        about = f"{run.folder.resolve().name}: {run.head} head, trained on {run.dataset.partition('@')[0]}"
        gr.HTML(f'<h1>reelqa</h1><p class="quiet">{html.escape(about)}</p>')
        with gr.Row():
            with gr.Column():
                video = gr.File(label=f"Video, up to {max_upload / 2**20:,.0f} MB", height=150, elem_id="video")
                subtitles = gr.File(label="Subtitles (SRT or WebVTT)", height=110, visible="subtitles" in side_files)
                metadata = gr.File(label="People and boxes (CSV)", height=110, visible="people" in side_files)
                questions = gr.Textbox(label="Questions, one a line", lines=3)
                button = gr.Button("Ask", variant="primary")
            answers = gr.HTML(elem_id="answers")
        picture = gr.Image(show_label=False, interactive=False, format="png", elem_id="plot", buttons=["download"])
        button.click(
            lambda *values: respond(answerer, *values),
            [video, questions, subtitles, metadata],
            [answers, picture],
            api_name="ask",
        )
    try:
        page.launch(
            server_name="127.0.0.1",
            server_port=port,
            share=False,
            max_file_size=max_upload,
            prevent_thread_lock=True,
            theme=gr.themes.Base(font=["system-ui", "sans-serif"], font_mono=["monospace"]),  # no fonts from the web
            css=STYLE,
            footer_links=[],
            ssr_mode=False,
            quiet=True,
        )
    except OSError as error:
        raise ReelError(
            f"cannot serve on port {port or 'from 7860 up'}: it is in use. Choose another --port."
        ) from error
    return page

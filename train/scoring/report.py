"""report.html: one self-contained page."""

import base64
import io
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reelqa.common.errors import ReelError
from reelqa.common.records import Question
from reelqa.train.data.corpus import Corpus
from reelqa.train.engine.loop import best_epoch
from reelqa.train.runs.record import Run

from .figures import caveats, confusions, group_table, headlines

FrameLoader = Callable[..., np.ndarray]  # a video, a count and any span, to uint8 [count, H, W, 3]

EXAMPLES = 6  # right ones, and as many wrong ones
STRIP_FRAMES = 4


def render_report(
    run: Run,
    metrics: dict[str, Any],
    rows: Sequence[dict[str, Any]],
    questions: Sequence[Question],
    corpus: Corpus,
    frames: FrameLoader | None,
) -> str:
    import jinja2

    def examples(correct: bool) -> list[dict[str, Any]]:
        pool = [i for i, row in enumerate(rows) if row["correct"] == correct and row["prediction"] is not None]
        chosen = random.Random(0).sample(pool, min(len(pool), EXAMPLES))
        return [rows[index] | {"strip": _strip(corpus, questions[index], frames)} for index in chosen]

    template = Path(__file__).with_name("report.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True).render(
        run=run,
        name=run.folder.resolve().name,
        metrics=metrics,
        caveats=caveats(metrics),
        headlines=headlines(metrics),
        bars={"this run": metrics["accuracy"]} | metrics["baselines"],
        groups=group_table(metrics),
        kept=best_epoch(run.history or [])["epoch"],
        origin=run.began_from and Path(run.began_from["folder"]).name,
        curves=_curves(run.history or []),
        confusions=confusions(rows, 10),
        examples={"Right answers": examples(True), "Wrong answers": examples(False)},
    )


def _data_url(kind: str, save: Callable[[io.BytesIO], object]) -> str:
    buffer = io.BytesIO()
    save(buffer)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _curves(history: list[dict[str, Any]]) -> str:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(9, 2.6), layout="constrained")
    best = best_epoch(history)
    for axes, key, title in zip(figure.subplots(1, 2), ("loss", "val"), ("Training loss", "Score on val"), strict=True):
        axes.plot(
            [entry["epoch"] for entry in history],
            np.array([entry[key] for entry in history], float),
            ".-",
            color="#2b6cb0",
        )
        axes.plot([best["epoch"]], np.array([best[key]], float), "o", color="#dd6b20", label="epoch kept")
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="best")
    return _data_url("svg+xml", lambda buffer: figure.savefig(buffer, format="svg"))


def _strip(corpus: Corpus, question: Question, frames: FrameLoader | None) -> str | None:
    """A few frames side by side; of a scene, those of its middle shot."""
    from PIL import Image

    middle = question.video_ids[len(question.video_ids) // 2]
    if frames is None or (path := corpus.file_of(middle)) is None:
        return None
    try:
        image = Image.fromarray(np.hstack(list(frames(path, STRIP_FRAMES, *filter(None, [question.span])))))
    except (ReelError, OSError):
        return None  # the scores come from the cache, whatever has become of the file
    image.thumbnail((640, 120))
    return _data_url("jpeg", lambda buffer: image.save(buffer, "JPEG", quality=80))

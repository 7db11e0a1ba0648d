"""`demo`: the whole job on small drawn clips, in a folder and cache of its own."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reelqa.common.errors import ReelError
from reelqa.common.files import write_bytes
from reelqa.common.progress import note
from reelqa.extract import extract, sample_frames
from reelqa.train import evaluate, train
from reelqa.train.runs.folder import is_vacant
from reelqa.train.scoring.figures import describe

from .answerer import Answerer
from .drawing import FIRST, LAST, SHAPE, draw_clip, draw_set
from .plot import plot_trace, save_plot

MARK = "made-by-reelqa-demo"


def demo(
    folder: Path | str = "reelqa-demo",
    device: str = "auto",
    clip_model: str = "ViT-B-32",
    settings: Mapping[str, Any] | None = None,
) -> str:
    """Draw, extract, train, evaluate and ask. Returns the results as text. Run again, it reuses what is there."""
    folder = Path(folder)
    if not (is_vacant(folder) or (folder / MARK).exists()):
        raise ReelError(f"{folder} holds other files: give the demo a new folder with --out")
    write_bytes(folder / MARK, b"")
    cache, clip = folder / "cache", folder / "unseen.gif"
    note(f"Drawing clips in {folder / 'data'}")
    draw_set(folder / "data")
    draw_clip(clip, "triangle", "red", "blue", random.Random(1))
    summary = extract("shapes", folder / "data", cache=cache, clip_model=clip_model, device=device)
    if summary.failed:
        raise ReelError(str(summary))
    note(str(summary))
    run = train("diffusion", "shapes", folder / "run", cache=cache, settings=settings, device=device, resume=True)
    metrics = evaluate(run, cache=cache, device=device, frames=sample_frames)
    answerer = Answerer.load(run, device, cache)
    answers = answerer.ask_many(clip, [SHAPE, FIRST, LAST])
    save_plot(plot_trace(LAST, answerer.explain(clip, answers[-1]), answerer.frames(clip)), folder / "steps.png")
    return "\n\n".join(
        [
            describe(metrics),
            f"{clip} is a new clip of a red triangle that turns blue:\n" + "\n".join(map(str, answers)),
            f"See {run.folder / 'test/report.html'} and {folder / 'steps.png'}, or try `reelqa serve {run.folder}`.",
        ]
    )

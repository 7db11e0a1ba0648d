"""One answer as a picture: each frame's evidence for it, and the diffusion paper's Figure 6."""

import math
import textwrap
from pathlib import Path

import numpy as np
from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from PIL import Image

from reelqa.common.errors import ReelError
from reelqa.common.files import replacing

from .explanation import Explanation

FORMATS = ("png", "svg", "pdf", "jpg")
COLUMNS = 8
FOR, AGAINST = "#2b6cb0", "#c05621"
OTHER_SCRIPTS = ("Noto Sans CJK JP", "PingFang SC", "Arial Unicode MS", "WenQuanYi Zen Hei", "Noto Emoji", "Symbola")


def plot_trace(question: str, explanation: Explanation | None, frames: np.ndarray | None) -> Figure:
    """frames: uint8 [count, H, W, 3], from `Answerer.frames`. Either part can be left out."""
    has_steps = bool(explanation and explanation.probabilities)
    has_frames = frames is not None or bool(explanation and explanation.evidence)
    if not (has_frames or has_steps):
        raise ReelError("there is nothing to plot: the video's file is not at hand, and the run has no denoising steps")
    title = textwrap.wrap(question, 90, max_lines=3)
    if explanation:
        title.append(f"{_short(explanation.answer.answer, 80)}  ({explanation.answer.confidence:.0%})")
    heights = [_frames_height(frames)] * has_frames + [3.2] * has_steps
    with rc_context({"text.parse_math": False, "text.usetex": False, "font.family": _fonts()}):  # a "$" stays one
        figure = Figure(figsize=(10, sum(heights) + 0.25 * len(title)), layout="constrained")
        figure.suptitle("\n".join(title))
        parts = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        if has_frames:
            _frames(parts[0], frames, explanation)
        if explanation and has_steps:
            _steps(parts[-1], explanation)
    return figure


def _frames_height(frames: np.ndarray | None) -> float:
    """In inches, with each line's times and bars."""
    count, height, width = (2 * COLUMNS, 3, 4) if frames is None else frames.shape[:3]
    return 0.3 + math.ceil(count / COLUMNS) * (0.8 + min(1.2 * height / width, 1.6))


def _fonts() -> list[str]:
    installed = font_manager.get_font_names()
    return ["DejaVu Sans", *(name for name in OTHER_SCRIPTS if name in installed)]


def _short(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _steps(figure: SubFigure, explanation: Explanation) -> None:
    axes = figure.subplots()
    percents = 100 * np.array(explanation.probabilities)
    lines = axes.plot(np.arange(len(percents)), percents, ".-")
    ends = zip(explanation.answers, explanation.probabilities[-1], strict=True)
    labels = [f"{_short(answer, 30)}  {confidence:.0%}" for answer, confidence in ends]
    axes.legend(lines, labels, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    axes.set(xlabel="denoising step (0 is the random start)", ylabel="confidence, %")
    axes.set_ylim(bottom=0)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.spines[["top", "right"]].set_visible(False)


def _frames(figure: SubFigure, frames: np.ndarray | None, explanation: Explanation | None) -> None:
    evidence = (explanation and explanation.evidence) or []
    times = (explanation and explanation.times) or []
    count = len(evidence) if frames is None else len(frames)
    if evidence and len(evidence) != count:
        raise ReelError(f"the evidence is for {len(evidence)} frames, not {count}: take them from `Answerer.frames`")
    if evidence:
        figure.supxlabel(
            "what each frame adds to the answer's log-odds, against the video's mean frame", fontsize="medium"
        )
    lines = math.ceil(count / COLUMNS)
    for index in range(count):
        axes = figure.add_subplot(lines, math.ceil(count / lines), index + 1)
        image = Image.new("RGB", (4, 3), "lightgrey") if frames is None else Image.fromarray(frames[index])
        axes.imshow(image.reduce(math.ceil(max(image.size) / 320)))
        axes.set(xticks=[], yticks=[])
        if len(times) == count:
            axes.set_title(f"{times[index]:.2f} s", fontsize="small", pad=3)
        if explanation and evidence:
            _bar(axes, evidence[index], explanation.bars[index])


def _bar(frame: Axes, value: float, length: float) -> None:
    """Under the frame: from the middle to the right if it speaks for the answer, and to the left if against."""
    axes = frame.inset_axes((0, -0.16, 1, 0.12), xlim=(-1, 1), xticks=[], yticks=[], facecolor="#edf2f7")
    axes.barh(0, length, color=FOR if value > 0 else AGAINST)
    axes.spines[:].set_visible(False)
    axes.set_xlabel(f"{value:+z.2f}", labelpad=2)


def save_plot(figure: Figure, path: Path) -> None:
    if (kind := path.suffix.lower()[1:]) not in FORMATS:
        raise ReelError(f"{path}: a plot's name must end in .{', .'.join(FORMATS)}")
    with replacing(path) as temporary:
        figure.savefig(temporary, format=kind, dpi=110)

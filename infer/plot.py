"""The diffusion paper's Figure 6 for one question, with the frames and the attention on them."""

import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure, SubFigure
from PIL import Image

from reelqa.common.errors import ReelError
from reelqa.common.files import replacing
from reelqa.train.heads.base import Trace

FORMATS = ("png", "svg", "pdf", "jpg")
COLUMNS = 8


def plot_trace(question: str, trace: Trace | None, frames: np.ndarray | None) -> Figure:
    """frames: uint8 [count, H, W, 3]. Either part can be left out."""
    heights = [2.6] * (frames is not None) + [3.6] * (trace is not None)
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    figure.suptitle(_short(question, 110), parse_math=False)  # a "$" is a dollar sign
    parts = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    if frames is not None:
        _frames(parts[0], frames, trace.attention if trace else None)
    if trace:
        _steps(parts[-1], trace)
    return figure


def _short(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _steps(figure: SubFigure, trace: Trace) -> None:
    axes = figure.subplots()
    probabilities = np.array(trace.probabilities)
    lines = axes.plot(np.arange(len(probabilities)), probabilities, ".-")
    labels = [f"{_short(answer, 30)}  {p:.0%}" for answer, p in zip(trace.answers, probabilities[-1], strict=True)]
    legend = axes.legend(lines, labels, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    axes.set(xlabel="denoising step (0 is the random start)", ylabel="probability, before calibration")
    axes.set_ylim(bottom=0)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.spines[["top", "right"]].set_visible(False)


def _frames(figure: SubFigure, frames: np.ndarray, attention: list[float] | None) -> None:
    if attention:
        figure.supxlabel("sampled frames, and each one's share of the attention", fontsize="medium")
    lines = math.ceil(len(frames) / COLUMNS)
    columns = math.ceil(len(frames) / lines)
    for index in range(len(frames)):
        axes = figure.add_subplot(lines, columns, index + 1)
        image = Image.fromarray(frames[index])
        image.thumbnail((240, 240))
        axes.imshow(image)
        axes.set(xticks=[], yticks=[])
        if attention:
            axes.set_xlabel(f"{attention[index]:.0%}", labelpad=3)
            axes.spines[:].set(color="#dd6b20", linewidth=4 * attention[index] / max(attention))


def save_plot(figure: Figure, path: Path) -> None:
    if (kind := path.suffix.lower()[1:]) not in FORMATS:
        raise ReelError(f"{path}: a plot's name must end in .{', .'.join(FORMATS)}")
    with replacing(path) as temporary:
        figure.savefig(temporary, format=kind, dpi=110)

"""How much an answer depends on each frame. It only asks the head about altered videos, so it holds for any head.

A frame is left out by putting the video's mean row in place of its rows, so the others keep their places and times.
Its effect is measured twice: with all other frames there, and with none of them. The first alone would give nothing
to a frame that has a twin, and the second nothing to frames that tell only together.
"""

import numpy as np

from reelqa.cache import Rows
from reelqa.common.records import Question
from reelqa.common.spacing import spread
from reelqa.train.data.videos import Videos

from .answering import as_shown
from .base import Head

MOST_FRAMES = 16  # with more rows, each frame stands for those nearest to it


def shown_rows(videos: Videos, clip: str) -> Rows | None:
    """The rows whose frames stand for a clip: its first kind's, without the repeats that fill up a short video."""
    if not videos.frame_kinds:
        return None
    rows = videos.rows[videos.frame_kinds[0]](clip)
    _, distinct = np.unique(rows.times, return_index=True)
    shown = distinct[spread(len(distinct), min(len(distinct), MOST_FRAMES))]
    return Rows(rows.values[shown], rows.sources[shown], rows.times[shown])


def frame_evidence(head: Head, question: Question, videos: Videos, answer: str) -> list[float] | None:
    """What each of `shown_rows` adds to the answer's log-odds.

    None for a scene, and where the head reads no frames or does not always give this answer a probability.
    """
    clip, *further_shots = question.clip_ids
    if further_shots or head.config.blind or (shown := shown_rows(videos, clip)) is None:
        return None
    count = len(shown.times)
    each, every = np.eye(count, dtype=bool), np.ones((1, count), bool)
    kept = np.concatenate([every, ~every, ~each, each])
    odds = _log_odds(head, question, _variants(videos, clip, shown.times, kept), answer)
    if np.isnan(odds).any():
        return None
    with_all, with_none, without_each, with_each = np.split(odds, [1, 2, 2 + count])
    return ((with_all - without_each + with_each - with_none) / 2).tolist()


def _log_odds(head: Head, question: Question, variants: Videos, answer: str) -> np.ndarray:
    blank, candidates = as_shown(head, question)
    questions = [blank._replace(video=name, span=None, shots=()) for name in variants.clips]
    with head.in_fp32():  # bf16 rounds a logit by as much as a frame moves it
        return np.array(head.log_odds(questions, variants, answer, candidates))


def _variants(videos: Videos, clip: str, times: np.ndarray, kept: np.ndarray) -> Videos:
    """One copy of the clip for each line of `kept` [copies, frames], which says whether each frame stays."""
    names = [f"{clip} {number}" for number in range(len(kept))]
    rows = {}
    for kind, rows_of in videos.rows.items():
        own, frames = rows_of(clip), _frame_of_each_row(videos, kind, clip, times)
        mean = (own.values.sum(0, np.float32) / max(len(own.values), 1)).astype(own.values.dtype)
        altered = (own._replace(values=np.where(stays[frames, None], own.values, mean)) for stays in kept)
        rows[kind] = dict(zip(names, altered, strict=True)).__getitem__
    return Videos({name: videos.clips[clip]._replace(id=name) for name in names}, videos.specs, rows)


def _frame_of_each_row(videos: Videos, kind: str, clip: str, times: np.ndarray) -> np.ndarray:
    """The nearest in time. Imported rows have no times, and are taken to span the video like the frames."""
    first, moments = videos.frame_kinds[0], videos.rows[kind](clip).times
    if kind != first and (videos.specs[kind].imported or videos.specs[first].imported):
        moments = np.linspace(times[0], times[-1], len(moments))
    return np.abs(moments[:, None] - times).argmin(1)

"""A span of a video, as a video of its own: its frames and times count from its start."""

import heapq
from collections.abc import Mapping

import numpy as np

from reelqa.common.errors import ReelError
from reelqa.common.records import TIME_SLACK, Span

from .samplers import Timeline, shown_at

OVERRUN_SECONDS = 10  # beyond twice a video's length: such an end is in frames, milliseconds or hours


class Excerpt:
    """The frames on screen during a span. One that runs somewhat past the video's end stops there."""

    def __init__(self, video: Timeline, span: Span | None) -> None:
        self.first, self.times, self.duration = 0, video.times, video.duration
        if span is None:
            return
        if span.start >= video.duration - TIME_SLACK:
            raise ReelError(f"the span starts at {span.start:g} s, and the video ends at {video.duration:.6g} s")
        if span.end and span.end > 2 * video.duration + OVERRUN_SECONDS:
            raise ReelError(
                f"the span ends at {span.end:g} s, and the video at {video.duration:.6g} s. "
                "Are its times in seconds? For the video's end, leave the end empty"
            )
        end = video.duration if span.end is None else min(span.end, video.duration)
        self.first = int(shown_at(video.times, [span.start])[0])  # its index in the video
        self.times = video.times[self.first : max(np.searchsorted(video.times, end - TIME_SLACK), self.first + 1)]
        self.times = np.maximum(self.times - span.start, 0)
        self.duration = end - span.start


def in_passes(excerpts: Mapping[int, Excerpt], most_at_once: int) -> list[list[int]]:
    """Their numbers in groups, in none of which more than so many overlap."""
    passes: list[list[int]] = []
    free: list[tuple[int, int]] = []  # for each lane, the frame from which it is free, and its number
    for number in sorted(excerpts, key=lambda number: excerpts[number].first):
        excerpt = excerpts[number]
        lane = heapq.heappop(free)[1] if free and free[0][0] <= excerpt.first else len(free)
        heapq.heappush(free, (excerpt.first + len(excerpt.times), lane))
        if lane // most_at_once == len(passes):
            passes.append([])
        passes[lane // most_at_once].append(number)
    return passes

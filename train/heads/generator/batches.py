"""The generator's inputs as tensors. Questions about one video can share a row, and so one pass over its context."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from reelqa.common.grouping import grouped
from reelqa.train.data.batching import UNLIMITED, bucketed, cut, padded
from reelqa.train.data.videos import Videos
from reelqa.train.heads.base import FEATURES, Batch, Examples

from .story import Context, StoryFormat

IGNORED = -100
LENGTH_STEP, PLACES_STEP, QUESTIONS_STEP = 32, 128, 16


class Prompt(NamedTuple):
    clip_ids: tuple[str, ...]
    context: Context  # the same object for questions that can share a row
    question: list[int]
    target: Sequence[int] = ()  # the answer and the end token; empty when generating
    rivals: Sequence[Sequence[int]] = ()  # other options, each read after the question as the target is

    @property
    def answers(self) -> list[Sequence[int]]:
        return [self.target, *self.rivals]

    @property
    def own_length(self) -> int:
        return sum(len(self.question) + max(len(answer), 1) for answer in self.answers)


def row_length(row: Sequence[Prompt]) -> int:
    return len(row[0].context.items) + sum(prompt.own_length for prompt in row)


@dataclass(frozen=True, kw_only=True)
class StoryBatches(Examples):
    prompts: Sequence[Prompt]
    videos: Videos
    story: StoryFormat
    start: int  # the token that opens an answer
    batch_size: int
    batch_tokens: int
    accumulate: bool
    per_row: int
    few_shapes: bool  # round sizes up, so that most batches have a CUDA graph

    def steps(self, random: np.random.Generator) -> list[list[list[Prompt]]]:
        shuffled = (self.prompts[index] for index in random.permutation(len(self.prompts)).tolist())
        by_context = grouped((id(prompt.context), prompt) for prompt in shuffled)
        size = min(self.per_row, self.batch_size)
        rows = [group[start : start + size] for group in by_context.values() for start in range(0, len(group), size)]
        rows_per_step = round(self.batch_size * len(rows) / len(self.prompts))
        tokens = UNLIMITED if self.accumulate else self.batch_tokens
        steps = bucketed([row_length(row) for row in rows], max(rows_per_step, 1), random, tokens)
        return [[rows[index] for index in step] for step in steps]

    def passes(self, items: Sequence[Sequence[Prompt]]) -> list[list[Sequence[Prompt]]]:
        lengths = [row_length(row) for row in items]
        parts = cut(range(len(items)), lengths, lambda count, longest: count * longest <= self.batch_tokens)
        return [[items[index] for index in part] for part in parts]

    def weight(self, items: Sequence[Sequence[Prompt]]) -> int:
        return sum(len(prompt.target) for row in items for prompt in row)

    def _rounded(self, count: int, step: int) -> int:
        return -(-count // step) * step if self.few_shapes else count

    def batch(self, items: Sequence[Sequence[Prompt]]) -> Batch:
        """[B, L] each: ids, segments, positions, and owners (0 for the context, n for the row's nth answer, -1 for
        padding). [N] each: the flat places that predict an answer's token, and those targets. For each kind of
        feature: its rows [R, dim] and their flat places, where B * L stands for nowhere.
        Where there are rivals, it also has what `_options` gives.
        """
        length = self._rounded(max(map(row_length, items)), LENGTH_STEP)
        ids, segments, positions = np.zeros((3, len(items), length), np.int64)
        owners = np.full((len(items), length), -1)
        places: list[int] = []
        targets: list[int] = []
        for number, row in enumerate(items):
            context = row[0].context.items
            at = shared = len(context)
            segments[number, :at], ids[number, :at] = context.T
            positions[number, :at], owners[number, :at] = range(at), 0
            for owner, (question, target) in enumerate(((p.question, a) for p in row for a in p.answers), 1):
                answer = at + len(question)
                end = answer + max(len(target), 1)
                ids[number, at:end] = [*question, self.start, *target[:-1]]
                segments[number, at:answer] = self.story.segments["QUE"]
                segments[number, answer:end] = self.story.segments["ANS"]
                positions[number, at:end], owners[number, at:end] = range(shared, shared + end - at), owner
                places += range(number * length + answer, number * length + end)
                targets += target or [IGNORED]
                at = end
        arrays = {"ids": ids, "segments": segments, "positions": positions, "owners": owners}
        for name, values, fill in ("places", places, 0), ("targets", targets, IGNORED):
            arrays[name] = padded([values], fill, self._rounded(len(values), PLACES_STEP))[0]
        if any(prompt.rivals for row in items for prompt in row):
            arrays |= self._options([prompt for row in items for prompt in row], len(arrays["places"]))
        for kind in self.videos.specs:
            wanted = (segments == self.story.segment_of(kind)) & (owners == 0)
            parts = [self.videos.values(kind, row[0].clip_ids)[ids[n, wanted[n]]] for n, row in enumerate(items)]
            count = self._rounded(int(wanted.sum()), ids.size // 4)  # coarsely: a row costs far less than a position
            arrays[FEATURES + kind] = np.pad(np.concatenate(parts), ((0, count - wanted.sum()), (0, 0)))
            arrays[f"places/{kind}"] = padded([np.flatnonzero(wanted).tolist()], ids.size, count)[0]
            ids[wanted] = 0
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _options(self, prompts: Sequence[Prompt], places: int) -> dict[str, np.ndarray]:
        """lengths [Q, K]: of each question's answers, the target first, then zeros. slots [N]: each place's, flat."""
        lengths = padded([[len(answer) for answer in prompt.answers] for prompt in prompts], 0)
        slots = np.repeat(np.arange(lengths.size), lengths.ravel())
        spare = self._rounded(len(prompts), QUESTIONS_STEP) - len(prompts)
        return {"lengths": np.pad(lengths, ((0, spare), (0, 0))), "slots": np.pad(slots, (0, places - len(slots)))}

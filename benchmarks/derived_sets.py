"""The sets behind docs/results.md's figures for multiple choice and for `--from`.

    python benchmarks/derived_sets.py MSRVTT_FOLDER OUT

Each is a folder in OUT that reelqa reads as a user's own set. All but `events` link to the videos of MSRVTT_FOLDER.
"""

import csv
import itertools
import random
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from reelqa.common.datasets import read_dataset
from reelqa.common.records import SPLITS, Question
from reelqa.infer.drawing import COLOURS, SHAPES, draw_clip

WRONG_OPTIONS = 4
EVENT_CLIPS = {"train": 240, "val": 36, "test": 144}
TELLINGS = (
    "the {shape} is {first}, and then it is {last}",
    "first it is {first} and later {last}",
    "the shape is {first} before it is {last}",
    "it is {last} after it has been {first}",
)


def write(folder: Path, split: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / f"{split}.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def write_open(folder: Path, splits: dict[str, list[Question]]) -> None:
    for split, questions in splits.items():
        write(folder, split, ["video", "question", "answer"], ((q.video, q.text, q.answer) for q in questions))


def write_choices(folder: Path, splits: dict[str, list[Question]]) -> None:
    """Wrong options are drawn from the split's own answers, so that an answer's frequency tells nothing."""
    chance = random.Random(0)
    for split, questions in splits.items():
        rows = []
        for question in questions:
            options = {question.answer: None}
            while len(options) <= WRONG_OPTIONS:
                options[chance.choice(questions).answer] = None
            rows.append((question.video, question.text, question.answer, *chance.sample(list(options), len(options))))
        write(folder, split, ["video", "question", "answer", *"ABCDE"], rows)


def write_events(folder: Path) -> None:
    """A shape changes colour. The two options have the same words, with the colours in either order."""
    chance = random.Random(0)
    kinds = [(shape, *colours) for shape in SHAPES for colours in itertools.permutations(COLOURS, 2)]
    for split, count in EVENT_CLIPS.items():
        rows = []
        for number, (shape, first, last) in zip(range(count), itertools.cycle(kinds)):
            draw_clip(folder / (video := f"clips/{split}{number}.gif"), shape, first, last, chance)
            for telling in chance.sample(TELLINGS, 2):
                right, wrong = (telling.format(shape=shape, first=a, last=b) for a, b in ((first, last), (last, first)))
                rows.append((video, "what happens?", right, *chance.sample([right, wrong], 2)))
        write(folder, split, ["video", "question", "answer", "A", "B"], rows)


def main(source: Path, out: Path) -> None:
    dataset = read_dataset("msrvtt", source)
    splits = {split: dataset.split(split) for split in SPLITS}
    videos = sorted({question.video for question in splits["train"]})

    def about(chosen: list[str]) -> list[Question]:
        return [question for question in splits["train"] if question.video in chosen]

    write_choices(out / "choices", splits)
    write_open(out / "large", splits | {"train": about(videos[:300])})
    write_open(out / "small", splits | {"train": about(videos[340:347]), "val": about(videos[347:348])})
    for name in "choices", "large", "small":
        (out / name / "videos").symlink_to((source / dataset.clips[videos[0]].path).parent.resolve())
    write_events(out / "events")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

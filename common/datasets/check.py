"""The text of `reelqa data check`."""

from collections.abc import Iterator, Sequence

from reelqa.common.errors import first_few
from reelqa.common.records import SPLITS, Dataset, Question, answer_key
from reelqa.common.table import table

from .splits import overlaps, too_small_to_score


def check_dataset(dataset: Dataset) -> str:
    """Splits, missing videos, answer coverage, overlap and notes, as plain text."""
    clips, missing = dataset.clips.values(), dataset.missing_videos()
    lines = [
        f"{dataset.name} in {dataset.root}",
        f"Files read: {first_few(dataset.sources, 6) or 'none'}",
        f"Videos found: {len(clips):,} ({sum(bool(clip.subtitles) for clip in clips):,} with subtitles, "
        f"{sum(any(person.box for person in clip.people) for clip in clips):,} with boxes)",
        f"Videos missing: {len(missing):,}" + (f" ({first_few(missing, 5)})" if missing else ""),
    ]
    if dataset.questions:
        lines += ["", _splits(dataset, set(missing)), "", *forms_read(dataset.questions)]
        if not overlaps(dataset.questions, {video: seen.key for video, seen in dataset.contents.items()}):
            lines.append("No video is in more than one split, and no copy of one.")
    else:
        lines.append("There are no questions: every video can be extracted, but nothing can be trained.")
    notes = filter(None, [*dataset.notes, too_small_to_score(dataset.questions)])
    return "\n".join(lines + [f"Note: {note}" for note in notes])


def forms_read(questions: Sequence[Question]) -> Iterator[str]:
    """How options, further answers and spans were read, each with an example to check it by."""
    if asked := [question for question in questions if question.options]:
        first = asked[0]
        right = f"; right is {' or '.join(map(repr, first.answers))}" if first.answers else ""
        yield f"Questions with options: {len(asked):,}. The first has {', '.join(map(repr, first.options))}{right}."
    if asked := [question for question in questions if question.other_answers]:
        yield f"Questions with several answers: {len(asked):,}. The first has {', '.join(map(repr, asked[0].answers))}."
    if spans := [(question.video, question.span) for question in questions if question.span]:
        video, (start, end) = spans[0]
        times = f"{start:g} s to {'its end' if end is None else f'{end:g} s'}"
        yield f"Questions about a span: {len(spans):,}, of {len(set(spans)):,} spans. The first is {video}, {times}."


def _splits(dataset: Dataset, missing: set[str]) -> str:
    seen = {answer_key(answer) for question in dataset.split("train") for answer in question.answers}
    header = "split", "questions", "videos", "missing videos", "their questions", "distinct answers", "seen in train"
    rows = []
    for split in SPLITS:
        questions = dataset.split(split)
        videos = {question.video for question in questions}
        answers = [answer_key(question.answer) for question in questions if question.answer]
        lost = sum(question.video in missing for question in questions)
        counts = len(questions), len(videos), len(videos & missing), lost, len(set(answers))
        covered = f"{sum(answer in seen for answer in answers) / len(answers):.2%}" if answers and seen else "-"
        rows.append((split, *(f"{count:,}" for count in counts), covered))
    return table(header, rows)

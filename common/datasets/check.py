"""The text of `reelqa data check`."""

from reelqa.common.errors import first_few
from reelqa.common.records import SPLITS, Dataset, answer_key
from reelqa.common.table import table

from .splits import overlaps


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
        lines += ["", _splits(dataset, set(missing)), ""]
        if not overlaps(dataset.questions, {video: seen.key for video, seen in dataset.contents.items()}):
            lines.append("No video is in more than one split, and no copy of one.")
    else:
        lines.append("There are no questions: every video can be extracted, but nothing can be trained.")
    return "\n".join(lines + [f"Note: {note}" for note in dataset.notes])


def _splits(dataset: Dataset, missing: set[str]) -> str:
    seen = {answer_key(question.answer) for question in dataset.split("train") if question.answer}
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

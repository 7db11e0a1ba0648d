"""`predict` for videos in any folder: it extracts what the run needs of those that the questions name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from reelqa import train
from reelqa.cache import FeatureCache
from reelqa.common.datasets import reader_of
from reelqa.common.datasets.folders import FolderListing, list_folder
from reelqa.common.datasets.questions import read_to_answer
from reelqa.common.datasets.side_files import with_side_files
from reelqa.common.datasets.videos import VideoNames, list_clips
from reelqa.common.errors import ReelError
from reelqa.common.progress import note
from reelqa.common.records import Clip, Dataset, Question
from reelqa.extract.pipeline.loose_videos import extract_loose
from reelqa.train import Run
from reelqa.train.answer_files import writer_for
from reelqa.train.data.videos import SIDE_INPUTS, Videos
from reelqa.train.prediction import Asked, answer_and_write

SKIP = "Or answer the other questions with --skip-missing."


def predict(
    run: Run | Path | str,
    questions: Path | str | None = None,
    out: Path | str | None = None,
    *,
    videos: Path | str | None = None,
    cache: FeatureCache | Path | str | None = None,
    dataset: str | None = None,
    split: str | None = None,
    format: str | None = None,
    device: str = "auto",
    decoding: str | None = None,
    skip_missing: bool = False,
) -> list[dict[str, Any]]:
    """As `reelqa.train.predict`. With `videos`, the questions are about those in that folder, at any depth."""
    if videos is None:
        return train.predict(
            run,
            questions,
            out,
            cache=cache,
            dataset=dataset,
            split=split,
            format=format,
            device=device,
            decoding=decoding,
            skip_missing=skip_missing,
        )
    if questions is None or split or dataset:
        raise ReelError("--videos goes with a file of questions, and with neither --dataset nor --split")
    writer_for(target := Path(out) if out else None, format)
    run, folder = Run.open(run), Path(videos).expanduser()
    run.decoding(decoding)
    listing = list_folder(folder)
    found = list_clips(listing)
    find = _finder(run, folder, listing, found, skip_missing)
    written, rows = read_to_answer(Path(questions), find, run.forms)
    asked = list(map(run.as_asked, written))
    head = run.load(device)
    named = dict.fromkeys(question.video for question in asked if question.video in found)
    fields = {SIDE_INPUTS[name] for name in head.side_inputs}
    clips = with_side_files((found[video] for video in named), folder, listing, fields)
    data = Dataset(name="", root=folder, clips=clips, questions=asked, sources=[])
    extracted = extract_loose(data, run.features, head.config.rows_by_kind, FeatureCache(cache), device)
    if extracted.summary.failed and not skip_missing:
        raise ReelError(
            f"in {folder}, {extracted.summary}\nMend those and run this again; the others are cached. {SKIP}"
        )
    note(str(extracted.summary))

    def has_features(question: Question) -> bool:
        return extracted.clips.issuperset(question.clip_ids)

    if not any(map(has_features, asked)):
        raise ReelError(f"none of the videos that {questions} names is in {folder} and can be read")
    seen = Videos(data.all_clips, run.specs, extracted.rows)
    task = Asked(questions=asked, videos=seen, has_features=has_features, rows=rows)
    return answer_and_write(run, head, task, target, format, decoding)


def _finder(
    run: Run, folder: Path, listing: FolderListing, clips: dict[str, Clip], skip_missing: bool
) -> Callable[[str, str], str | None]:
    """By the names of the user's own sets, or else by those of the run's: 7010 for MSRVTT's video7010."""
    names, reader = VideoNames(clips), reader_of(run.dataset.partition("@")[0])

    def find(name: str, where: str) -> str | None:
        spellings = listing.direct_path(name), *reader.spellings(name, {})
        video = next(filter(None, (names.find(spelling, where) for spelling in spellings)), None)
        if video is None and not skip_missing:
            raise ReelError(f"{where}: {folder} has no video {name!r}. Mend the name, or --videos. {SKIP}")
        return video

    return find

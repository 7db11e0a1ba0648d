"""A finished run's answers, with calibrated confidence."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from reelqa.cache import FeatureCache
from reelqa.cache.advice import extract_command, plugin_reminder
from reelqa.common.errors import ReelError
from reelqa.common.records import Question

from .data.corpus import Corpus
from .data.videos import Videos
from .heads.answering import answer
from .heads.base import Head, Prediction
from .parallel import shared_map
from .runs.record import Run
from .scoring.calibration import Calibration


def run_corpus(run: Run, cache: FeatureCache, dataset: str | None = None) -> Corpus:
    """The run's features for `dataset`; by default for its first set, which another cache may hold under that name."""
    own = next((ref for ref in run.datasets if dataset in (None, ref)), None)
    has_moved = own is not None and not any(manifest.ref == own for manifest in cache.manifests())
    manifest = cache.manifest(own.partition("@")[0] if own and has_moved else own or dataset)
    data = manifest.dataset()
    for spec in run.features:
        if not cache.fitting(manifest, spec.id, data.all_clips):
            remedy = f"Run `{extract_command(cache.path, manifest.name, manifest.root, like=run.folder)}`."
            remedy += plugin_reminder(run.features)
            if spec.imported:
                remedy = f"They were imported for {spec.settings['imported']['dataset']}, and serve no other set."
            raise ReelError(f"{run.folder} needs {spec}, and {cache.path} has none for {manifest.name}. {remedy}")
    corpus = Corpus(cache, manifest, data, [spec.id for spec in run.features])
    if own and has_moved and corpus.questions_digest() != run.datasets[own]:
        raise ReelError(
            f"the {manifest.name} in this cache ({manifest.root}) has other training questions than {run.folder} had. "
            f"To use it all the same, give --dataset {manifest.ref}."
        )
    return corpus


def calibrated(
    run: Run, head: Head, questions: Sequence[Question], videos: Videos, decoding: str | None = None
) -> list[Prediction]:
    """For a form of question that val did not have, such as options, the probabilities stay the head's own."""
    predictions = answer(head, questions, head.config.visible(videos), run.decoding(decoding))
    for place, (question, prediction) in enumerate(zip(questions, predictions, strict=True)):
        if fitted := run.calibration_of(question.form):
            predictions[place] = replace(prediction, candidates=Calibration(*fitted).apply(prediction.candidates))
    return predictions


def answer_all(
    run: Run,
    head: Head,
    questions: Sequence[Question],
    videos: Videos,
    has_features: Callable[[Question], bool],
    decoding: str | None,
) -> list[Prediction | None]:
    """None where a question's video has no features. Under torchrun, each question is answered by one rank."""
    usable = list(filter(has_features, questions))
    made = iter(shared_map(lambda share: calibrated(run, head, share, videos, decoding), usable))
    return [next(made) if has_features(question) else None for question in questions]


def lacking_inputs(head: Head, videos: Videos, questions: Sequence[Question]) -> list[str]:
    """The side inputs that the head was trained with, and that none of these questions' videos has."""
    held = videos.side_inputs(clip for question in questions for clip in question.clip_ids)
    return [name for name in head.side_inputs if name not in held]

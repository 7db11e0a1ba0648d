"""`train`: from the cache to a finished run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from reelqa.cache import FeatureCache
from reelqa.cache.spec import RUN_RECORD
from reelqa.common.device import pick_device
from reelqa.common.errors import ReelError
from reelqa.common.files import TEMPORARY, json_digest
from reelqa.common.progress import note
from reelqa.common.ranks import current_rank
from reelqa.common.records import Question, is_correct
from reelqa.common.signals import Stopped, StopRequest, stopping_like_ctrl_c

from .data.corpus import Corpus
from .data.training_set import TrainingSet
from .engine.loop import TrainingLoop
from .engine.weights import CHECKPOINT, WEIGHTS, frozen_weights, load_tensors
from .heads import HEADS
from .heads.base import Examples, Head, Prediction, TrainingStart
from .parallel import joined, on_first, shared_map, stop_if_asked
from .planning import plan_run, refuse_unused, require_questions
from .prediction import without_answers
from .runs.folder import claimed, is_vacant, taken
from .runs.frozen import store_frozen
from .runs.plugin_head import repeatable_witness, source_digest
from .runs.record import Run
from .runs.resuming import latest_unfinished, require_same_task, resumed_config
from .scoring.calibration import Calibration

Log = Callable[[Path, dict[str, Any]], None]


def train(
    head: str | None = None,
    dataset: str | None = None,
    out: Path | str | None = None,
    *,
    cache: FeatureCache | Path | str | None = None,
    features: Sequence[str] = (),
    recipe: str | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    resume: bool = False,
    skip_missing: bool = False,
    tensorboard: bool = False,
) -> Run:
    """Train a head (by default `diffusion`) and return its run. `features` are kinds, or sets' ids or models.

    With `resume`, go on with the run in `out`, or the latest unfinished one under runs/, using its own settings.
    Ctrl-C, SIGTERM and SIGHUP leave a checkpoint, and then raise a KeyboardInterrupt.
    """
    store, given, folder = FeatureCache(cache), dict(settings or {}), None if out is None else Path(out)
    where = pick_device(device, current_rank().local)
    with stopping_like_ctrl_c(), joined(where), ExitStack() as held:
        earlier = on_first(lambda: _earlier_run(folder, head, resume))
        if earlier:
            require_same_task(earlier, head, recipe, dataset, features, store)
            config = resumed_config(earlier, given, store)
            if earlier.history is not None:
                return on_first(lambda: _finished_already(earlier, skip_missing))
            folder, head, recipe = earlier.folder, earlier.head, earlier.recipe
            skip_missing = skip_missing or earlier.skip_missing
            corpus = _resumed_corpus(earlier, store, dataset, skip_missing)
            given = {}  # they are settled
        else:
            head, recipe = head or "diffusion", recipe or "default"
            config, corpus = plan_run(head, recipe, given, store, dataset, features, skip_missing)
        log = _tensorboard() if tensorboard else None

        label = f"{corpus.manifest.folder.parent.name}-{head}"
        own_folder = on_first(lambda: _claim(folder, label, earlier, held))
        torch.manual_seed(config.seed)
        questions, videos = corpus.usable("train"), config.visible(corpus.videos)
        start = TrainingStart(questions, videos, where, given, resumed=earlier.folder if earlier else None)
        model = HEADS[head].create(config, start)
        if not any(weight.requires_grad for weight in model.backbone.parameters()):
            refuse_unused({"backbone_rate": "with every layer frozen"}, config, HEADS[head].recipes[recipe], given)
        run = Run(
            folder=own_folder,
            head=head,
            recipe=recipe,
            settings=asdict(config if earlier else model.config),
            features=list(corpus.videos.specs.values()),
            dataset=corpus.manifest.ref,
            questions_digest=corpus.questions_digest(),
            data_digest=corpus.digest(),
            skip_missing=skip_missing,
            head_source=_head_source(head, earlier),
        )
        on_first(lambda: _begin(run, model, corpus))
        try:
            examples = model.examples(questions, videos)
        except Exception:
            if not earlier:  # there is nothing to resume, so the folder is free for the mended command
                (run.folder / RUN_RECORD).unlink(missing_ok=True)
            raise
        with StopRequest() as request:
            return _complete(run, model, examples, corpus, log, request)


def _head_source(head: str, earlier: Run | None) -> str | None:
    source = None if HEADS.is_built_in(head) else source_digest(HEADS[head])
    if earlier and earlier.head_source != source:
        note(f"The code of the head {head} has changed since {earlier.folder} began, which goes on with the new code.")
        return json_digest([earlier.head_source, source])  # it is a seed of neither
    return source


def _earlier_run(folder: Path | None, head: str | None, resume: bool) -> Run | None:
    """The run to go on with, if any."""
    if folder and is_vacant(folder):
        return None
    if resume:
        return Run.open(folder or latest_unfinished(head), finished=False)
    if folder:
        remedy = "continue it with --resume, or " if (folder / RUN_RECORD).exists() else ""
        raise ReelError(f"{folder} is in use and is never overwritten: {remedy}choose another --out")
    return None


def _finished_already(run: Run, skip_missing: bool) -> Run:
    note(f"{run.folder} has finished already.")
    return run.save(skip_missing=True) if skip_missing and not run.skip_missing else run


def _claim(out: Path | None, label: str, earlier: Run | None, held: ExitStack) -> Path:
    """Hold the run's folder, which another job may have used since this one first looked at it."""
    folder = held.enter_context(claimed(out, label))
    unchanged = Run.open(folder, finished=False) == earlier if earlier else is_vacant(folder)
    if not unchanged:
        raise taken(folder)
    return folder


def _resumed_corpus(run: Run, cache: FeatureCache, name: str | None, skip_missing: bool) -> Corpus:
    manifest = cache.manifest(name or run.dataset)
    corpus = Corpus(cache, manifest, manifest.dataset(), [spec.id for spec in run.features])
    require_questions(corpus, skip_missing)
    began_on = TrainingSet.load(run.folder)
    has_only_moved = began_on is not None and began_on.content_digest == corpus.content_digest()
    if not has_only_moved and run.data_digest != corpus.digest():
        raise ReelError(f"the questions or videos have changed since {run.folder} began: start a new run")
    return corpus


def _begin(run: Run, model: Head, corpus: Corpus) -> None:
    model.save(run.folder)
    TrainingSet.of(corpus).save(run.folder)
    run.save()  # last, because the record is what makes the folder a run
    sets = ", ".join(map(str, run.features)) or "no features"
    if frames := run.settings["frames"]:
        sets += f", thinned to {frames} a video"
    count = len(corpus.usable("train"))
    note(f"Training {run.folder} on {model.device}: {count:,} questions from {corpus.dataset.root}; {sets}")


class _Validation:
    """Answers val after each epoch, and keeps the predictions of the best one."""

    def __init__(self, model: Head, corpus: Corpus, request: StopRequest) -> None:
        self._model, self._request = model, request
        self._videos = model.config.visible(corpus.videos)
        self._questions = corpus.usable("val")
        self._best_predictions: list[Prediction] = []
        self.best_score = -1.0

    def __call__(self) -> float:
        predictions = shared_map(self._answer, without_answers(self._questions))
        stop_if_asked(self._request)
        pairs = zip(predictions, self._questions, strict=True)
        score = 100 * sum(self._model.answer_score(p.answer, q.answer or "") for p, q in pairs) / len(predictions)
        if score >= self.best_score:
            self.best_score, self._best_predictions = score, predictions
        return score

    def _answer(self, share: Sequence[Question]) -> list[Any]:
        with suppress(Stopped), self._request.at_once():
            return self._model.predict(share, self._videos, next(iter(self._model.decodings), None))
        return [None] * len(share)  # the other ranks are waiting for something

    def calibration(self) -> Calibration:
        pairs = list(zip(self._best_predictions, self._questions, strict=True))
        confidences = [prediction.candidates[0].probability for prediction, _ in pairs]
        return Calibration.fit(confidences, [is_correct(p.answer, q.answer) for p, q in pairs])


def _complete(run: Run, model: Head, examples: Examples, corpus: Corpus, log: Log | None, request: StopRequest) -> Run:
    """Train, and calibrate the best epoch on val."""

    def log_epoch(entry: dict[str, Any]) -> None:
        if log:
            log(run.folder, entry)

    validate = _Validation(model, corpus, request)
    history = TrainingLoop(model, examples, validate, run.folder, log_epoch, request).run()
    if validate.best_score < max(entry["val"] for entry in history):  # the best epoch came before a resume
        model.load_state_dict(load_tensors(run.folder / WEIGHTS), strict=False)
        validate.best_score = -1.0
        validate()

    def finish() -> Run:
        unchanged = frozen_weights(model)
        frozen = store_frozen(unchanged, run.folder, corpus.cache.path) if unchanged else None
        finished = run.save(history=history, calibration=list(validate.calibration()), frozen=frozen)
        for leftover in (run.folder / CHECKPOINT, *run.folder.glob(f".*{TEMPORARY}*")):
            leftover.unlink(missing_ok=True)
        if HEADS.is_built_in(run.head):
            return finished
        # Only now, so that a fault in a plug-in's `restore` costs no training.
        return finished.save(witness=repeatable_witness(finished.load("cpu"), run.features))

    return on_first(finish)


def _tensorboard() -> Log:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ReelError("--tensorboard needs TensorBoard: pip install tensorboard") from error

    def log(folder: Path, entry: dict[str, Any]) -> None:
        with SummaryWriter(folder / "tensorboard") as writer:
            for name in ("loss", "val"):
                writer.add_scalar(name, entry[name], entry["epoch"])

    return log

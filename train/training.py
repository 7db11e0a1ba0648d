"""`train`: from the cache to a finished run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from reelqa.cache import KINDS, FeatureCache
from reelqa.common.device import pick_device
from reelqa.common.errors import ReelError
from reelqa.common.files import TEMPORARY
from reelqa.common.progress import note
from reelqa.common.ranks import current_rank
from reelqa.common.records import Question, is_correct
from reelqa.common.signals import Stopped, StopRequest, stopping_like_ctrl_c

from .data.corpus import Corpus
from .data.training_set import TrainingSet
from .engine.loop import CHECKPOINT, WEIGHTS, fit
from .engine.weights import load_tensors
from .heads import HEADS
from .heads.base import Examples, Head, Prediction
from .parallel import joined, on_first, shared_map, stop_if_asked
from .runs.folder import claimed, is_vacant, taken
from .runs.record import RECORD, Run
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
    """Train a head (by default `diffusion`) and return its run. `features` are kinds or feature set ids.

    With `resume`, go on with the run in `out`, or the latest unfinished one under runs/, using its own settings.
    Ctrl-C, SIGTERM and SIGHUP leave a checkpoint, and then raise a KeyboardInterrupt.
    """
    store, given, folder = FeatureCache(cache), dict(settings or {}), None if out is None else Path(out)
    where = pick_device(device, current_rank().local)
    with stopping_like_ctrl_c(), joined(where), ExitStack() as held:
        earlier = on_first(lambda: _earlier_run(folder, head, resume))
        if earlier:
            require_same_task(earlier, head, recipe, dataset, features)
            config = resumed_config(earlier, given, store)
            if earlier.history is not None:
                return on_first(lambda: _finished_already(earlier, skip_missing))
            folder, head, recipe = earlier.folder, earlier.head, earlier.recipe
            skip_missing = skip_missing or earlier.skip_missing
            corpus = _resumed_corpus(earlier, store, dataset, skip_missing)
            given = {}  # they are settled
        else:
            head, recipe = head or "diffusion", recipe or "default"
            config, corpus = _settle(head, recipe, given, store, dataset, features, skip_missing)
        log = _tensorboard() if tensorboard else None

        label = f"{corpus.manifest.folder.parent.name}-{head}"
        own_folder = on_first(lambda: _claim(folder, label, earlier, held))
        torch.manual_seed(config.seed)
        questions = corpus.usable("train")
        model = HEADS[head].create(config, questions, corpus.videos, where, given)
        if not any(weight.requires_grad for weight in model.backbone.parameters()):
            _refuse_unused({"backbone_rate": "with every layer frozen"}, config, HEADS[head].recipes[recipe], given)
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
        )
        on_first(lambda: _begin(run, model, corpus))
        try:
            examples = model.examples(questions, corpus.videos)
        except Exception:
            if not earlier:  # there is nothing to resume, so the folder is free for the mended command
                (run.folder / RECORD).unlink(missing_ok=True)
            raise
        with StopRequest() as request:
            return _complete(run, model, examples, corpus, log, request)


def _earlier_run(folder: Path | None, head: str | None, resume: bool) -> Run | None:
    """The run to go on with, if any."""
    if folder and is_vacant(folder):
        return None
    if resume:
        return Run.open(folder or latest_unfinished(head), finished=False)
    if folder:
        remedy = "continue it with --resume, or " if (folder / RECORD).exists() else ""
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


def _settle(
    head: str,
    recipe: str,
    given: Mapping[str, Any],
    cache: FeatureCache,
    name: str | None,
    features: Sequence[str],
    skip_missing: bool,
) -> tuple[Any, Corpus]:
    """Settle a new run's settings and data, and refuse what cannot work, before any model is loaded."""
    if head not in HEADS or recipe not in HEADS[head].recipes:
        raise ReelError(f"no head {head!r} with a recipe {recipe!r}: the heads are {', '.join(HEADS)}")
    head_class, usual = HEADS[head], HEADS[head].recipes[recipe]
    config = usual.updated(given)
    named = _by_kind(features)
    manifest = cache.manifest(name)
    dataset = manifest.dataset()
    cached = [kind for kind in KINDS if cache.fitting(manifest, kind, dataset.clips)]
    config, kinds = head_class.plan(config, dataset, cached, list(named), given)
    _refuse_unused(config.unused(), config, usual, given)
    corpus = Corpus(cache, manifest, dataset, [named.get(kind, kind) for kind in kinds])
    _require_questions(corpus, skip_missing)
    return head_class.sized(config, corpus.usable("train"), corpus.videos, given), corpus


def _by_kind(features: Sequence[str]) -> dict[str, str]:
    named = {feature.partition("-")[0]: feature for feature in features}
    if unknown := [feature for kind, feature in named.items() if kind not in KINDS]:
        raise ReelError(f"unknown --features {unknown[0]}: give {', '.join(KINDS)}, or an id from `reelqa cache ls`")
    if len(named) < len(features):
        raise ReelError(f"--features {','.join(features)} names two feature sets of one kind")
    return named


def _refuse_unused(reasons: Mapping[str, str], config: Any, usual: Any, given: Mapping[str, Any]) -> None:
    """Repeating the recipe's own value asks for nothing, and neither does switching off a part that is not there."""
    for name in given:
        value = getattr(config, name)
        is_off = value is False or (name.endswith("dropout") and value == 0)
        if name in reasons and value != getattr(usual, name) and not is_off:
            raise ReelError(f"{name}={value} would have no effect {reasons[name]}: leave it out")


def _resumed_corpus(run: Run, cache: FeatureCache, name: str | None, skip_missing: bool) -> Corpus:
    manifest = cache.manifest(name or run.dataset)
    corpus = Corpus(cache, manifest, manifest.dataset(), [spec.id for spec in run.features])
    _require_questions(corpus, skip_missing)
    began_on = TrainingSet.load(run.folder)
    has_only_moved = began_on is not None and began_on.content_digest == corpus.content_digest()
    if not has_only_moved and run.data_digest != corpus.digest():
        raise ReelError(f"the questions or videos have changed since {run.folder} began: start a new run")
    return corpus


def _require_questions(corpus: Corpus, skip_missing: bool) -> None:
    dataset = corpus.dataset
    if not skip_missing:
        corpus.require_features(dataset.questions)
    for split in ("train", "val"):
        if not corpus.usable(split):
            lack = "with features" if corpus.labelled(split) else f"with answers in {dataset.root}"
            raise ReelError(f"{dataset.name} has no {split} questions {lack}. See `reelqa data check`.")


def _begin(run: Run, model: Head, corpus: Corpus) -> None:
    model.save(run.folder)
    TrainingSet.of(corpus).save(run.folder)
    run.save()  # last, because the record is what makes the folder a run
    sets = ", ".join(map(str, run.features)) or "no features"
    count = len(corpus.usable("train"))
    note(f"Training {run.folder} on {model.device}: {count:,} questions from {corpus.dataset.root}; {sets}")


def _complete(run: Run, model: Head, examples: Examples, corpus: Corpus, log: Log | None, request: StopRequest) -> Run:
    """Fit, go back to the best epoch, and calibrate it on val."""
    val = corpus.usable("val")
    best: tuple[float, list[Prediction]] = (-1.0, [])

    def answer(share: Sequence[Question]) -> list[Any]:
        with suppress(Stopped), request.at_once():
            return model.predict(share, corpus.videos)
        return [None] * len(share)  # the other ranks are waiting for something

    def predict() -> list[Prediction]:
        predictions = shared_map(answer, val)
        stop_if_asked(request)
        return predictions

    def validate() -> float:
        nonlocal best
        predictions = predict()
        score = (
            100 * sum(model.merit(p.answer, q.answer or "") for p, q in zip(predictions, val, strict=True)) / len(val)
        )
        best = max((score, predictions), best, key=lambda pair: pair[0])
        return score

    history = fit(model, examples, validate, run.folder, lambda entry: log(run.folder, entry) if log else None, request)
    score, predictions = best
    if score < max(entry["val"] for entry in history):  # the best epoch came before a resume
        model.load_state_dict(load_tensors(run.folder / WEIGHTS))
        predictions = predict()
    correct = [is_correct(p.answer, q.answer) for p, q in zip(predictions, val, strict=True)]
    calibration = Calibration.fit([p.candidates[0].probability for p in predictions], correct)

    def finish() -> Run:
        finished = run.save(history=history, calibration=list(calibration))
        for leftover in (run.folder / CHECKPOINT, *run.folder.glob(f".*{TEMPORARY}*")):
            leftover.unlink(missing_ok=True)
        return finished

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

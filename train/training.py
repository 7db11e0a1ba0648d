"""`train`: from the cache to a finished run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from reelqa.cache import FeatureCache
from reelqa.cache.spec import RUN_RECORD
from reelqa.common.datasets.splits import too_small_to_score
from reelqa.common.errors import ReelError
from reelqa.common.files import json_digest
from reelqa.common.progress import note
from reelqa.common.signals import StopRequest, stopping_like_ctrl_c

from .data.corpus import Corpus
from .data.folds import folds_in_place_of_val
from .data.training_data import TrainingData
from .data.training_set import TrainingSet
from .engine.loop import TrainingLoop, best_epoch
from .engine.weights import WEIGHTS, load_tensors
from .finishing import Validator, finish
from .heads import HEADS
from .heads.answering import announce
from .heads.base import Examples, Head, TrainingStart
from .parallel import joined, on_first
from .planning import Plan, Request, make_request, plan_run, refuse_unused, training_data
from .runs.continuing import as_origin, origin_of
from .runs.folder import claimed, is_vacant, taken
from .runs.plugin_head import source_digest
from .runs.record import Run
from .runs.resuming import latest_unfinished, require_same_task, resumed_config
from .scoring.cross_validation import CrossValidation
from .scoring.validation import Validation

Log = Callable[[Path, dict[str, Any]], None]


def train(
    head: str | None = None,
    dataset: str | Sequence[str] | None = None,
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
    from_run: Run | Path | str | None = None,
    folds: int | None = None,
) -> Run:
    """Train a head (by default `diffusion`) and return its run. `features` are kinds, or sets' ids or models.

    `dataset` may name several sets. `from_run` is a finished run whose weights this one begins with.
    With `folds`, every question is scored by cross-validation, and the run's own model is trained on all.
    With `resume`, go on with the run in `out`, or the latest unfinished one under runs/, using its own settings.
    Ctrl-C, SIGTERM and SIGHUP leave a checkpoint, and then raise a KeyboardInterrupt.
    """
    store, folder = FeatureCache(cache), None if out is None else Path(out)
    request = make_request(
        store,
        head=head,
        dataset=dataset,
        features=features,
        recipe=recipe,
        settings=settings,
        skip_missing=skip_missing,
        from_run=from_run,
        folds=folds,
    )
    with stopping_like_ctrl_c(), joined(device) as where, ExitStack() as held:
        is_described = any((head, dataset, features, recipe, request.given, from_run, folds))
        earlier = on_first(lambda: _earlier_run(folder, head, resume, is_described))
        if earlier:
            require_same_task(earlier, request, store)
            config = resumed_config(earlier, request.given, store)
            if earlier.history is not None:
                return on_first(lambda: _finished_already(earlier, skip_missing))
            folder, request = earlier.folder, _settled(request, earlier)
            plan = Plan(earlier.head, earlier.recipe, config, _resumed_data(earlier, request, store))
        else:
            plan = plan_run(request, store)
        log = _tensorboard() if tensorboard else lambda folder, entry: None

        own_folder = on_first(lambda: _claim(folder, plan.label, earlier, held))
        model = _new_head(plan, request, where, plan.data, resumed=earlier.folder if earlier else None)
        unused = model.config.unused()  # now that the data and the language model have had their say
        if not any(weight.requires_grad for weight in model.backbone.parameters()):
            unused["backbone_rate"] = "with every layer frozen"
        refuse_unused(unused, model.config, HEADS[plan.head].recipes[plan.recipe], request.given)
        run = _new_run(own_folder, plan, request, plan.config if earlier else model.config, earlier)
        on_first(lambda: _begin(run, model, plan.data, request.origin))
        try:
            examples = model.examples(plan.data.train, model.config.visible(plan.data.videos))
            announce(model, [question for questions in plan.data.val for question in questions])
        except Exception:
            if not earlier:  # there is nothing to resume, so the folder is free for the mended command
                (run.folder / RUN_RECORD).unlink(missing_ok=True)
            raise
        with StopRequest() as stop:
            new_head = partial(_new_head, plan._replace(config=model.config), request, where)
            validate = _validator(run, model, plan.data, new_head, stop)
            run = _complete(run, model, examples, validate, store.path, log, stop)
        on_first(lambda: _suggest_folds(run, plan.data))
        return run


def _settled(request: Request, earlier: Run) -> Request:
    """What a run that is resumed was asked for when it began."""
    return replace(
        request,
        given={},
        datasets=request.datasets or list(earlier.datasets),
        skip_missing=request.skip_missing or earlier.skip_missing,
        folds=earlier.folds,
        origin=origin_of(earlier, request.origin),
    )


def _new_head(
    plan: Plan, request: Request, device: torch.device, data: TrainingData, resumed: Path | None = None
) -> Head:
    config, origin = plan.config, request.origin
    earlier = origin.load("cpu") if origin else None
    torch.manual_seed(config.seed)
    start = TrainingStart(data.train, config.visible(data.videos), device, request.given, resumed)
    return HEADS[plan.head].continued(config, start, earlier) if earlier else HEADS[plan.head].create(config, start)


def _new_run(folder: Path, plan: Plan, request: Request, config: Any, earlier: Run | None) -> Run:
    first, *others = (part.corpus for part in plan.data.parts)
    forms = {question.form for question in plan.data.train}.union(request.origin.forms if request.origin else ())
    return Run(
        folder=folder,
        head=plan.head,
        recipe=plan.recipe,
        settings=asdict(config),
        features=list(plan.data.videos.specs.values()),
        dataset=first.manifest.ref,
        questions_digest=first.questions_digest(),
        data_digest=plan.data.digest(),
        skip_missing=request.skip_missing,
        head_source=_head_source(plan.head, earlier),
        further_datasets={corpus.manifest.ref: corpus.questions_digest() for corpus in others},
        forms=sorted(forms),
        folds=request.folds,
        began_from=as_origin(request.origin) if request.origin else None,
    )


def _head_source(head: str, earlier: Run | None) -> str | None:
    source = source_digest(head)
    if earlier and earlier.head_source != source:
        note(f"The code of the head {head} has changed since {earlier.folder} began, which goes on with the new code.")
        return json_digest([earlier.head_source, source])  # it is a seed of neither
    return source


def _earlier_run(folder: Path | None, head: str | None, resume: bool, is_described: bool) -> Run | None:
    """The run to go on with, if any. A command that describes its run can also begin it, as a requeued job must."""
    if folder and is_vacant(folder):
        if resume and not is_described:
            raise ReelError(
                f"{folder} holds no run to resume. If it was stopped as it began, give its whole command again."
            )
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


def _resumed_data(run: Run, request: Request, cache: FeatureCache) -> TrainingData:
    manifests, features = map(cache.manifest, request.datasets), [spec.id for spec in run.features]
    corpora = [Corpus(cache, manifest, manifest.dataset(), features) for manifest in manifests]
    data = training_data(corpora, run.folds, request.skip_missing)
    began_on = TrainingSet.load(run.folder)
    has_only_moved = began_on is not None and began_on.content_digest == data.content_digest()
    if not has_only_moved and run.data_digest != data.digest():
        raise ReelError(f"the questions or videos have changed since {run.folder} began: start a new run")
    return data


def _begin(run: Run, model: Head, data: TrainingData, origin: Run | None) -> None:
    model.save(run.folder)
    training = TrainingSet.of(data)
    (training.after(TrainingSet.load(origin.folder)) if origin else training).save(run.folder)
    run.save()  # last, because the record is what makes the folder a run
    sets = ", ".join(map(str, run.features)) or "no features"
    if frames := run.settings["frames"]:
        sets += f", thinned to {frames} a video"
    sources = ", ".join(f"{len(train):,} questions from {corpus.dataset.root}" for corpus, train, _ in data.parts)
    if run.further_datasets:
        sources += f" ({', '.join(run.datasets)})"
    note(f"Training {run.folder}{f' from {origin.folder}' if origin else ''} on {model.device}: {sources}; {sets}")


def _validator(
    run: Run, model: Head, data: TrainingData, new_head: Callable[[TrainingData], Head], stop: StopRequest
) -> Validator:
    """A val of a video or two cannot tell whether a few more videos have improved a trained model, or harmed it."""
    training = on_first(lambda: TrainingSet.load(run.folder))
    seen = set(training.earlier_train_videos or ()) if training else set()
    if run.folds:
        return CrossValidation(run, data, run.folds, seen, new_head, stop)
    if run.began_from and (folds := folds_in_place_of_val(data, seen)):
        on_first(lambda: note(f"Val is too small to choose the epoch by, so {folds} folds of train and val do that."))
        return CrossValidation(run, data.with_val_in_train(), folds, seen, new_head, stop)
    return Validation(model, data, stop)


def _complete(
    run: Run, model: Head, examples: Examples, validate: Validator, cache: Path, log: Log, stop: StopRequest
) -> Run:
    loop = TrainingLoop(model, examples, validate, run.folder, partial(log, run.folder), stop)
    history = loop.run(validate.margin if run.began_from else None)
    if (best := best_epoch(history)["epoch"]) not in validate.guesses:  # it came before a resume
        model.load_state_dict(load_tensors(run.folder / WEIGHTS), strict=False)
        validate(best)
    return on_first(lambda: finish(run, model, history, validate, cache))


def _suggest_folds(run: Run, data: TrainingData) -> None:
    if run.folds:
        return
    for corpus, _, _ in data.parts:
        if suggestion := too_small_to_score(corpus.dataset.questions):
            note(f"{corpus.dataset.name}: {suggestion}")


def _tensorboard() -> Log:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ReelError("--tensorboard needs TensorBoard: pip install tensorboard") from error

    def log(folder: Path, entry: dict[str, Any]) -> None:
        with SummaryWriter(folder / "tensorboard") as writer:
            for name in ("loss", "val"):
                if entry[name] is not None:
                    writer.add_scalar(name, entry[name], entry["epoch"])

    return log

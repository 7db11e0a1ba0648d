"""`train`: from the cache to a finished run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..cache import KINDS, FeatureCache
from ..common.device import pick_device
from ..common.errors import ReelError
from ..common.files import TEMPORARY
from ..common.progress import note
from ..common.ranks import current_rank
from ..common.records import is_correct
from .corpus import Corpus
from .head import Head, Prediction
from .heads import HEADS
from .loop import CHECKPOINT, WEIGHTS, fit
from .parallel import joined, on_first, shared_map
from .run import RECORD, Run, claim_folder, is_vacant, latest_unfinished
from .scoring.calibration import Calibration
from .training_set import TrainingSet
from .weights import load_tensors

FREE_ON_RESUME = ("epochs", "cuda_graphs", "precision")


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
    """
    store, settings, folder = FeatureCache(cache), dict(settings or {}), None if out is None else Path(out)
    where = pick_device(device, current_rank().local)
    with joined(where):
        earlier = None
        if resume and not (folder and is_vacant(folder)):
            earlier = Run.open(folder or latest_unfinished(head), finished=False)
            settings = _resumed_settings(earlier, head, recipe, dataset, features, settings)
            if earlier.history is not None:
                note(f"{earlier.folder} has finished already.")
                return earlier
            head, recipe, skip_missing = earlier.head, earlier.recipe, earlier.skip_missing
            dataset, features = dataset or earlier.dataset, [spec.id for spec in earlier.features]
        elif folder and not on_first(lambda: is_vacant(folder)):
            remedy = "continue it with --resume, or " if (folder / RECORD).exists() else ""
            raise ReelError(f"{folder} is in use and is never overwritten: {remedy}choose another --out")
        head, recipe = head or "diffusion", recipe or "default"
        if head not in HEADS or recipe not in HEADS[head].recipes:
            raise ReelError(f"no head {head!r} with a recipe {recipe!r}: the heads are {', '.join(HEADS)}")
        config, corpus = _prepare(HEADS[head], recipe, settings, store, dataset, features, skip_missing)
        if earlier and earlier.data_digest != corpus.digest():
            raise ReelError(f"the questions or videos have changed since {earlier.folder} began: start a new run")
        log = _tensorboard() if tensorboard else None

        torch.manual_seed(config.seed)
        questions = corpus.usable("train")
        model = HEADS[head].create(config, questions, corpus.videos, where)

        def begin() -> Run:
            run = Run(
                folder=earlier.folder
                if earlier
                else claim_folder(folder, f"{corpus.manifest.folder.parent.name}-{head}"),
                head=head,
                recipe=recipe,
                settings=asdict(model.config),
                features=list(corpus.videos.specs.values()),
                dataset=corpus.manifest.ref,
                questions_digest=corpus.questions_digest(),
                data_digest=corpus.digest(),
                skip_missing=skip_missing,
            ).save()
            model.save(run.folder)
            TrainingSet.of(corpus).save(run.folder)
            sets = ", ".join(map(str, run.features)) or "no features"
            note(f"Training {run.folder} on {where}: {len(questions):,} questions from {corpus.dataset.root}; {sets}")
            return run

        return _complete(on_first(begin), model, corpus, log)


def _prepare(
    kind: type[Head],
    recipe: str,
    settings: Mapping[str, Any],
    cache: FeatureCache,
    name: str | None,
    features: Sequence[str],
    skip_missing: bool,
) -> tuple[Any, Corpus]:
    """Settle settings and data, and refuse what cannot work, before any model is loaded."""
    config = kind.recipes[recipe].updated(settings)
    manifest = cache.manifest(name)
    dataset = manifest.dataset()
    named = {feature.partition("-")[0]: feature for feature in features}
    if len(named) < len(features):
        raise ReelError(f"--features {','.join(features)} names two feature sets of one kind")
    cached = [kind for kind in KINDS if cache.fitting(manifest, kind, dataset.clips)]
    config, kinds = kind.plan(config, dataset, cached, list(named))
    corpus = Corpus(cache, manifest, dataset, [named.get(kind, kind) for kind in kinds])
    if not skip_missing:
        corpus.require_features(dataset.questions)
    for split in ("train", "val"):
        if not corpus.usable(split):
            lack = "with features" if corpus.labelled(split) else f"with answers in {dataset.root}"
            raise ReelError(f"{dataset.name} has no {split} questions {lack}. See `reelqa data check`.")
    return config, corpus


def _resumed_settings(
    run: Run, head: str | None, recipe: str | None, dataset: str | None, features: Sequence[str], given: dict[str, Any]
) -> dict[str, Any]:
    """The run's own settings. What the command repeats must agree with them."""
    config = HEADS[run.head].recipes[run.recipe].updated(run.settings)
    stored, wanted = asdict(config), asdict(config.updated(given))
    free = FREE_ON_RESUME if run.history is None else ()
    clashes = [f"{name}={stored[name]}" for name in given if wanted[name] != stored[name] and name not in free]
    clashes += [own for own, asked in ((run.head, head), (run.recipe, recipe)) if asked not in (None, own)]
    if dataset and dataset.partition("@")[0] != run.dataset.partition("@")[0]:
        clashes.append(run.dataset)
    if not set(features) <= {name for spec in run.features for name in (spec.kind, spec.id)}:
        clashes.append(",".join(spec.id for spec in run.features))
    if clashes:
        raise ReelError(f"{run.folder} began with {', '.join(clashes)}, and resumes only with the same")
    return wanted


def _complete(run: Run, model: Head, corpus: Corpus, log: Callable[[Path, dict[str, Any]], None] | None) -> Run:
    """Fit, go back to the best epoch, and calibrate it on val."""
    val = corpus.usable("val")
    best: tuple[float, list[Prediction]] = (-1.0, [])

    def predict() -> list[Prediction]:
        return shared_map(lambda share: model.predict(share, corpus.videos), val)

    def validate() -> float:
        nonlocal best
        predictions = predict()
        score = (
            100 * sum(model.merit(p.answer, q.answer or "") for p, q in zip(predictions, val, strict=True)) / len(val)
        )
        best = max((score, predictions), best, key=lambda pair: pair[0])
        return score

    examples = model.examples(corpus.usable("train"), corpus.videos)
    history = fit(model, examples, validate, run.folder, lambda entry: log(run.folder, entry) if log else None)
    score, predictions = best
    if score < max(entry["val"] for entry in history):  # the best epoch came before a resume
        model.load_state_dict(load_tensors(run.folder / WEIGHTS)[0])
        predictions = predict()
    correct = [is_correct(p.answer, q.answer) for p, q in zip(predictions, val, strict=True)]
    calibration = Calibration.fit([p.candidates[0].probability for p in predictions], correct)

    def finish() -> Run:
        finished = run.save(history=history, calibration=list(calibration))
        for leftover in (run.folder / CHECKPOINT, *run.folder.glob(f".*{TEMPORARY}*")):
            leftover.unlink(missing_ok=True)
        return finished

    return on_first(finish)


def _tensorboard() -> Callable[[Path, dict[str, Any]], None]:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ReelError("--tensorboard needs TensorBoard: pip install tensorboard") from error

    def log(folder: Path, entry: dict[str, Any]) -> None:
        with SummaryWriter(folder / "tensorboard") as writer:
            for name in ("loss", "val"):
                writer.add_scalar(name, entry[name], entry["epoch"])

    return log

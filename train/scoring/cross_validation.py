"""`--folds`: each question answered by a model that was trained without its video.

No fold chooses its own epoch or calibration: the other folds' answers do. All of them choose for the run's own model.
"""

from collections.abc import Callable, Collection, Sequence, Set

from reelqa.common.errors import ReelError
from reelqa.common.files import json_digest, read_json, write_json
from reelqa.common.progress import note
from reelqa.common.records import Question, answer_key
from reelqa.common.signals import StopRequest
from reelqa.train.data.corpus import Corpus
from reelqa.train.data.folds import in_folds, without_fold
from reelqa.train.data.training_data import TrainingData
from reelqa.train.engine.loop import TrainingLoop, best_epoch
from reelqa.train.heads.base import Candidate, Head, Prediction
from reelqa.train.parallel import on_first, process_rank
from reelqa.train.runs.record import Run

from .calibration import Calibration
from .validation import Guess, Validation, fit_calibrations, question_score, standard_error, val_score

FINISHED_FOLDS = "finished-folds"  # in a run, until it has finished
HELD_OUT = "held_out.json"


class OutdatedFolds(ReelError):
    """The run's own set has questions that its folds never answered."""


class CrossValidation:
    """Stands in for the run's `Validation`: an epoch's score is that of the folds' models after as many."""

    def __init__(
        self,
        run: Run,
        data: TrainingData,
        count: int,
        seen: Set[str],
        new_head: Callable[[TrainingData], Head],
        request: StopRequest,
    ) -> None:
        self._run, self._data, self._count = run, data, count
        folds = in_folds(data, count)
        self._fold_of = [fold for own in folds for fold in own]
        self._set_of = [number for number, own in enumerate(folds) for _ in own]
        self.questions = [question for part in data.parts for question in part.train]
        # Answers about videos that were `seen` before this run began are remembered, so they choose nothing.
        marks = (corpus.fingerprints(question) for corpus, train, _ in data.parts for question in train)
        self._telling = [place for place, own in enumerate(marks) if seen.isdisjoint(own)]
        if len({self._fold_of[place] for place in self._telling}) < 2:
            self._telling = list(range(len(self.questions)))
        by_fold = [self._answer_fold(fold, without_fold(data, folds, fold), new_head, request) for fold in range(count)]
        self.guesses: dict[int, list[Guess]] = {}  # by epoch
        for epoch in by_fold[0]:
            remaining = [iter(guesses[epoch]) for guesses in by_fold]
            self.guesses[epoch] = [next(remaining[fold]) for fold in self._fold_of]
        if process_rank().number == 0:
            note("The run's own model, with the folds' scores as val")

    def _answer_fold(
        self, fold: int, data: TrainingData, new_head: Callable[[TrainingData], Head], request: StopRequest
    ) -> dict[int, list[Guess]]:
        """By epoch. Only the answers are kept, so a fold that was stopped begins again."""
        run = self._run
        file = run.folder / FINISHED_FOLDS / f"{fold + 1}-of-{run.settings['epochs']}-epochs.json"
        if stored := on_first(lambda: file.exists() and read_json(file)):
            return {int(epoch): [Guess(*guess) for guess in guesses] for epoch, guesses in stored.items()}
        if process_rank().number == 0:
            note(f"Fold {fold + 1} of {self._count}")
        head = new_head(data)
        validate = Validation(head, data, request)
        examples = head.examples(data.train, head.config.visible(data.videos))
        TrainingLoop(head, examples, validate, None, lambda entry: None, request).run(
            validate.margin if run.began_from else None
        )
        on_first(lambda: write_json(file, validate.guesses))
        return validate.guesses

    def __call__(self, epoch: int) -> float:
        return val_score(self._scores(epoch, self._telling))

    def margin(self) -> float:
        return standard_error(self._scores(0, self._telling))

    def calibrations(self, epoch: int, places: Collection[int] = ()) -> dict[str, Calibration]:
        places = places or self._telling
        return fit_calibrations([self.questions[n] for n in places], [self.guesses[epoch][n] for n in places])

    def _scores(self, epoch: int, places: Collection[int]) -> list[list[float]]:
        sets, head = [list[float]() for _ in self._data.parts], self._run.head_class
        for place in places:
            sets[self._set_of[place]].append(question_score(head, self.questions[place], self.guesses[epoch][place]))
        return sets

    def _best_epoch(self, places: Collection[int]) -> int:
        history = []
        for epoch in self.guesses:
            scores = self._scores(epoch, places)
            history.append({"epoch": epoch, "val": val_score(scores), "margin": 0 if epoch else standard_error(scores)})
        return best_epoch(history)["epoch"]

    def _held_out(self) -> list[Guess]:
        """Each question's answer, at the epoch and with the calibration that the other folds give."""
        chosen: dict[int, Guess] = {}
        for fold in range(self._count):
            others = [place for place in self._telling if self._fold_of[place] != fold]
            epoch = self._best_epoch(others)
            guesses, calibrations = self.guesses[epoch], self.calibrations(epoch, others)
            for place in (place for place, own in enumerate(self._fold_of) if own == fold):
                guess, calibration = guesses[place], calibrations.get(self.questions[place].form, Calibration())
                [top] = calibration.apply([Candidate(guess.answer, guess.probability)])
                chosen[place] = guess._replace(probability=top.probability)
        return [chosen[place] for place in range(len(self.questions))]

    def save(self) -> None:
        keys = [_key(corpus, question) for corpus, train, _ in self._data.parts for question in train]
        write_json(self._run.folder / HELD_OUT, dict(zip(keys, self._held_out(), strict=True)))


def _key(corpus: Corpus, question: Question) -> str:
    """Of what was asked. Its answer has no part in it, so a mended label is scored anew."""
    features = [found.stored[clip] for clip in question.clip_ids for found in corpus.features]
    shown = sorted(corpus.fingerprints(question)), question.span, features
    return json_digest([shown, question.text, sorted(map(answer_key, question.options))])


def held_out_predictions(run: Run, corpus: Corpus) -> Sequence[Prediction] | None:
    """For the set's usable questions. None for another set than the run was cross-validated on."""
    if not run.folds:
        return None
    stored, questions = read_json(run.folder / HELD_OUT), corpus.usable()
    guesses = [stored.get(_key(corpus, question)) for question in questions]
    new = [question for question, guess in zip(questions, guesses, strict=True) if guess is None]
    if new and corpus.manifest.ref in run.datasets:
        raise OutdatedFolds(
            f"{len(new):,} questions of {corpus.dataset.name} or their videos have changed since the folds of "
            f"{run.folder} answered them, such as {new[0].text[:60]!r} about {new[0].video}. Train again with --folds. "
            "With --split test, the run's own model is scored, which has seen those videos."
        )
    if new or not guesses:
        return None
    return [
        Prediction([Candidate(answer, confidence)], shortened=shortened) for answer, confidence, shortened in guesses
    ]

"""`--folds`: each question answered by a model that was trained without its video.

No fold chooses its own epoch or calibration: the other folds' answers do. All of them choose for the run's own model.
"""

import shutil
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from reelqa.common.files import read_json, write_json
from reelqa.common.progress import note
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


class CrossValidation:
    """Stands in for the run's `Validation`: an epoch's score is that of the folds' models after as many."""

    def __init__(
        self, run: Run, data: TrainingData, new_head: Callable[[TrainingData], Head], request: StopRequest
    ) -> None:
        self._run, self._data = run, data
        folds = in_folds(data, run.folds)
        self._fold_of = [fold for own in folds for fold in own]
        self._set_of = [number for number, own in enumerate(folds) for _ in own]
        self.questions = [question for part in data.parts for question in part.train]
        by_fold = [
            self._answer_fold(fold, without_fold(data, folds, fold), new_head, request) for fold in range(run.folds)
        ]
        self.guesses: dict[int, list[Guess]] = {}  # by epoch
        for epoch in by_fold[0]:
            remaining = [iter(guesses[epoch]) for guesses in by_fold]
            self.guesses[epoch] = [next(remaining[fold]) for fold in self._fold_of]

    def _answer_fold(
        self, fold: int, data: TrainingData, new_head: Callable[[TrainingData], Head], request: StopRequest
    ) -> dict[int, list[Guess]]:
        """By epoch. Only the answers are kept, so a fold that was stopped begins again."""
        run = self._run
        file = run.folder / FINISHED_FOLDS / f"{fold + 1}-of-{run.settings['epochs']}-epochs.json"
        if stored := on_first(lambda: file.exists() and read_json(file)):
            return {int(epoch): [Guess(*guess) for guess in guesses] for epoch, guesses in stored.items()}
        if process_rank().number == 0:
            note(f"Fold {fold + 1} of {run.folds}")
        head = new_head(data)
        validate = Validation(head, data, request)
        examples = head.examples(data.train, head.config.visible(data.videos))
        TrainingLoop(head, examples, validate, None, lambda entry: None, request).run(
            validate.margin if run.began_from else None
        )
        on_first(lambda: write_json(file, validate.guesses))
        return validate.guesses

    def __call__(self, epoch: int) -> float:
        return val_score(self._scores(epoch, range(len(self.questions))))

    def margin(self) -> float:
        return standard_error(self._scores(0, range(len(self.questions))))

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
        for fold in range(self._run.folds):
            others = [place for place, own in enumerate(self._fold_of) if own != fold]
            guesses = self.guesses[self._best_epoch(others)]
            calibrations = fit_calibrations([self.questions[n] for n in others], [guesses[n] for n in others])
            for place in (place for place, own in enumerate(self._fold_of) if own == fold):
                guess, calibration = guesses[place], calibrations.get(self.questions[place].form, Calibration())
                [top] = calibration.apply([Candidate(guess.answer, guess.probability)])
                chosen[place] = guess._replace(probability=top.probability)
        return [chosen[place] for place in range(len(self.questions))]

    def save(self) -> None:
        """By the digest of each set's questions."""
        remaining = iter(self._held_out())
        stored = {
            corpus.content_digest(train): [next(remaining) for _ in train] for corpus, train, _ in self._data.parts
        }
        write_json(self._run.folder / HELD_OUT, stored)


def remove_finished_folds(run: Path) -> None:
    shutil.rmtree(run / FINISHED_FOLDS, ignore_errors=True)


def held_out_predictions(run: Run, corpus: Corpus) -> Sequence[Prediction] | None:
    """For the set's usable questions. None unless they are the very ones that the run was cross-validated on."""
    stored: Any = read_json(run.folder / HELD_OUT).get(corpus.content_digest(corpus.usable())) if run.folds else None
    return stored and [Prediction([Candidate(answer, p)], shortened=shortened) for answer, p, shortened in stored]

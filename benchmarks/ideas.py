"""What each idea in the default recipe adds, by cross-validation over the videos of train and val. Test is never read.

    python benchmarks/ideas.py store STORED --dataset msrvtt    # runs RoBERTa and CLIP's text tower once
    python benchmarks/ideas.py run STORED                       # trains the product's head on those outputs

RoBERTa stays frozen here, and each model is scored after its last epoch.
"""

import json
import multiprocessing
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch

from reelqa.cache import FeatureCache, FeatureSpec, Rows
from reelqa.common.device import pick_device
from reelqa.common.progress import note
from reelqa.common.records import Question
from reelqa.common.table import table
from reelqa.train.data.corpus import Corpus
from reelqa.train.data.videos import Videos
from reelqa.train.data.vocabulary import count_answers
from reelqa.train.engine.checkpoints import Position
from reelqa.train.engine.loop import run_epoch
from reelqa.train.engine.step import Stepper
from reelqa.train.heads import TrainingStart
from reelqa.train.heads.diffusion.grounded import PROMPT, GroundedConfig
from reelqa.train.heads.diffusion.head import DiffusionHead
from reelqa.train.scoring.bootstrap import paired_interval

FOLDS = 5
TRAINED = {
    "default recipe": {},
    "without the blank after the question": {"cloze": False},
    "without answers tied to CLIP's text": {"tied_answers": False},
    "without frame-answer similarity": {"similarity": False},
    "without mentions": {"mentions": False},
    "without frame order": {"frame_order": False},
    "without dropout": {"question_dropout": 0, "video_dropout": 0, "output_dropout": 0},
    "without averaged weights": {"average_epochs": 0},
    "without the falling rate": {"decay": False},
    "without either": {"average_epochs": 0, "decay": False},
    "without the video": {"blind": True},
    "with label smoothing 0.1": {"label_smoothing": 0.1},
    "with frames weighted by their content": {"frame_attention": True},
}
SAMPLED = {  # of the default recipe's own models
    "with 1 sampling step": {"sampling_steps": 1},
    "with 50 sampling steps": {"sampling_steps": 50},
}


class StoredLanguage(torch.nn.Module):
    """Looks each question up where the product would run RoBERTa. A question's one token is its number."""

    is_roberta = True

    def __init__(self, pooled, cloze):
        super().__init__()
        self.width = pooled.shape[1] // 2
        blank, mean = torch.tensor(pooled).float().chunk(2, 1)
        blank = blank if cloze else mean
        self.register_buffer("words", torch.stack([blank, 2 * mean - blank], 1))  # which pool to the stored two

    def store(self, questions, advance):
        return False

    def padded(self, questions, length):
        return torch.tensor(questions), torch.ones(len(questions), 2, dtype=torch.bool)

    def forward(self, ids, mask, lower):
        return self.words[ids[:, 0]]


class StoredHead(DiffusionHead):
    """Also looks each answer up where the product would run CLIP."""

    def __init__(self, config, stored, specs, counts):
        super().__init__(config, StoredLanguage(stored["pooled"], config.cloze), specs, counts)
        self.texts = {text: number for number, text in enumerate(stored["texts"])}
        prompts = map(PROMPT.format, stored["answers"])
        vectors = dict(zip(prompts, torch.tensor(stored["embedded"]).float(), strict=True))
        self.network.clip_text = lambda texts, device: torch.stack([vectors[text] for text in texts])

    def _tokens(self, questions):
        return [(self.texts[question.text],) for question in questions], [False] * len(questions)


def cross_validate(job):
    """For each row that one trained setting gives: whether each question was right, averaged over the seeds."""
    path, name, changes, seeds, device = job
    stored = dict(np.load(path))
    questions = [Question(str(n), "train", *row) for n, row in enumerate(stored["questions"].tolist())]
    rows = {video: Rows(values, None, None) for video, values in zip(stored["videos"], stored["features"], strict=True)}
    spec = FeatureSpec(kind="clip", dim=stored["features"].shape[-1], settings={"weights": "stored"})
    videos = Videos({}, {"clip": spec}, {"clip": rows.__getitem__})
    samplings = {name: {}} | ({} if changes else SAMPLED)
    right = {row: np.zeros(len(questions)) for row in [*samplings, *["its classifier"] * (not changes)]}
    for seed in range(seeds):
        fold_of = dict(zip(rows, np.random.default_rng(seed).permutation(len(rows)) % FOLDS, strict=True))
        for fold in range(FOLDS):
            config = GroundedConfig(seed=seed, rows="clip:16").updated(changes)
            seen = [question for question in questions if fold_of[question.video] != fold]
            unseen = [question for question in questions if fold_of[question.video] == fold]
            torch.manual_seed(seed)
            head = StoredHead(config, stored, videos.specs, count_answers(seen)).to(pick_device(device))
            head.prepare(seen, videos)
            examples, at = head.examples(seen, videos), Position()
            stepper = Stepper(head, len(examples.steps(np.random.default_rng(0))))
            for _ in range(config.epochs):
                run_epoch(stepper, examples, at)
                at = Position([*at.history, {}], total_steps=at.total_steps)
            with stepper.averaged(at.total_steps):
                for row, sampling in samplings.items():
                    head.denoiser.config = replace(config, **sampling)
                    for question, prediction in zip(unseen, head.predict(unseen, videos), strict=True):
                        right[row][int(question.id)] += (prediction.answer == question.answer) / seeds
                        if row == name and not changes:
                            said = prediction.variants["classifier"]
                            right["its classifier"][int(question.id)] += (said == question.answer) / seeds
    return right


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("path", type=Path)
@click.option("--dataset")
@click.option("--cache")
def store(path, dataset, cache):
    cache = FeatureCache(cache)
    manifest = cache.manifest(dataset)
    corpus = Corpus(cache, manifest, manifest.dataset(), ["clip"])
    questions = corpus.usable("train") + corpus.usable("val")
    head = DiffusionHead.create(
        GroundedConfig(max_answers=10**9, rows="clip:16"), TrainingStart(questions, corpus.videos, pick_device())
    )
    distinct = list({question.text: question for question in questions}.values())
    batches, videos = head.examples(distinct, corpus.videos), sorted({question.video for question in questions})
    steps = batches.in_order(128)
    with head.answering():
        uploaded = (head.upload(batches.batch(items)) for items in steps)
        pooled = torch.cat([head.network.pool(head.words(batch), batch["mask"]) for batch in uploaded])
    with open(path, "wb") as file:
        np.savez_compressed(
            file,
            questions=[(question.video, question.text, question.answer) for question in questions],
            texts=[distinct[item].text for items in steps for item in items],
            pooled=pooled.half().cpu().numpy(),
            answers=head.vocabulary,
            embedded=head.network.text.half().cpu().numpy(),
            videos=videos,
            features=np.stack([corpus.videos.fixed("clip", [video], 16) for video in videos]),
        )


@main.command()
@click.argument("path", type=Path)
@click.option("--seeds", default=1, help="Each also draws other folds.")
@click.option("--processes", default=1)
@click.option("--device", default="auto")
@click.option("--also", default="{}", help='Further rows, as JSON: {"name": {"setting": value}}.')
def run(path, seeds, processes, device, also):
    jobs = [(path, name, changes, seeds, device) for name, changes in (TRAINED | json.loads(also)).items()]
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        right = {}
        for rows in pool.imap(cross_validate, jobs):
            note(", ".join(f"{name}: {100 * row.mean():.1f}" for name, row in rows.items()))
            right |= rows
    videos, default = np.load(path)["questions"][:, 0], right["default recipe"]
    rows = [
        [name, f"{100 * row.mean():.1f}", "" if row is default else paired_interval(row, default, videos).text("+")]
        for name, row in right.items()
    ]
    print(table(["model", "accuracy", "paired difference"], rows))


if __name__ == "__main__":
    main()

"""Stage two beside plain PyTorch: the same networks in fp32, with the usual loop. Weights are random throughout."""

import itertools
import resource
import time
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from harness import Row, Setup, seconds
from made_up import gpt2_base, make_cache, roberta_base
from transformers import GPT2LMHeadModel

from reelqa.common.device import pick_device
from reelqa.train.data.corpus import Corpus
from reelqa.train.data.vocabulary import count_answers
from reelqa.train.engine.checkpoints import Position
from reelqa.train.engine.loop import run_epoch
from reelqa.train.engine.step import Stepper
from reelqa.train.heads import TrainingStart
from reelqa.train.heads.diffusion.head import DiffusionHead
from reelqa.train.heads.generator.head import GeneratorHead
from reelqa.train.heads.language.masked import MaskedLanguageModel

NOTE = "random weights"


def peak_mb(setup: Setup) -> float:
    if setup.device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    peak = torch.cuda.max_memory_allocated() / 2**20
    torch.cuda.reset_peak_memory_stats()
    return peak


def corpus_of(cache) -> Corpus:
    return Corpus(cache, cache.manifest(), cache.manifest().dataset(), ["clip"])


def epochs_rate(head, questions, videos, epochs: int) -> float:
    """Questions a second in the product's loop, with tokenising, frozen layers and graph capture counted in."""
    start = time.perf_counter()
    examples = head.examples(questions, videos)
    stepper = Stepper(head, len(questions) // head.config.batch_size)
    for epoch in range(epochs):
        run_epoch(stepper, examples, Position([{}] * epoch))  # ends by reading the loss, which waits for the GPU
    return epochs * len(questions) / (time.perf_counter() - start)


def matmul_rate(setup: Setup, dtype: torch.dtype) -> float:
    """Operations a second in a large matrix product: the hardware's limit."""
    size = 8192 if setup.device == "cuda" else 1536
    a = torch.randn(size, size, device=setup.device, dtype=dtype)
    return 2 * size**3 / seconds(lambda: a @ a, setup.device, repeats=5)


class PlainDiffAns:
    """The paper's settings: batches of 128 padded to 20 tokens, features and tokens ready on the device."""

    def __init__(self, head: DiffusionHead, corpus: Corpus) -> None:
        self.head, self.optimizer = head, torch.optim.AdamW(head.parameters(), 1e-4)
        questions = corpus.usable("train")[:128]
        tokens = head.backbone.tokenizer(
            [q.text for q in questions], padding="max_length", truncation=True, max_length=20
        )
        self.ids, self.mask = (torch.tensor(tokens[key], device=head.device) for key in ("input_ids", "attention_mask"))
        self.frames = torch.tensor(np.stack([corpus.features[0][q.video] for q in questions]), device=head.device)
        self.labels = torch.randint(len(head.vocabulary), (128,), device=head.device)

    def condition(self):
        words = self.head.backbone.model(self.ids, self.mask).last_hidden_state
        return self.head.network(words, {"mask": self.mask.bool(), "features/clip": self.frames})

    def denoise(self, x, t, condition):
        denoiser = self.head.denoiser
        return denoiser(denoiser.process.to_unit(x), t, condition, denoiser.transformer.memories(condition))

    def train_step(self) -> None:
        self.head.train()
        condition, t = self.condition(), torch.randint_like(self.labels, 50)
        x0 = F.one_hot(self.labels, len(self.head.vocabulary)) - 0.5
        logits = self.denoise(self.head.denoiser.process.add_noise(x0, t, torch.randn_like(x0)), t, condition)
        (F.cross_entropy(logits, self.labels) + F.cross_entropy(condition.logits, self.labels)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def answer(self) -> list[int]:
        self.head.eval()
        condition = self.condition()
        x = torch.randn_like(condition.logits)
        for t in reversed(range(50)):
            estimate = self.denoise(x, t, condition).softmax(-1)
            x = self.head.denoiser.process.step(x, estimate - 0.5, t, max(t - 1, 0))
        return estimate.argmax(-1).tolist()


def diffusion(setup: Setup):
    gpu = setup.device == "cuda"
    count = setup.count or (39_392 if gpu else 512)  # on a GPU, as many as TGIF-FrameQA has
    tests = count // 3 if gpu else 128
    corpus = corpus_of(make_cache(setup.work / "questions", min(count, 8000), {"train": count, "test": tests}))
    questions, test = corpus.usable("train"), corpus.usable("test")
    counts = {f"a{number}": 1 for number in range(1540)} | count_answers(questions)

    def make(recipe: str) -> DiffusionHead:
        config = DiffusionHead.recipes[recipe].updated({"blocks": 3} if recipe == "paper" else {"frozen_layers": 11})
        config = config.with_rows({"clip": 16})
        language = MaskedLanguageModel.from_pretrained(roberta_base(setup.work))
        language.freeze(config.frozen_layers)
        return DiffusionHead(config, language, corpus.videos.specs, counts).to(pick_device(setup.device))

    plain = PlainDiffAns(make("paper"), corpus)
    steps = 30 if gpu else 1
    training = 128 * steps / seconds(lambda: [plain.train_step() for _ in range(steps)], setup.device, 1 + 2 * gpu)
    answering = 128 / seconds(plain.answer, setup.device, 1 + 8 * gpu, gpu)
    plain.optimizer = None
    peak_mb(setup)
    shared = {"unit": "questions/s", "baseline_name": "plain fp32, batch 128"}
    for recipe, epochs in ("default", 2 if gpu else 6), ("paper", 3 if gpu else 1):
        head = make(recipe)
        tokens = np.mean([len(ids) for ids in head._tokens(questions)[0]])
        limit = matmul_rate(setup, head.compute_dtype) / (6 * 85e6 * tokens) if recipe == "paper" else None
        yield Row(
            name=f"diffusion training, {recipe} recipe",
            ours=epochs_rate(head, questions, corpus.videos, epochs),
            baseline=training,
            target="5x",
            limit=limit,
            peak_mb=peak_mb(setup),
            note=f"{NOTE}; {count:,} questions, mean over {epochs} epochs from the start",
            **shared,
        )
        yield Row(
            name=f"diffusion evaluation, {recipe} recipe, {head.config.sampling_steps or head.config.steps} steps",
            ours=len(test) / seconds(partial(head.predict, test, corpus.videos), setup.device, 1 + 2 * gpu, gpu),
            baseline=answering,
            target="12x" * gpu,
            peak_mb=peak_mb(setup),
            note=f"{NOTE}; {len(test):,} questions",
            **shared,
        )


def generator(setup: Setup):
    """About 512 positions an example, and no two questions that share a video."""
    gpu = setup.device == "cuda"
    count = setup.count or (3200 if gpu else 4)
    corpus = corpus_of(make_cache(setup.work / "stories", count, {"train": count}, story_lines=47))
    questions, device, name = corpus.usable("train"), pick_device(setup.device), gpt2_base(setup.work)

    plain = GPT2LMHeadModel.from_pretrained(name).to(device)
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-4)
    ids = itertools.cycle(torch.randint(1, 50000, (32, 1, 505), device=device))

    def plain_step() -> None:
        example = next(ids)
        labels = example.clone()
        labels[:, :-9] = -100
        plain.train()(example, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def plain_beam() -> None:
        plain.eval().generate(next(ids)[:, :497], num_beams=5, max_new_tokens=12, pad_token_id=0).tolist()

    training, beam = (1 / seconds(work, setup.device, 21 if gpu else 1) for work in (plain_step, plain_beam))
    plain = optimizer = None
    peak_mb(setup)
    config = GeneratorHead.recipes["paper"].updated({"language_model": name, "inputs": "S,C", "answer_tokens": 12})
    head = GeneratorHead.create(config, TrainingStart(questions, corpus.videos, device))
    asked = questions[:1280]
    shared = {"unit": "questions/s", "baseline_name": "plain fp32, batch 1"}
    yield Row(  # before training, which would teach it to end early
        name="GPT-2 beam search, 5 beams, 12 tokens",
        ours=len(asked) / seconds(lambda: head.predict(asked, corpus.videos, "beam"), setup.device, 1, gpu),
        baseline=beam,
        target="15x" * gpu,
        peak_mb=peak_mb(setup),
        note=f"{NOTE}; {len(asked):,} questions",
        **shared,
    )
    yield Row(
        name="GPT-2 training",
        ours=epochs_rate(head, questions, corpus.videos, 1),
        baseline=training,
        target="12x" * gpu,
        limit=matmul_rate(setup, head.compute_dtype) / (6 * 85e6 * 505),
        peak_mb=peak_mb(setup),
        note=f"{NOTE}; {count:,} questions, a first epoch",
        **shared,
    )


BENCHMARKS = {"diffusion": diffusion, "generator": generator}

"""The generator beside transformers' GPT-2, batched by length and in half precision. Weights are random."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from harness import Row, Setup, reserved_mb, seconds, start_memory_count
from made_up import corpus_of, gpt2_base, make_cache
from training import epochs_rate
from transformers import GPT2LMHeadModel

from reelqa.common.device import has_bf16, pick_device
from reelqa.train.data.batching import bucketed, cut
from reelqa.train.heads import TrainingStart
from reelqa.train.heads.generator.batches import row_length
from reelqa.train.heads.generator.head import GeneratorHead

LINES = 30  # of the median story
ANSWER = 9  # tokens
WRITTEN = 12
FUSED_GELU = "gelu_pytorch_tanh"  # the same function as GPT-2's own, in one operator
BEAM_BATCHES = {"cpu": (2, 8), "cuda": (64, 160)}


def plain_training(setup: Setup, model: GPT2LMHeadModel, lengths: list[int]) -> float:
    """Questions a second, warm. Padding stands last, so attention needs no mask, and only answers get logits."""
    optimizer, device = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True), model.device
    steps = bucketed(lengths, 32, np.random.default_rng(0), 20_000 if setup.on_gpu else 2048)
    batches = []
    for items in steps:
        ends = torch.tensor([lengths[item] for item in items], device=device)
        ids = torch.randint(1, 50_000, (len(items), int(ends.max())), device=device)
        batches.append((ids, ends[:, None] - 1 - torch.arange(ANSWER, device=device)))

    def learn(batches: list) -> None:
        for ids, places in batches:
            with torch.autocast(device.type, torch.bfloat16, has_bf16(device)):
                hidden = model.transformer(ids, use_cache=False).last_hidden_state
                logits = model.lm_head(hidden.take_along_dim(places[..., None] - 1, 1))
                loss = F.cross_entropy(logits.flatten(0, 1), ids.gather(1, places).flatten())
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    learn(batches[:1])
    return len(lengths) / seconds(partial(learn, batches), setup.device, repeats=1, warm_up=0)


def plain_beam_search(setup: Setup, model: GPT2LMHeadModel, lengths: list[int], size: int) -> float:
    model.eval().to(torch.bfloat16 if has_bf16(model.device) else torch.float32)
    batches = cut(range(len(lengths)), lengths, lambda count, _: count <= size)

    def answer(batches: list) -> None:
        for items in batches:
            own = torch.tensor([lengths[item] for item in items], device=model.device)
            mask = torch.arange(int(own.max()), device=model.device).flip(0) < own[:, None]
            ids = torch.randint(1, 50_000, mask.shape, device=model.device)
            model.generate(ids, attention_mask=mask, num_beams=5, max_new_tokens=WRITTEN, pad_token_id=0).tolist()

    return len(lengths) / seconds(partial(answer, batches), setup.device, repeats=1)


def prepared(setup: Setup, per_video: int):
    count = setup.count or (3200 if setup.on_gpu else 32)
    folder = setup.work / f"stories-{count}-{per_video}"
    corpus = corpus_of(make_cache(folder, count // per_video, {"train": count}, story_lines=LINES))
    questions, videos = corpus.usable("train"), corpus.videos
    settings = {"language_model": gpt2_base(setup.work), "inputs": "S,C", "answer_tokens": WRITTEN}
    config = GeneratorHead.sized(GeneratorHead.recipes["default"].updated(settings), questions, videos)
    return GeneratorHead.create(config, TrainingStart(questions, videos, pick_device(setup.device))), questions, videos


def generator(setup: Setup):
    if setup.on_gpu:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which would slow the baseline
    for per_video in 1, 4:
        head, questions, videos = prepared(setup, per_video)
        lengths = [row_length([prompt]) for prompt in head.examples(questions, videos).prompts]
        asked = questions[: 640 if setup.on_gpu else 8]
        name = f"transformers, {str(head.compute_dtype).removeprefix('torch.')}, batched by length"
        model = GPT2LMHeadModel.from_pretrained(head.config.language_model, activation_function=FUSED_GELU)
        training = plain_training(setup, model.to(head.device), lengths)
        prompts = [length - ANSWER for length in lengths[: len(asked)]]
        sizes = BEAM_BATCHES[setup.device] if per_video == 1 else ()
        beam_search = {f"{name}, {size} at once": plain_beam_search(setup, model, prompts, size) for size in sizes}
        del model
        note = f"random weights; {min(lengths)} to {max(lengths)} positions, {np.mean(lengths):.0f} on average"
        if beam_search:  # before training, which would teach it to end early
            start_memory_count(setup)
            taken = seconds(partial(head.predict, asked, videos, "beam"), setup.device, repeats=1)
            yield Row(
                name=f"GPT-2 beam search, 5 beams, {WRITTEN} tokens",
                unit="questions/s",
                ours=len(asked) / taken,
                baselines=beam_search,
                target="3x" if setup.on_gpu else "2x",
                peak_mb=reserved_mb(setup),
                note=f"{note}; {len(asked):,} questions",
            )
        start_memory_count(setup)
        yield Row(
            name=f"GPT-2 training, questions about each video: {per_video}",
            unit="questions/s",
            ours=epochs_rate(head, questions, videos, 1),
            baselines={name: training},
            target="1.5x" if setup.on_gpu else "2x",
            peak_mb=reserved_mb(setup),
            note=f"{note}; {len(questions):,} questions, a first epoch",
        )


BENCHMARKS = {"generator": generator}

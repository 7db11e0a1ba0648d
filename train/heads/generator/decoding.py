"""Greedy, beam and nucleus decoding, batched, with a key-value cache.

A question's beams are not copies in the batch. They are fed side by side, K tokens a step, into one cache, and a mask
lets each see the prompt and its own ancestors. So the prompt is encoded and stored once, and nothing is reordered.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reelqa.train.heads.noise import uniform

DECODINGS = ("greedy", "beam", "nucleus")

# (tokens [B, K], positions [B, K], visible [B, K, cached + K]) to log-probabilities [B, K, vocabulary]
DecodeStep = Callable[[Tensor, Tensor, Tensor], Tensor]


def nucleus(log_probabilities: Tensor, top_p: float, chance: Tensor) -> Tensor:
    """[B, 1]: a draw from the smallest set of likeliest tokens that holds `top_p`. chance: [B, 1] in (0, 1)."""
    probabilities, tokens = log_probabilities.exp().sort(descending=True)
    total = probabilities.cumsum(-1)
    last = (total < top_p).sum(-1, keepdim=True).clamp(max=total.shape[1] - 1)
    return tokens.gather(1, torch.searchsorted(total, chance * total.gather(1, last)).minimum(last))


def search(
    first: Tensor,
    prompt: Tensor,
    decode_step: DecodeStep,
    cache: Any,
    *,
    end: int,
    steps: int,
    beams: int = 1,
    top_p: float | None = None,
    seeds: Tensor,
) -> list[list[tuple[list[int], float]]]:
    """For each question, its answers' tokens and log-probabilities, the best first. With `top_p`, one drawn answer.

    first: [B, vocabulary] log-probabilities of the first token; prompt: [B, L], true where the cache is no padding.
    """
    device, vocabulary = first.device, first.shape[-1]
    results: dict[int, list[tuple[list[int], float]]] = {}
    active = torch.arange(len(first), device=device)
    following, visible, lengths = first[:, None], prompt[:, None], prompt.sum(1, keepdim=True)
    scores = torch.zeros(len(first), 1, device=device)
    tokens = torch.zeros(len(first), 1, 0, dtype=torch.long, device=device)
    ended = torch.full((vocabulary,), -torch.inf, device=device).index_fill_(0, torch.tensor([end], device=device), 0)
    for step in range(steps):
        if top_p is None:
            scores, chosen = (scores[..., None] + following).flatten(1).topk(beams)
        else:
            chosen = nucleus(following[:, 0], top_p, uniform(seeds[active], step, 1))
            scores = scores + following[:, 0].gather(1, chosen)
        rows = torch.arange(len(active), device=device)[:, None]
        parents, latest = chosen // vocabulary, chosen % vocabulary  # the beam that each new one goes on from
        tokens = torch.cat([tokens[rows, parents], latest[..., None]], -1)
        itself = torch.eye(beams, dtype=torch.bool, device=device).expand(len(active), -1, -1)
        visible = torch.cat([visible[rows, parents], itself], -1)
        done = (latest == end).all(1) | (step == steps - 1)
        if done.any():
            for question, answers, values in zip(*(x[done].tolist() for x in (active, tokens, scores)), strict=True):
                results[question] = [
                    ([t for t in answer if t != end], v) for answer, v in zip(answers, values, strict=True)
                ]
            keep = (~done).nonzero()[:, 0]
            if not len(keep):
                break
            active, tokens, scores, latest = active[keep], tokens[keep], scores[keep], latest[keep]
            visible, lengths = visible[keep], lengths[keep]
            cache.batch_select_indices(keep)
        following = decode_step(latest, (lengths + step).expand(-1, beams), visible)
        following = torch.where((latest == end)[..., None], ended, following)  # a finished beam keeps its score
    return [results[question] for question in range(len(first))]

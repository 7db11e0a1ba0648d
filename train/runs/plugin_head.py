"""Noticing that a plug-in's head was edited after a run began. A built-in head has migrations instead."""

import ast
import sys
from pathlib import Path

import numpy as np
import torch

from reelqa.cache import FeatureSpec, Rows
from reelqa.common.files import digest
from reelqa.common.records import Clip, Question
from reelqa.train.data.videos import Videos
from reelqa.train.heads import HEADS, Head

QUESTIONS = ("what is the man doing?", "how many")
TOLERANCE = 0.01  # in a log-probability: far above what another CPU makes of it


def source_digest(head: str) -> str | None:
    """Of the file that defines it, without comments and layout.

    None for a built-in head, and for one that has no file, as in a notebook.
    """
    if HEADS.is_built_in(head):
        return None
    module = HEADS[head].__module__
    try:
        source = Path(str(sys.modules[module].__file__)).read_bytes()
        return digest(ast.unparse(ast.parse(source)).encode())
    except AttributeError, KeyError, OSError, SyntaxError, ValueError:
        return None


def witness(head: Head, specs: list[FeatureSpec]) -> list[float] | None:
    """The log-probabilities that a head on the CPU gives its answers about a made-up video, in fp32.

    None for a head that cannot answer about one.
    """
    random, rows = np.random.RandomState(0), {}
    for spec in specs:
        steps = np.arange(0 if spec.per_person else head.config.rows_by_kind.get(spec.kind, 1))
        values = random.normal(size=(len(steps), spec.dim)).astype(np.float16)
        rows[spec.kind] = {"v": Rows(values, steps.astype(np.int32), steps.astype(np.float32))}.__getitem__
    videos = Videos({"v": Clip("v", "v")}, {spec.kind: spec for spec in specs}, rows)
    questions = [Question(str(number), "", "v", text) for number, text in enumerate(QUESTIONS)]
    try:
        with head.in_fp32(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            predictions = head.predict(questions, videos, next(iter(head.decodings), None))
    except Exception:  # someone else's code, on input that it may not expect
        return None
    probabilities = [candidate.probability for made in predictions for candidate in made.candidates]
    return np.log(np.maximum(probabilities, 1e-30)).tolist()


def repeatable_witness(head: Head, specs: list[FeatureSpec]) -> list[float] | None:
    """None for a head that answers at random, whose run could otherwise never be opened again."""
    first = witness(head, specs)
    return first if first and agrees(witness(head, specs), first) else None


def agrees(found: list[float] | None, recorded: list[float]) -> bool:
    return found is not None and len(found) == len(recorded) and np.allclose(found, recorded, 1e-3, TOLERANCE)

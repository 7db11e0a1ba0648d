"""Which steps get a CUDA graph, and budgets of GPU memory, with CUDA itself mocked."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from reelqa.cache import FeatureSpec, Rows
from reelqa.train.data.videos import Videos
from reelqa.train.engine import graphs
from reelqa.train.heads import LoopConfig, TrainingStart
from reelqa.train.heads.diffusion.head import DiffusionHead
from reelqa.train.heads.generator.batches import Prompt, StoryBatches
from reelqa.train.heads.generator.head import GeneratorHead, _answering_positions, _training_positions
from reelqa.train.heads.generator.story import Context

GPU = torch.device("cuda", 0)


class FakeCuda:
    """A graph records the batch that it was captured with, and a replay logs what that batch holds by then."""

    def __init__(self, monkeypatch):
        self.log, self.capturing, self.captures, self.fails = [], None, 0, lambda moment: False
        self.abandon = Mock()
        for name in "Stream", "current_stream", "graph_pool_handle", "synchronize", "empty_cache":
            monkeypatch.setattr(torch.cuda, name, Mock())
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", self.graph)
        self.run = graphs.Graphs(self.step, self.abandon)

    def graph(self):
        recorded = []

        def begin(pool):
            self.capturing, self.captures = recorded, self.captures + 1

        def end():
            self.capturing = None
            if self.fails("building"):
                raise RuntimeError("CUDA error: out of memory")

        def replay():
            self.log.append(("graph", recorded[0]["number"].item()))

        return SimpleNamespace(capture_begin=begin, capture_end=end, replay=replay)

    def step(self, batch):
        if self.fails("plain" if self.capturing is None else "capture"):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if self.capturing is None:
            self.log.append(("plain", batch["number"].item()))
        else:
            self.capturing.append(batch)

    def train(self, batches):
        """Returns how each step ran, having checked that it ran once, on its own batch."""
        for number, batch in enumerate(batches):
            self.run(batch | {"number": torch.tensor(number)})
        assert [step for _, step in self.log] == list(range(number + 1))
        return [way for way, _ in self.log]


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


def of_lengths(lengths):
    return ({"ids": torch.empty(length)} for length in lengths)


def test_common_shapes_get_graphs_however_many_rare_ones_came_first(cuda):
    ways = cuda.train(of_lengths([*range(100), *range(100), *[200, 201] * 20]))
    assert ways[-30:] == ["graph"] * 30
    assert len(cuda.run._captured) == graphs.MAX_GRAPHS


def test_equally_common_shapes_do_not_displace_each_other(cuda):
    cuda.train(of_lengths([*range(100)] * 10))
    assert cuda.captures == graphs.MAX_GRAPHS


def test_nine_steps_in_ten_on_stories_of_varied_length_use_a_graph(cuda):
    """As many questions as DramaQA's training split has, for five epochs that repeat one plan, to save time."""
    random, prompts, story = np.random.default_rng(0), [], GeneratorHead.recipes["default"].story
    for _ in range(4600):
        items = np.zeros((min(int(random.lognormal(5.6, 1)), 960) + 5, 2), np.int32)
        items[:, 0] = random.choice(
            [story.segments[name] for name in ("V", "BBF", "SCR")], len(items), p=random.dirichlet([4, 6, 25])
        )
        context = Context(items, False)
        for question, answer in random.integers(5, 18, (random.integers(1, 8), 2)).tolist():
            prompts.append(Prompt(("scene",), context, [1] * question, [1] * answer))
    specs = {kind: FeatureSpec(kind=kind, dim=1, settings={}) for kind in ("i3d", "boxes")}
    videos = Videos({}, specs, dict.fromkeys(specs, lambda clip: Rows(np.zeros((1, 1)), None, None)))
    sizes = {"batch_size": 32, "batch_tokens": 20_000, "per_row": 4}
    stories = StoryBatches(
        prompts=prompts, videos=videos, story=story, start=0, accumulate=False, few_shapes=True, **sizes
    )
    epoch = [
        {name: torch.empty(tensor.shape, dtype=torch.bool) for name, tensor in stories.batch(step).items()}
        for step in stories.steps(random)
    ]
    ways = cuda.train(epoch * 5)
    assert ways.count("graph") > 0.9 * len(ways)


@pytest.mark.parametrize("moment", ["capture", "building", "plain"])
def test_short_of_memory_training_goes_on_without_graphs(cuda, capsys, moment):
    cuda.fails = lambda now: now == moment and len(cuda.log) >= 3 and not cuda.abandon.called
    assert cuda.train(of_lengths([1, 1, 1, 2, 2, 2, 1])) == ["plain", "graph", "graph", *["plain"] * 4]
    assert cuda.capturing is None and not cuda.run._captured and cuda.abandon.call_count == 1
    assert "without CUDA graphs" in capsys.readouterr().err


def test_a_step_that_does_not_fit_without_graphs_either_fails(cuda):
    cuda.fails = lambda moment: True
    with pytest.raises(torch.OutOfMemoryError):
        cuda.train(of_lengths([1]))
    assert not cuda.abandon.called  # a second try would meet an optimiser that is half set up


def test_a_step_of_several_passes_gets_the_graphs_memory_if_it_needs_it(cuda):
    cuda.train(of_lengths([1, 1]))
    step = Mock(side_effect=[torch.OutOfMemoryError("CUDA out of memory."), None])
    cuda.run.run_plainly(step)
    assert step.call_count == 2 and cuda.abandon.called and not cuda.run._captured


def test_ranks_plan_their_steps_by_the_least_free_memory(gpt2, monkeypatch):
    monkeypatch.setattr("reelqa.train.heads.generator.head.gather", lambda own: [own, 300])
    config = GeneratorHead.recipes["default"].updated({"language_model": gpt2})
    assert (
        GeneratorHead.create(config, TrainingStart([], Videos({}, {}, {}), torch.device("cpu"))).config.batch_tokens
        == 300
    )


@pytest.mark.parametrize(
    "free, kept, training, answering, questions",
    [(79, 0, 20_000, 80_000, 4096), (4, 0, 2000, 8192, 512), (1, 3, 2000, 8192, 512), (0, 0, 1000, 1, 1)],
)
def test_budgets_follow_the_free_memory(monkeypatch, free, kept, training, answering, questions):
    """In GB, of 80. What PyTorch has kept for reuse is free once it is given back."""
    emptied = Mock()
    monkeypatch.setattr(torch.cuda, "empty_cache", emptied)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: ((free + kept * emptied.called) * 2**30, 80 * 2**30))
    assert (_training_positions(GPU), _answering_positions(GPU, 10**6)) == (training, answering)
    assert (
        DiffusionHead._answering_batch(SimpleNamespace(device=GPU, config=LoopConfig(rows="clip:16")), 10**6)
        == questions
    )
    assert _training_positions(GPU, 4, 3 * 10**9) == (3000 if free == 79 else 1000)  # a model of three billion weights

"""A head of your own: the question chooses among the frames, and gates what they show.

    reelqa train --plugin examples/gated_head.py --head gated --set width=128

B is the batch, F the video's rows, D the width, A the answers.
"""

from dataclasses import dataclass

from torch import Tensor, nn

from reelqa.train.heads import (
    HEADS,
    Batch,
    Standardise,
    VocabularyConfig,
    VocabularyHead,
    features_of,
    fraction,
    masked_mean,
    positive,
)


@dataclass(frozen=True, kw_only=True)
class GatedConfig(VocabularyConfig):
    """Each field is a setting for --set, and is stored with the run."""

    width: int = positive(256)
    dropout: float = fraction(0.3)


@HEADS.register("gated")
class GatedHead(VocabularyHead):
    recipes = {"default": GatedConfig(epochs=6, learning_rate=1e-3, backbone_rate=0.03, decay=True)}

    def __init__(self, config: GatedConfig, backbone, specs, counts) -> None:
        super().__init__(config, backbone, specs, counts)
        self.standardise = nn.ModuleDict({kind: Standardise(spec.dim) for kind, spec in specs.items()})
        self.project = nn.ModuleDict({kind: nn.Linear(spec.dim, config.width) for kind, spec in specs.items()})
        self.question = nn.Sequential(nn.LayerNorm(backbone.width), nn.Linear(backbone.width, config.width))
        self.query = nn.Linear(config.width, config.width)
        self.gate = nn.Linear(config.width, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.classifier = nn.Sequential(nn.GELU(), self.dropout, nn.Linear(config.width, len(counts)))

    def prepare(self, questions, videos) -> None:
        for kind, standardise in self.standardise.items():
            standardise.fit(videos.sample(kind, questions))

    def logits(self, batch: Batch) -> Tensor:
        question = self.question(masked_mean(self.words(batch), batch["mask"]))  # [B, D]
        state = question
        for kind, rows in features_of(batch).items():
            frames = self.project[kind](self.dropout(self.standardise[kind](rows)))  # [B, F, D]
            attention = (frames * self.query(question)[:, None]).mean(-1).softmax(-1)  # [B, F]
            seen = (attention[..., None] * frames).sum(1)  # [B, D]
            state = state + self.gate(question).sigmoid() * seen
        return self.classifier(state)  # [B, A]

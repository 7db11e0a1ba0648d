"""The baseline for the diffusion head: its networks on transformers' RoBERTa, in the usual loop under autocast.

As a script it is the paper's whole pipeline, from videos to an accuracy:
plain_diffans.py FOLDER OPEN_CLIP_NAME LANGUAGE_MODEL DEVICE WAY
"""

import csv
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

from reelqa.common.device import has_bf16
from reelqa.train.heads.diffusion.diffans import DiffAns, PaperConfig


class PlainDiffAns(torch.nn.Module):
    def __init__(self, language_model: str, network, denoiser, device: torch.device, frozen_layers: int = 0) -> None:
        super().__init__()
        self.tokenizer, self.device = AutoTokenizer.from_pretrained(language_model), device
        self.language = AutoModel.from_pretrained(language_model, add_pooling_layer=False)
        self.network, self.denoiser = network, denoiser
        self.frozen = [self.language.embeddings, *self.language.encoder.layer[:frozen_layers]] if frozen_layers else []
        for part in self.frozen:
            part.requires_grad_(False)
        trained = [weight for weight in self.to(device).parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which would slow the baseline

    def autocast(self):
        return torch.autocast(self.device.type, torch.bfloat16, has_bf16(self.device))

    def batch(self, texts: list[str], frames: torch.Tensor) -> dict:
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=20, return_tensors="pt")
        ids, mask = tokens.input_ids.to(self.device), tokens.attention_mask.to(self.device).bool()
        no_mentions = ids.new_full((len(ids), 1), -1)
        blanks = (ids == self.tokenizer.mask_token_id).int().argmax(1)
        columns = {"seeds": ids.sum(1), "mentions": no_mentions, "blanks": blanks}
        return {"ids": ids, "mask": mask, "features/clip": frames, **columns}

    def condition(self, batch: dict):
        return self.network(self.language(batch["ids"], batch["mask"]).last_hidden_state, batch)

    def learn(self, batches: Iterable[dict]) -> None:
        self.train()
        for part in self.frozen:
            part.eval()
        for batch in batches:
            with self.autocast():
                condition = self.condition(batch)
                loss = self.denoiser.loss(condition, batch["labels"], F.cross_entropy)
                loss = loss + F.cross_entropy(condition.logits, batch["labels"])
                loss = loss + self.network.side_loss(batch) / len(batch["ids"])
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    @torch.no_grad()
    def answer(self, texts: list[str], frames: torch.Tensor, size: int) -> torch.Tensor:
        """The shortest questions first, with keys and values reused from step to step."""
        self.eval()
        order, answers = torch.tensor([len(text.split()) for text in texts]).argsort(), []
        with self.autocast():
            for items in order.split(size):
                batch = self.batch([texts[item] for item in items.tolist()], frames[items])
                for logits in self.denoiser.sample(self.condition(batch), batch["seeds"]):  # noqa: B007
                    pass
                answers.append(logits.argmax(-1))
        return torch.cat(answers).cpu()[order.argsort()]


def main(folder: str, clip_model: str, language_model: str, device: str, way: str) -> None:
    from plain_extract import extract

    features, config = extract(folder, clip_model, device, way), PaperConfig()
    splits = {file.stem: list(csv.DictReader(file.read_text().splitlines())) for file in Path(folder).glob("*.csv")}
    index = {answer: number for number, answer in enumerate({row["answer"] for row in splits["train"]})}
    texts = {name: [row["question"] for row in rows] for name, rows in splits.items()}
    frames = {name: features[[int(row["video"]) for row in rows]] for name, rows in splits.items()}
    labels = {name: torch.tensor([index.get(row["answer"], -1) for row in rows]) for name, rows in splits.items()}
    network = DiffAns(config, 768, {"clip": features.shape[-1]}, len(index))
    model = PlainDiffAns(language_model, network, network.make_denoiser(), torch.device(device))

    def training_batch(items: torch.Tensor) -> dict:
        batch = model.batch([texts["train"][item] for item in items.tolist()], frames["train"][items])
        return batch | {"labels": labels["train"][items].to(device)}

    def accuracy(split: str) -> float:
        found = model.answer(texts[split], frames[split], 2048 if device == "cuda" else 128)
        return 100 * float((found == labels[split]).float().mean())

    best = (-1.0, {})
    for _ in range(config.epochs):
        model.learn(map(training_batch, torch.randperm(len(texts["train"])).split(config.batch_size)))
        if (score := accuracy("val")) > best[0]:
            best = score, {name: weight.clone() for name, weight in model.state_dict().items()}
    model.load_state_dict(best[1])
    torch.save(best[1], Path(folder).with_name("plain.pt"))
    print(f"accuracy {accuracy('test'):.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Whether real GPT-2 uses each of its inputs, on a generated story set in DramaQA's layout.

Each kind of question can be answered from one input alone, and has four equally likely answers. Two runs with
complementary inputs show every kind both with and without its input.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import click

from reelqa.common.table import table
from reelqa.extract import extract
from reelqa.train import evaluate, train

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.option("--i3d-weights")
@click.option("--box-model", default="resnet152.tv_in1k")
@click.option("--shots", default=161)
@click.option("--epochs", default=4)
def main(folder, i3d_weights, box_model, shots, epochs):
    from story import KINDS, make_story

    data, cache, rows = folder / "data", folder / "cache", []
    if not data.exists():
        make_story(data, shots)
    extract("dramaqa", data, cache=cache, i3d_weights=i3d_weights, box_model=box_model)
    for inputs in "S,V", "M,B":
        settings = {"inputs": inputs, "epochs": epochs, "batch_size": 16}
        run = train("gpt2", out=folder / inputs.replace(",", ""), cache=cache, settings=settings, resume=True)
        evaluate(run, "val", cache=cache, model_metrics=False)
        right = defaultdict(list)
        for row in map(json.loads, (run.folder / "val/predictions.jsonl").read_text().splitlines()):
            right[KINDS[row["question"]]].append(row["correct"])
        rows.append([inputs, *(f"{100 * sum(right[kind]) / len(right[kind]):.0f}" for kind in "SMBV")])
    print(table(["inputs", "subtitles", "metadata", "boxes", "motion"], rows))


if __name__ == "__main__":
    main()

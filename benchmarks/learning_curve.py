"""Test accuracy by the number of training videos: the figures and the picture in docs/results.md.

    python benchmarks/learning_curve.py train OUT FOLDER FEATURES.npz 25 4    # 25 train videos and 4 for val
    python benchmarks/learning_curve.py plot OUT docs/learning_curve.png

FOLDER is in MSRVTT-QA's layout, and its lowest-numbered videos are taken. Run again, `train` resumes.
`plot` shows every scored run in OUT/VIDEOS/MODEL/seed-N, so runs of another version can be put there too.
"""

import json
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import click
import numpy as np
from matplotlib.figure import Figure

from reelqa.cache import FeatureCache
from reelqa.cache.exchange import import_features
from reelqa.common.table import table
from reelqa.train import evaluate, train
from reelqa.train.heads.reuse import reusing_frozen_outputs

MODELS = {"default": {}, "blind": {"settings": {"blind": True}}, "paper": {"recipe": "paper"}}
LABELS = {"default": "Default recipe", "blind": "Default recipe, blind", "paper": "The paper's recipe"}


def write_subset(source: Path, features: Path, sizes: dict[str, int | None], out: Path) -> None:
    (out / "data").mkdir(parents=True, exist_ok=True)
    videos = set()
    for split, size in sizes.items():
        rows = json.loads((source / f"{split}_qa.json").read_bytes())
        chosen = set(sorted({row["video_id"] for row in rows})[:size])
        (out / f"data/{split}_qa.json").write_text(json.dumps([row for row in rows if row["video_id"] in chosen]))
        videos |= {f"video{number}" for number in chosen}
    with np.load(features) as arrays:
        np.savez(out / "features.npz", **{video: arrays[video] for video in videos})


@click.group(help=__doc__)
def main():
    pass


@main.command("train")
@click.argument("out", type=Path)
@click.argument("source", type=Path)
@click.argument("features", type=Path)
@click.argument("videos", type=int)
@click.argument("val", type=int)
@click.option("--runs", default="default:0,default:1,blind:0,paper:0", help="Each is MODEL:SEED.", show_default=True)
@click.option("--clip-model", default="ViT-B-32", help="That made the features.", show_default=True)
def train_runs(out, source, features, videos, val, runs, clip_model):
    out /= str(videos)
    cache = FeatureCache(out / "cache")
    if not cache.manifests():
        write_subset(source, features, {"train": videos, "val": val, "test": None}, out)
        import_features(cache, out / "features.npz", "msrvtt", out / "data", clip_model=clip_model)
    with reusing_frozen_outputs():
        for model, seed in (run.split(":") for run in runs.split(",")):
            start, options = time.perf_counter(), MODELS[model]
            options = options | {"settings": options.get("settings", {}) | {"seed": seed}}
            run = train("diffusion", out=out / model / f"seed-{seed}", cache=cache, resume=True, **options)
            evaluate(run, cache=cache)
            print(f"{run.folder}: {time.perf_counter() - start:.0f} s", flush=True)


@main.command()
@click.argument("out", type=Path)
@click.argument("picture", type=Path)
def plot(out, picture):
    scores = defaultdict(lambda: defaultdict(list))  # by model, then by the number of videos
    for file in sorted(out.glob("*/*/seed-*/test/metrics.json")):
        videos, model = file.relative_to(out).parts[:2]
        scores[model][int(videos)].append(json.loads(file.read_bytes())["accuracy"])
    sizes = sorted({size for own in scores.values() for size in own})
    figure, rows = Figure(figsize=(6.4, 4), dpi=120, layout="constrained"), []
    axes = figure.subplots()
    for model, marker in zip(sorted(scores, key=lambda model: model != "default"), "os^Dv<>", strict=False):
        own, label = dict(sorted(scores[model].items())), LABELS.get(model, model)
        axes.plot(list(own), list(map(fmean, own.values())), marker=marker, label=label)
        rows.append([label, *(", ".join(f"{score:.1f}" for score in own.get(size, ())) for size in sizes)])
    axes.set(xscale="log", xlabel="Training videos", ylabel="Test accuracy (%)")
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(picture)
    print(table(["model", *map(str, sizes)], rows))


if __name__ == "__main__":
    main()

"""Run the benchmarks, each in a process of its own, and print one table."""

import importlib
import json
import multiprocessing
import os
import platform
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

import click
from harness import Row, Setup

from reelqa.common.errors import ReelError
from reelqa.common.hub import model_file
from reelqa.common.table import table

MODULES = ("training", "generating", "whole_job", "interfaces", "pages", "extraction", "backbones")


def find(name: str):
    for module in MODULES:
        if benchmark := importlib.import_module(module).BENCHMARKS.get(name):
            return benchmark
    raise click.UsageError(f"no benchmark {name!r}: they are {', '.join(all_names())}")


def all_names() -> list[str]:
    return [name for module in MODULES for name in importlib.import_module(module).BENCHMARKS]


def measure(name: str, setup: Setup) -> list[Row]:
    return list(find(name)(setup))


def hardware(device: str) -> str:
    import torch

    cpu = f"{len(os.sched_getaffinity(0))} cores of {torch.cpu.get_capabilities().get('cpu_name', platform.machine())}"
    return f"{f'{torch.cuda.get_device_name()}, ' if device == 'cuda' else ''}{cpu}, torch {torch.__version__}"


def can_download() -> bool:
    try:
        return bool(model_file("timm/vit_large_patch14_clip_224.openai", ["open_clip_config.json"]))
    except ReelError:
        return False


def cells(row: Row) -> list[str]:
    def number(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    beside = [f"{ratio:.2f}x {number(row.baselines[name])} ({name})" for name, ratio in row.ratios.items()]
    return [
        row.name,
        f"{number(row.ours)} {row.unit}",
        "; ".join(beside[:1]),
        "; ".join(beside[1:]),
        row.target,
        f"{row.ours / row.limit:.0%}" if row.limit else "",
        f"{row.peak_mb:,.0f}" if row.peak_mb else "",
        row.note,
    ]


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), help="[default: cuda where there is one]")
@click.option("--videos", type=Path, help="A folder of real videos. Without it, videos are generated.")
@click.option("--count", type=int, help="The number of videos or questions.")
@click.option("--random-weights", is_flag=True, help="Download nothing.  [default: only where the hub is out of reach]")
@click.option("--work", type=Path, help="Keep the videos and models that it makes here, for the next run.")
@click.option("--json", "json_file", type=Path, help="Also write the rows here.")
def main(names, device, videos, count, random_weights, work, json_file):
    import torch

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    rows, failed = [], False
    with tempfile.TemporaryDirectory(prefix="reelqa-benchmarks-") as scratch:
        work = (work or Path(scratch)).absolute()
        work.mkdir(parents=True, exist_ok=True)
        random_weights = random_weights or not can_download()
        setup = Setup(work=work, device=device, videos=videos, count=count, random_weights=random_weights)
        for name in names or all_names():
            click.echo(f"Running {name}", err=True)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                try:
                    rows += process.submit(measure, name, setup).result()
                except Exception as error:
                    failed = True
                    click.echo(f"{name} failed: {error.__cause__ or error}", err=True)
            if json_file:
                results = [asdict(row) | {"ratios": row.ratios} for row in rows]
                json_file.write_text(json.dumps({"hardware": hardware(device), "rows": results}, indent=1))
    header = ["path", "reelqa", "strongest baseline", "others", "target", "of the limit", "peak MB", "note"]
    click.echo(f"{hardware(device)}\n\n{table(header, list(map(cells, rows)))}")
    sys.exit(failed)


if __name__ == "__main__":
    main()

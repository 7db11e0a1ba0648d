"""The command line. Each command is a thin call of a public function, imported late so that --help is instant."""

import atexit
import csv
import gc
import json
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

try:
    from reelqa.common.errors import ReelError
    from reelqa.common.plugins import has_plugins, load_plugin
    from reelqa.common.progress import note
    from reelqa.common.signals import Stopped, stopping_like_ctrl_c
except ModuleNotFoundError:
    sys.exit("reelqa is not installed for this Python. In its folder, run: pip install -e .")


def load_plugins(context: click.Context, parameter: click.Parameter, files: tuple[str, ...]) -> None:
    for file in files:
        load_plugin(file)


class Command(click.Command):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        about = "A Python file with your own heads, kinds of feature or readers."
        plugin = click.Option(
            ["--plugin"], multiple=True, metavar="FILE.py", callback=load_plugins, expose_value=False, help=about
        )
        self.params.append(plugin)

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        """click would take the last value of an option that is given twice, and say nothing."""
        _, _, given = self.make_parser(context).parse_args(list(arguments))
        for option in given:
            if isinstance(option, click.Option) and not (option.multiple or option.is_flag) and given.count(option) > 1:
                remedy = "list its values with commas" if option.callback is commas else "it takes one value"
                raise click.UsageError(f"{option.opts[0]} is given more than once: {remedy}", context)
        return super().parse_args(context, arguments)


class Commands(click.Group):
    command_class = Command
    group_class = type

    def invoke(self, context: click.Context) -> Any:
        try:
            with stopping_like_ctrl_c():
                return super().invoke(context)
        except (ReelError, OSError) as error:
            if isinstance(error, BrokenPipeError):
                raise
            raise click.ClickException(str(error)) from error
        except KeyboardInterrupt as stop:
            note("\nInterrupted. Finished work is kept: run the same command again to go on, `train` with --resume.")
            sys.exit(128 + (stop.number if isinstance(stop, Stopped) else signal.SIGINT))


def commas(context: click.Context, parameter: click.Parameter, text: str | None) -> list[str]:
    return [part.strip() for part in (text or "").split(",") if part.strip()]


def assignments(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    if wrong := [text for text in texts if "=" not in text]:
        raise click.BadParameter(f"{wrong[0]!r} is not KEY=VALUE")
    values: dict[str, str] = {}
    for name, value in (text.split("=", 1) for text in texts):
        if values.setdefault(name, value) != value:
            raise click.BadParameter(f"{name} is given twice, as {values[name]} and as {value}")
    return values


def grid(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, list[str]]:
    """A value that has commas of its own stands in double quotes."""
    lists = assignments(context, parameter, texts)
    rows = {
        name: next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True)) for name, text in lists.items()
    }
    return {name: [value.strip() for value in row if value.strip()] for name, row in rows.items()}


def options(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


PATH = click.Path(path_type=Path)
DATASETS = (
    "tgif, tgif-action, tgif-transition, tgif-count, msvd, msrvtt, dramaqa, dramaqa-mc, activitynet, nextqa, "
    "nextqa-mc, or any other name for your own set."
)
run_argument = click.argument("run", type=PATH)
cache_option = click.option("--cache", type=PATH, help="[default: $REELQA_CACHE, else the user's cache folder]")
device_option = click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
cached_dataset = click.option("--dataset", help="A data set in the cache. Optional where there is only one.")
other_dataset = click.option("--dataset", help="A data set in the cache.  [default: the run's own]")
split_option = click.option(
    "--split",
    type=click.Choice(["train", "val", "test", "folds"]),
    help="[default: a run's folds, else test, else val]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
skip_option = click.option("--skip-missing", is_flag=True, help="Go on without the videos that have no features.")
decoding_option = click.option("--decoding", help="For gpt2 runs: greedy, beam or nucleus.  [default: greedy]")
data_option = click.option("--data", type=PATH, help="Its folder.  [default: data/DATASET]")
source_options = options(click.option("--dataset", required=True, help=DATASETS), data_option)
training_options = options(
    click.option("--features", callback=commas, help="Kinds (clip,i3d,boxes), or ids or models from `cache ls`."),
    click.option("--epochs", type=int),
    click.option("--set", "changes", multiple=True, metavar="KEY=VALUE", callback=assignments, help="Any setting."),
    click.option("--config", type=PATH, help="A TOML file of settings. Flags win over it."),
    skip_option,
    cache_option,
    device_option,
)
answerer_options = options(
    run_argument,
    click.option("--clip-model", "clip", help="Where the run's CLIP is now, if it was a folder that has moved."),
    click.option("--i3d-weights", "i3d", help="Likewise for I3D."),
    click.option("--box-model", "boxes", help="Likewise for the box model."),
    click.option("--weights", multiple=True, metavar="KIND=PLACE", callback=assignments, help="Likewise for any kind."),
    cache_option,
    device_option,
)


def gather_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Take the settings' flags out of a command's options."""
    from reelqa.common.settings import read_settings

    config, changes = given.pop("config"), given.pop("changes")
    for name in ("epochs", "seed", "inputs", "blind"):
        if (value := given.pop(name, None)) is not None:
            if str(changes.get(name, value)).lower() != str(value).lower():
                raise click.UsageError(f"--{name} and --set {name}={changes[name]} disagree: give one")
            changes[name] = value
    return (read_settings(config) if config else {}) | changes


def load_answerer(run: Path, device: str, cache: Path | None, weights: dict[str, str], **places: str | None) -> Any:
    from reelqa.infer import Answerer

    return Answerer.load(run, device, cache, weights | {kind: place for kind, place in places.items() if place})


def show_scores(run: Path, dataset: str | None = None, **given: Any) -> dict[str, Any]:
    """On each of these sets, by default the run's own. Returns the last one's."""
    from reelqa.cache import FeatureCache
    from reelqa.common.ranks import current_rank
    from reelqa.extract import sample_frames
    from reelqa.train import Run, evaluate
    from reelqa.train.planning import dataset_names
    from reelqa.train.scoring.figures import describe

    names = dataset_names(dataset, FeatureCache(given["cache"])) or list(Run.open(run).datasets)
    for name in names:
        metrics = evaluate(run, dataset=name, frames=sample_frames, **given)
        title = f"{metrics['dataset']}, " if len(names) > 1 else ""
        if current_rank().number == 0:
            click.echo(f"{title}{describe(metrics)}\n\nReport: {run / metrics['folder'] / 'report.html'}")
    return metrics


def skip_last_collection() -> None:
    """Python would spend a second on PyTorch's objects.

    But a plug-in may count on it to close its files, and without it Triton prints its own objects as leaks.
    """
    if not has_plugins() and "triton" not in sys.modules:
        gc.freeze()


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="reelqa")
def main() -> None:
    """Open-ended video question answering: extract features once, then train from the cache."""
    atexit.register(skip_last_collection)


@main.command()
@click.option("--dataset", help=f"{DATASETS}  [required without --like]")
@data_option
@click.option(
    "--features",
    callback=commas,
    help="Kinds (clip,i3d,boxes), or ids or models from `cache ls`.  [default: clip; for dramaqa i3d,boxes]",
)
@click.option("--like", type=PATH, metavar="RUN", help="Extract the features that this run reads.")
@click.option("--frames", type=int, help="Frames a video, for clip features.  [default: 16]")
@click.option("--clip-model", help="ViT-B-32, ARCHITECTURE/TAG, a hub name, or a folder.  [default: ViT-L-14]")
@click.option("--i3d-weights", type=PATH, help="rgb_imagenet.pt.  [default: downloaded]")
@click.option("--i3d-stride", type=int, help="Keep every Nth of I3D's three rows a second.  [default: 1]")
@click.option("--box-model", help="A timm model.  [default: resnet152.tv_in1k]")
@click.option("--set", "settings", multiple=True, metavar="KIND.OPTION=VALUE", callback=assignments, help="Any option.")
@click.option("--backend", type=click.Choice(["auto", "reference"]), help="reference: the libraries' own networks.")
@click.option("--precision", type=click.Choice(["auto", "fp32", "fp16", "bf16", "fp8", "int8"]), default="auto")
@click.option("--workers", type=int, help="Decoder processes.  [default: by the number of cores]")
@click.option("--limit", type=int, help="Only the first N videos, for a trial.")
@click.option("--time-limit", type=float, help="Seconds that a decoder may go without progress.")
@click.option("--scheduler", metavar="ADDRESS", help="Send the work to this Dask cluster.")
@cache_option
@device_option
def extract(**given: Any) -> None:
    """Fill the cache with the features that it lacks."""
    from reelqa.extract import extract

    summary = extract(**{name: value for name, value in given.items() if value is not None})
    click.echo(summary)
    sys.exit(1 if summary.failed else 0)


@main.command()
@click.option("--head", help="diffusion, classifier, gpt2 or a plug-in's.  [default: diffusion]")
@click.option("--dataset", help="A data set in the cache, or several with commas. Optional where there is only one.")
@click.option("--from", "from_run", type=PATH, metavar="RUN", help="Begin with this run's weights and answers.")
@click.option("--folds", type=int, help="Score every video by cross-validation, and then train on all.")
@click.option("--out", type=PATH, help="The run's folder.  [default: a new one under runs/]")
@click.option("--recipe", help="default or paper.  [default: default]")
@click.option(
    "--inputs", help="For gpt2, any of S,M,V,B,C: subtitles, metadata, I3D, boxes, CLIP.  [default: all at hand]"
)
@click.option("--blind", is_flag=True, default=None, help="The question-only baseline.")
@click.option("--resume", is_flag=True, help="Continue the run in --out, or the latest unfinished one.")
@click.option("--tensorboard", is_flag=True, help="Also log to RUN/tensorboard.")
@click.option("--seed", callback=commas, help="One, or several with commas for a run each.")
@click.option(
    "--sweep", "grid", multiple=True, metavar="KEY=A,B", callback=grid, help="A setting, features, head or recipe."
)
@training_options
def train(seed: list[str], grid: dict[str, list[str]], **given: Any) -> None:
    """Train a head from the cache, and print its scores. A grid of seeds and settings resumes when run again."""
    if grid or len(seed) > 1:
        train_grid(seed, grid, given)
    else:
        train_one(given | {"seed": seed[0] if seed else None})


def train_grid(seeds: list[str], grid: dict[str, list[str]], given: dict[str, Any]) -> None:
    from reelqa.cache import FeatureCache
    from reelqa.cache.advice import command
    from reelqa.common.ranks import current_rank
    from reelqa.extract import sample_frames
    from reelqa.train import compare, sweep
    from reelqa.train.parallel import joined

    for name in *grid, *["seed"] * bool(seeds):
        if name in given["changes"] or (name in ("epochs", "inputs", "blind") and given[name] is not None):
            raise click.UsageError(f"{name} is given both as one value and as a list: leave one out")
    del given["resume"]  # a grid always does
    settings, place = gather_settings(given), {"cache": given["cache"], "device": given["device"]}
    with joined(given["device"]):
        done = sweep(grid=grid, seeds=seeds, settings=settings, **given)
        sets = list(done.runs[0].datasets)
        scores = [
            f"{ref.partition('@')[0]}, " * (len(sets) > 1)
            + str(compare(done.chosen.runs, dataset=ref if len(sets) > 1 else None, frames=sample_frames, **place))
            for ref in sets
        ]
    if current_rank().number == 0:
        if len(done.trials) > 1:
            click.echo(f"{done}\n\nThe chosen setting's scores:")
        click.echo(
            "\n\n".join([*scores, f"Next: {command(FeatureCache(given['cache']).path, 'compare', done.folder)}"])
        )


def train_one(given: dict[str, Any]) -> None:
    from reelqa.cache import FeatureCache
    from reelqa.cache.advice import command, plugin_reminder
    from reelqa.common.ranks import current_rank
    from reelqa.train import train
    from reelqa.train.parallel import joined

    settings = gather_settings(given)
    with joined(given["device"]):
        run = train(settings=settings, **given)
        metrics = show_scores(
            run.folder, cache=given["cache"], device=given["device"], model_metrics=False, hurried=True
        )
    if current_rank().number == 0:
        cache = FeatureCache(given["cache"]).path
        click.echo(f'Next: {command(cache, "ask", run.folder)} VIDEO "QUESTION"')
        if reminder := plugin_reminder(run.features):
            click.echo(reminder.strip())
        if "bleu1" in metrics:
            click.echo(f"For BERTScore and BLEURT too: {command(cache, 'evaluate', run.folder)}")


@main.command()
@run_argument
@options(split_option, other_dataset, decoding_option, skip_option, cache_option, device_option)
def evaluate(**given: Any) -> None:
    """Score a run, and write its metrics, predictions and report."""
    show_scores(**given)


@main.command()
@answerer_options
@click.argument("video")
@click.argument("questions", nargs=-1, required=True)
@click.option("--candidates", callback=commas, help="Choose among these answers, with commas.")
@click.option("--option", "options", multiple=True, help="The same, one at a time: for sentences.")
@click.option("--start", help="Ask about the span from here: seconds, or m:ss.")
@click.option("--end", help="Likewise.  [default: the video's end]")
@click.option("--subtitles", type=PATH, help="SRT or WebVTT, for a gpt2 run.")
@click.option("--metadata", type=PATH, help="A table of people and boxes, for a gpt2 run.")
@click.option("--plot", type=PATH, help="Draw the last answer's evidence and steps to this PNG, SVG or PDF.")
@options(decoding_option, json_option)
def ask(video: str, questions: tuple[str, ...], plot: Path | None, as_json: bool, **given: Any) -> None:
    """Answer questions about a video file, a folder of frames or a cached video's id."""
    asked = {name: given.pop(name) for name in ("candidates", "subtitles", "metadata")}
    asked["candidates"] += given.pop("options")
    span = {name: given.pop(name) for name in ("start", "end")}
    decoding = given.pop("decoding")
    answerer = load_answerer(**given)
    answers = answerer.ask_many(video, questions, decoding=decoding, **asked, **span)
    click.echo(json.dumps([a.as_json() for a in answers], indent=1) if as_json else "\n".join(map(str, answers)))
    if plot:
        from reelqa.infer.plot import plot_trace, save_plot

        explanation = answerer.explain(video, answers[-1], **asked, **span)
        save_plot(plot_trace(questions[-1], explanation, answerer.frames(video, **span)), plot)


@main.command()
@run_argument
@click.argument("questions", type=PATH, required=False)
@click.option("--videos", type=PATH, metavar="FOLDER", help="Where the videos are, at any depth. It extracts them.")
@click.option("--split", type=click.Choice(["train", "val", "test"]), help="The data set's own, in place of a file.")
@click.option("--out", type=PATH, help="A new .jsonl, .csv or .xlsx file.  [default: JSON Lines on stdout]")
@click.option("--format", type=click.Choice(["dramaqa"]), help="One JSON object from question id to option, from 0.")
@options(other_dataset, decoding_option, skip_option, cache_option, device_option)
def predict(**given: Any) -> None:
    """Answer a file of questions, or one of a data set's splits."""
    from reelqa.infer import predict
    from reelqa.train.answer_files import writer_for

    rows = predict(**given)
    if given["out"]:
        click.echo(f"Wrote {len(rows):,} answers to {given['out']}")
    else:
        click.echo(writer_for(None, given["format"])(rows), nl=False)


@main.command()
@click.argument("runs", nargs=-1, required=True, type=PATH)
@click.option("--format", type=click.Choice(["markdown", "csv", "json", "latex"]), default="markdown")
@click.option("--diff", type=PATH, metavar="FILE", help="A new .jsonl, .csv or .xlsx file: where two runs part.")
@options(split_option, other_dataset, decoding_option, skip_option, cache_option, device_option)
def compare(format: str, **given: Any) -> None:
    """Compare runs, with intervals and paired differences from the first. A folder stands for all that it holds."""
    from reelqa.extract import sample_frames
    from reelqa.train import compare

    comparison = compare(frames=sample_frames, **given)
    click.echo(comparison.text(format))
    if format == "csv" and comparison.notes:  # which has no place for them
        note("\n".join(comparison.notes))


@main.command()
@click.argument("predictions", type=PATH)
@source_options
@click.option("--split", type=click.Choice(["train", "val", "test"]), help="[default: test, else val]")
@click.option("--out", type=PATH, required=True, help="A new folder, which `compare` takes like a run.")
@click.option("--model-metrics", is_flag=True, help="For sentences, also BERTScore and BLEURT.")
@options(cache_option, device_option)
def score(**given: Any) -> None:
    """Score another system's predictions: a table with the columns id and prediction."""
    from reelqa.extract import sample_frames
    from reelqa.train import score
    from reelqa.train.scoring.figures import describe

    click.echo(f"{describe(score(frames=sample_frames, **given))}\n\nReport: {given['out'] / 'report.html'}")


@main.command()
@click.argument("folder", type=PATH, default="runs")
@json_option
def runs(folder: Path, as_json: bool) -> None:
    """List the runs below a folder, by default runs/, with their scores and the settings that differ."""
    from reelqa.train.listing import describe_runs, list_runs

    found = list_runs(folder)
    click.echo(json.dumps(found, indent=1) if as_json else describe_runs(found))


@main.command()
@click.argument("paper", type=click.Choice(["diffans", "generator"]))
@cached_dataset
@click.option("--out", type=PATH, help="The folder for the rows' runs.  [default: runs/DATASET-PAPER-tables]")
@click.option("--only", callback=commas, help="For diffans, some of design,diffusion,scale,steps,alpha,blocks.")
@click.option("--seed", type=int)
@training_options
def tables(**given: Any) -> None:
    """Run a paper's ablation tables. Run it again to resume."""
    from reelqa.train import tables

    settings = gather_settings(given)
    click.echo(tables(settings=settings, **given))


@main.command()
@answerer_options
@click.option("--port", type=click.IntRange(1, 65535), help="[default: the first free one from 7860]")
def serve(port: int | None, **given: Any) -> None:
    """Answer in a web page and as JSON, on this machine only."""
    from reelqa.infer.page import serve

    page = serve(load_answerer(**given), port)
    try:
        click.echo(f"Open {page.local_url} (Ctrl-C stops it)")
        page.block_thread()
    finally:
        page.close()


@main.command()
@click.option("--out", "folder", type=PATH, default="reelqa-demo", show_default=True)
@device_option
def demo(**given: Any) -> None:
    """Do the whole job on small clips that it draws itself."""
    from reelqa.infer.demo import demo

    click.echo(demo(**given))


@main.group()
def data() -> None:
    """Look at a data set's folder."""


@data.command()
@options(source_options, cache_option)
def check(dataset: str, data: Path | None, cache: Path | None) -> None:
    """Print the splits, missing videos, answer coverage and overlap."""
    from reelqa.cache import FeatureCache
    from reelqa.common.datasets import check_dataset

    click.echo(check_dataset(FeatureCache(cache).read_dataset(dataset, data)))


@main.group("cache")
def cache_group() -> None:
    """Look after the feature cache."""


@cache_group.command()
@options(json_option, cache_option)
def ls(cache: Path | None, as_json: bool) -> None:
    """List the data sets and feature sets."""
    from reelqa.cache import FeatureCache, upkeep

    held = upkeep.contents(FeatureCache(cache))
    click.echo(json.dumps(held, indent=1) if as_json else upkeep.describe(held))


@cache_group.command()
@cache_option
def verify(cache: Path | None) -> None:
    """Find what is damaged or missing. `extract` redoes it."""
    from reelqa.cache import FeatureCache, upkeep

    verdict = upkeep.verify(FeatureCache(cache))
    click.echo(verdict)
    sys.exit(1 if verdict.problems else 0)


@cache_group.command("gc")
@click.option("--delete", is_flag=True, help="Remove it. Without this, nothing is changed.")
@cache_option
def collect(cache: Path | None, delete: bool) -> None:
    """Show what no data set needs."""
    from reelqa.cache import FeatureCache, upkeep

    click.echo(upkeep.collect(FeatureCache(cache), delete))


@cache_group.command()
@cached_dataset
@click.option("--features", "kind", default="clip", show_default=True, help="A kind, or an id or model.")
@click.option("--out", type=PATH, required=True, help="A new .npz, .h5 or .pth file.")
@options(skip_option, cache_option)
def export(cache: Path | None, **given: Any) -> None:
    """Write features for other people's code."""
    from reelqa.cache import FeatureCache, exchange

    click.echo(f"Wrote {exchange.export_features(FeatureCache(cache), **given):,} videos to {given['out']}")


@cache_group.command("import")
@click.argument("source", type=PATH)
@source_options
@click.option("--features", "kind", default="clip", show_default=True, help="Their kind: clip, i3d or a new name.")
@click.option("--clip-model", help="The CLIP that made them. Without it, no text terms and no new videos in `ask`.")
@cache_option
def import_(cache: Path | None, **given: Any) -> None:
    """Take in a .npz, .h5 or .pth file, or a folder of .npy files."""
    from reelqa.cache import FeatureCache, exchange

    click.echo(exchange.import_features(FeatureCache(cache), **given))


if __name__ == "__main__":
    main()

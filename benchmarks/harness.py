"""What every benchmark shares: the row that it reports, and timing.

A benchmark is a function `(Setup) -> Iterator[Row]`, listed in its module's `BENCHMARKS` dict.
`python benchmarks/run.py` runs them, each in a process of its own.
"""

import gc
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

CLI = [sys.executable, str(Path(__file__).resolve().parents[1] / "cli.py")]
# A child's peak memory starts at its parent's, so commands are started from this small process.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


@dataclass(frozen=True, kw_only=True)
class Setup:
    work: Path  # scratch folder, shared by the benchmarks of one run
    device: str  # cpu or cuda
    videos: Path | None = None  # real videos; without them a benchmark makes its own
    random_weights: bool = False  # set where the hub cannot be reached; a row made with them says so
    count: int | None = None  # overrides the number of videos or questions

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"


@dataclass(frozen=True, kw_only=True)
class Row:
    name: str
    unit: str  # a rate ends in "/s", and more is better; otherwise less is better
    ours: float
    baselines: dict[str, float] = field(default_factory=dict)  # by name; the ratio is to the strongest
    target: str = ""
    limit: float | None = None  # the most that the hardware or the slowest stage allows, in `unit`
    peak_mb: float | None = None  # ours: reserved GPU memory for a GPU model, else resident memory
    note: str = ""

    @property
    def ratios(self) -> dict[str, float]:
        """By baseline, the strongest first."""
        is_rate = self.unit.endswith("/s")
        ratios = {name: self.ours / value if is_rate else value / self.ours for name, value in self.baselines.items()}
        return dict(sorted(ratios.items(), key=lambda entry: entry[1]))


def seconds(work: Callable[[], object], device: str = "cpu", repeats: int = 3, warm_up: int = 1) -> float:
    """Median wall time of `work`, with the GPU's queue drained."""
    times = []
    for _ in range(warm_up + repeats):
        start = time.perf_counter()
        work()
        if device.startswith("cuda"):
            import torch

            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])


def start_memory_count(setup: Setup) -> None:
    if setup.on_gpu:
        import torch

        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def reserved_mb(setup: Setup) -> float | None:
    """The most GPU memory that PyTorch has held since `start_memory_count`."""
    import torch

    return torch.cuda.max_memory_reserved() / 2**20 if setup.on_gpu else None


def run_command(command: Sequence[object], **options: object) -> tuple[float, float]:
    """Run a command to its end. Returns its wall seconds and the peak resident megabytes of its largest process."""
    done = subprocess.run([sys.executable, "-S", "-c", MEASURE, *map(str, command)], capture_output=True, **options)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
    elapsed, peak = map(float, done.stdout.split())
    return elapsed, peak / (2**20 if sys.platform == "darwin" else 2**10)

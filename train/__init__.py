"""Stage two: training and evaluating from the cache alone."""

from .ablations import tables
from .comparison import compare
from .data.torch_dataset import QuestionDataset
from .evaluation import evaluate
from .listing import list_runs
from .other_systems import score
from .prediction import predict
from .runs.record import Run
from .sweeping import sweep
from .training import train

__all__ = ["QuestionDataset", "Run", "compare", "evaluate", "list_runs", "predict", "score", "sweep", "tables", "train"]

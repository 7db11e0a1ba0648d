"""Stage two: training and evaluating from the cache alone."""

from .ablations import tables
from .comparison import compare
from .data.torch_dataset import QuestionDataset
from .evaluation import evaluate
from .prediction import predict
from .runs.record import Run
from .training import train

__all__ = ["QuestionDataset", "Run", "compare", "evaluate", "predict", "tables", "train"]

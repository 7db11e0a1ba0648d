"""Stage two: training and evaluating from the cache alone."""

from .ablations import tables
from .comparison import compare
from .dataset import QuestionDataset
from .evaluation import evaluate
from .prediction import predict
from .run import Run
from .training import train

__all__ = ["QuestionDataset", "Run", "compare", "evaluate", "predict", "tables", "train"]

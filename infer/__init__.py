"""Both stages joined: answering about new videos, the web page and the demo."""

from .answerer import Answerer
from .explanation import Answer, Explanation
from .prediction import predict

__all__ = ["Answer", "Answerer", "Explanation", "predict"]

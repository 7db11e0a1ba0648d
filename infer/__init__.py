"""Both stages joined: answering about new videos, the web page and the demo."""

from .answerer import Answer, Answerer
from .prediction import predict

__all__ = ["Answer", "Answerer", "predict"]

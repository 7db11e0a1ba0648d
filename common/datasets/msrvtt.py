"""MSRVTT-QA."""

from .reader import Reader


class Msrvtt(Reader):
    layout = "train_qa.json\nval_qa.json\ntest_qa.json\nvideo/video0.mp4 ...  (or TrainValVideo/ and TestVideo/)"
    question_files = ("{split}_qa", "{split}")
    number_prefix = "video"
    paper_settings = {"blocks": 2, "halving_epochs": 5}

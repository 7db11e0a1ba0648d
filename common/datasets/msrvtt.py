"""MSRVTT-QA."""

from .reader import Reader


class Msrvtt(Reader):
    layout = "train_qa.json\nval_qa.json\ntest_qa.json\nvideo/video0.mp4 ...  (or TrainValVideo/ and TestVideo/)"
    question_files = ("{split}_qa", "{split}")

    def stems(self, name: str) -> tuple[str, ...]:
        return (f"video{name}" if name.isdigit() else name,)

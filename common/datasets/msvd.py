"""MSVD-QA, whose questions number the videos that MSVD names after their YouTube source."""

from functools import cached_property

from reelqa.common.errors import ReelError

from .files import read_text
from .reader import Reader


class Msvd(Reader):
    layout = (
        "train_qa.json\nval_qa.json\ntest_qa.json\n"
        "youtube_mapping.txt\nYouTubeClips/-4wsuPCjDBc_5_15.avi ...  (or video/vid1.avi ..., with no mapping)"
    )
    question_files = ("{split}_qa", "{split}")
    video_suffix = ".avi"
    number_prefix = "vid"
    paper_settings = {"blocks": 4, "halving_epochs": 5}

    @cached_property
    def aliases(self) -> dict[str, str]:
        """From vid1 to its YouTube name."""
        paths = self.files_named("youtube_mapping")
        if not paths:
            if self.found and not any(id.removeprefix("vid").isdigit() for id in self.found):
                self.notes.append(
                    "The videos have YouTube names, and youtube_mapping.txt, which numbers them, is absent."
                )
            return {}
        path = self.root / self.choose(paths, "name mapping")
        names = {}
        for number, line in enumerate(read_text(path).splitlines(), 1):
            if len(words := line.split()) == 2:
                names[words[1]] = words[0]
            elif words:
                raise ReelError(f"{path}, line {number}: expected a clip's name and its id, as in 'abc_5_15 vid1'")
        return names

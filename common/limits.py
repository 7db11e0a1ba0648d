"""Limits on input. Each lies above what people really bring; past it, input is refused before any long work."""

from .errors import ReelError

MAX_FRAME_PIXELS = 8192 * 8192
MAX_VIDEO_BYTES = 256 * 2**30
MAX_TEXT_FILE_BYTES = 2**30
MAX_UPLOAD_BYTES = 2 * 2**30
MAX_QUESTION_CHARS = 2000  # and an option's
MAX_OPTIONS = 100  # of one question in a file
MAX_FRAMES = 1024  # sampled from a video, or read of it by a head that chooses from a vocabulary
MAX_IMPORTED_VALUES = 2**27  # in one video's array: twelve hours of I3D


def check_question(text: str, where: str) -> None:
    """Refuse an empty or overlong question. `where` opens the message."""
    if not text.strip():
        raise ReelError(f"{where}: the question is empty")
    if len(text) > MAX_QUESTION_CHARS:
        raise ReelError(f"{where}: the question has {len(text):,} characters; the limit is {MAX_QUESTION_CHARS:,}")

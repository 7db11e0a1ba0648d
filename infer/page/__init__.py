"""`serve`: a web page and a JSON interface on this machine's loopback address."""

from reelqa.common.errors import ReelError
from reelqa.common.limits import MAX_UPLOAD_BYTES
from reelqa.infer.answerer import Answerer

from .server import Server


def serve(answerer: Answerer, port: int | None = None, max_upload: int = MAX_UPLOAD_BYTES) -> Server:
    """Start serving in the background. See the server's `local_url`, `block_thread()` and `close()`."""
    _ = answerer.extractor  # or the page would start, and refuse every video
    try:
        return Server(answerer, port, max_upload)
    except ModuleNotFoundError as error:
        raise ReelError("the web page needs Flask: pip install flask") from error

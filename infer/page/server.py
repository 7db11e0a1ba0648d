"""Listening on the loopback address, until `close`."""

import atexit
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from reelqa.common.errors import ReelError
from reelqa.infer.answerer import Answerer

HOST = "127.0.0.1"
USUAL_PORTS = range(7860, 7960)


class Server:
    def __init__(self, answerer: Answerer, port: int | None, max_upload: int) -> None:
        from werkzeug.serving import WSGIRequestHandler, make_server

        from .app import make_app
        from .uploads import Uploads

        class Quiet(WSGIRequestHandler):
            def log_request(self, *details: Any) -> None:
                pass

        with _listening(port) as listener:
            self._uploads = Uploads()
            self._model_thread = ThreadPoolExecutor(1)  # torch would set up its own threads anew for each request's
            app = make_app(answerer, self._uploads, self._model_thread, max_upload)
            self._http = make_server(HOST, 0, app, threaded=True, request_handler=Quiet, fd=listener.fileno())
        self._http.service_actions = self._uploads.remove_old  # type: ignore[method-assign]
        self.local_url = f"http://{HOST}:{self._http.port}/"
        self._thread = threading.Thread(target=self._http.serve_forever, args=[0.1], daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def block_thread(self) -> None:
        """Until Ctrl-C."""
        with suppress(KeyboardInterrupt):
            while self._thread.is_alive():
                self._thread.join(1)

    def close(self) -> None:
        """Stop, and delete the uploads."""
        atexit.unregister(self.close)
        self._http.shutdown()
        self._uploads.close()
        self._model_thread.shutdown(cancel_futures=True)


def _listening(port: int | None) -> socket.socket:
    for number in USUAL_PORTS if port is None else [port]:
        try:
            return socket.create_server((HOST, number))
        except OSError as error:
            cause = error.strerror
    raise ReelError(f"cannot serve on port {port or 'from 7860 up'}: {cause}. Choose another --port.")

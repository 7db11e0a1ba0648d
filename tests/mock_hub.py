"""A hub on this machine, which serves folders as repositories and counts its requests."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

GATED = "someone/gated"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        hub = self.server
        hub.requests.append(self.path)
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        headers, body = {"X-Repo-Commit": hub.commit if revision == "main" else revision}, b""
        if hub.down:
            status = 503
        elif hub.mirror and not (repository in hub.folders and (hub.folders[repository] / name).is_file()):
            status, headers = 404, {}
        elif repository == GATED:
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif repository not in hub.folders:
            status, headers = 401, {"X-Error-Message": "Invalid username or password."}
        elif not (file := hub.folders[repository] / name).is_file():
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        else:
            status, body = 200, file.read_bytes()
            headers["ETag"] = hashlib.sha256(body).hexdigest()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@contextmanager
def mock_hub(monkeypatch, cache):
    """Yield the server, with the hub's client pointed at it and at an empty cache. Put repositories in `folders`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.folders, hub.requests, hub.commit, hub.cache = {}, [], "a" * 40, cache
        hub.down = False
        hub.mirror = False  # which answers a bare 404 for whatever it lacks
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", address)
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()

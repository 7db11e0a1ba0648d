"""Starting decoder processes, and the signals that reach them."""

import signal
import socket
import threading
from contextlib import closing

import psutil
import pytest
from videos import numbered, write_video

from reelqa.common.errors import ReelError
from reelqa.extract.pipeline import decoder_pool as decoders
from reelqa.extract.pipeline.decoder_pool import DecoderPool, Job, Signal

pytestmark = pytest.mark.usefixtures("own_forkers")

# Jobs that ask for no features need no torch, which is slow to import.
NO_TORCH = "import sys, types; sys.modules['torch'] = types.SimpleNamespace(set_num_threads=int)"


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, "LAUNCH", NO_TORCH + decoders.LAUNCH)
    return Job(str(write_video(tmp_path / "a.mp4", numbered(2))), [])


def run(pool: DecoderPool, job: Job) -> list:
    pool.start(iter([job]))
    return [message for _, message in filter(None, pool.messages())]


def test_a_descriptor_stays_open_until_it_has_arrived(job, monkeypatch):
    """As on macOS, a descriptor in transit is only as good as the sender's."""
    send_fds = socket.send_fds
    monkeypatch.setattr(socket, "send_fds", lambda *arguments: threading.Timer(0.2, send_fds, arguments).start())
    with closing(DecoderPool(1, 60)) as pool:
        assert run(pool, job) == [Signal.START, Signal.END]


@pytest.mark.parametrize("launch", ["pass", "import os; os.read(0, 1); os.read(0, 1)"], ids=["dies", "hangs"])
def test_decoders_that_never_start_end_the_run_with_a_message(job, monkeypatch, launch):
    monkeypatch.setattr(decoders, "LAUNCH", launch)
    monkeypatch.setattr(decoders, "START_SECONDS", 0.3)
    with closing(DecoderPool(1, 60)) as pool, pytest.raises(ReelError, match="did not start"):
        run(pool, job)


def test_signals_to_the_whole_job_are_left_to_the_parent(job):
    others = set(psutil.Process().children(recursive=True))
    with closing(DecoderPool(1, 60)) as pool:
        run(pool, job)
        started = set(psutil.Process().children(recursive=True)) - others
        for process in started:
            process.send_signal(signal.SIGTERM)
            process.send_signal(signal.SIGHUP)
        assert run(pool, job) == [Signal.START, Signal.END]
    assert len(started) == 2 and not any(process.is_running() for process in started)

import functools
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

SIGNALS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL, signal.SIGHUP: signal.SIG_DFL}


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """No test touches the user's own cache."""
    monkeypatch.setenv("REELQA_CACHE", str(tmp_path / "default-cache"))


@pytest.fixture(scope="session", autouse=True)
def shared_forker():
    """Starting one means importing torch, which would be most of what a small extraction takes."""
    from reelqa.extract.pipeline import decoder_pool

    own = decoder_pool.Forker
    started = functools.cache(own)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            decoder_pool,
            "Forker",
            lambda: SimpleNamespace(fork=started().fork, kill=started().kill, close=lambda: None),
        )
        yield own
    if started.cache_info().currsize:
        started().close()


@pytest.fixture
def own_forkers(shared_forker, monkeypatch):
    """For tests of the processes themselves."""
    monkeypatch.setattr("reelqa.extract.pipeline.decoder_pool.Forker", shared_forker)


def forget_plugins():
    """As a new process would."""
    from reelqa.common import plugins

    plugins._files.clear()
    for module, name in ("train.heads", "HEADS"), ("extract.kinds", "KINDS"), ("common.datasets", "READERS"):
        if (registry := getattr(sys.modules.get(f"reelqa.{module}"), name, None)) is not None:
            registry._added.clear()
            vars(registry).pop("_entry_points", None)


@pytest.fixture(autouse=True)
def no_plugins_left():
    yield
    forget_plugins()


@pytest.fixture
def usual_handlers():
    """A shell makes its background jobs ignore Ctrl-C, and nohup ignores SIGHUP."""
    before = {number: signal.signal(number, handler) for number, handler in SIGNALS.items()}
    yield
    assert {number: signal.signal(number, handler) for number, handler in before.items()} == SIGNALS


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("REELQA_TEST_DATA"):
        pytest.skip("set REELQA_TEST_DATA to a folder of real clips and question files")
    return Path(os.environ["REELQA_TEST_DATA"])


@pytest.fixture(scope="session")
def roberta(tmp_path_factory):
    from tiny_language import make_roberta
    from transformers import AutoModelForMaskedLM

    return str(make_roberta(tmp_path_factory.mktemp("roberta"), auto_class=AutoModelForMaskedLM))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    from tiny_language import make_gpt2

    return str(make_gpt2(tmp_path_factory.mktemp("gpt2")))


@pytest.fixture(scope="session")
def clip_model(tmp_path_factory):
    from tiny_backbones import make_clip

    return str(make_clip(tmp_path_factory.mktemp("clip")))


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A cache that tests only read."""
    from toy import make_toy

    folder = tmp_path_factory.mktemp("toy")
    features = make_toy(folder / "data", folder / "cache")
    return SimpleNamespace(root=folder / "data", cache=folder / "cache", features=features)


@pytest.fixture
def pets(tmp_path, monkeypatch):
    """The folder of a set whose videos are text files. Its path needs quoting."""
    from text_videos import use_text_videos

    use_text_videos(monkeypatch)
    (home := tmp_path / "my work").mkdir()
    monkeypatch.chdir(home)
    (home / "data/pets").mkdir(parents=True)
    return home / "data/pets"

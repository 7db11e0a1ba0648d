"""Finding a pretrained model's files, in a folder or on the Hugging Face hub, without importing torch.

Only this module talks to the hub, and only for files that are not on the disk. Libraries are given folders.
"""

import errno
import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .errors import ReelError, first_line
from .files import file_sha256, read_json

WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
TOKENIZER_SETTINGS = ("tokenizer_config.json", "config.json")  # either names the tokenizer's class
TOKENIZER_EXTRAS = (*TOKENIZER_SETTINGS, "special_tokens_map.json", "added_tokens.json")
VOCABULARIES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "sentencepiece.bpe.model",
    "spiece.model",
    "spm.model",
    "tokenizer.model",
)
REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
NO_SUCH_MODEL = "there is no folder of that name, and the hub has no such model"


def local_folder(name: str) -> Path | None:
    """The absolute folder that `name` means, or None where it can be a name on the hub."""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return Path(os.path.abspath(path))
    if os.path.isfile(path):
        raise ReelError(f"{path} is a file. Give the model's folder, {os.path.dirname(os.path.abspath(path))}.")
    if not REPOSITORY.fullmatch(name):
        raise ReelError(f"the model folder {path} does not exist")
    return None


def model_file(source: str, names: Sequence[str], extras: Sequence[str] = ()) -> Path:
    """One of `names` in the folder or hub repository `source`. A copy already downloaded needs no network.

    `extras`, which a repository need not have, are fetched first, so that a download cut short never looks whole.
    """
    if found := optional_file(source, names, extras):
        return found
    if local_folder(source) or _snapshot(source):
        raise ReelError(f"the model {source} has no {' or '.join(names)}")
    raise ReelError(f"cannot load the model {source}: {NO_SUCH_MODEL} with a {names[0]}\nCheck the spelling.")


def optional_file(source: str, names: Sequence[str], extras: Sequence[str] = ()) -> Path | None:
    """As `model_file`, but None where the model has none of `names`."""
    if folder := local_folder(source):
        return whole_file(folder, names)
    snapshot = _snapshot(source)
    if snapshot and (found := whole_file(snapshot, names)):
        return found
    try:
        # The rest of a model comes from the commit of what is here, which keeps it in one folder.
        return _download(source, snapshot.name if snapshot else None, names, extras)
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the system's
        raise unavailable(source, error) from error


def tokenizer_folder(source: str) -> Path:
    """The folder with the tokenizer's files. Given one without them, transformers makes an empty tokenizer."""
    if not (vocabulary := optional_file(source, VOCABULARIES, TOKENIZER_EXTRAS)):
        raise ReelError(
            f"the model {source} has no tokenizer files, such as tokenizer.json. "
            "Save its tokenizer there too, with the tokenizer's own `save_pretrained`."
        )
    model_file(source, TOKENIZER_SETTINGS, TOKENIZER_EXTRAS)
    return vocabulary.parent


def whole_file(folder: Path, names: Sequence[str]) -> Path | None:
    """The first of `names` that is in `folder`, along with the files that it needs."""
    for name in names:
        file = folder / name
        if os.path.isfile(file) and all(os.path.isfile(folder / other) for other in _companions(file)):
            return file
    return None


def _companions(file: Path) -> list[str]:
    if file.name.endswith(".index.json"):
        return sorted(set(read_json(file).get("weight_map", {}).values()))
    return ["merges.txt"] if file.name == "vocab.json" else []


def _snapshot(repository: str) -> Path | None:
    """The folder in the hub's cache that holds whatever has been downloaded of `repository`."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    try:
        return cache / "snapshots" / (cache / "refs" / "main").read_text()
    except OSError:
        return None


def _download(repository: str, commit: str | None, names: Sequence[str], extras: Sequence[str]) -> Path | None:
    for name in extras:
        _fetch(repository, commit, name)
    for name in names:
        file = _fetch(repository, commit, name)
        if file and all(_fetch(repository, commit, other) for other in _companions(file)):
            return file
    return None


def _fetch(repository: str, commit: str | None, name: str) -> Path | None:
    """None where the repository has no such file."""
    from huggingface_hub import constants, errors, file_download

    if known := file_download.try_to_load_from_cache(repository, name):
        return Path(known) if isinstance(known, str) else None  # the cache also remembers which files do not exist
    url = file_download.hf_hub_url(repository, name, revision=commit)
    try:
        # One short try, which fails with the cause. Without a network, a download keeps retrying for minutes.
        with suppress(errors.RemoteEntryNotFoundError):  # it is the download that records an absence
            file_download.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return Path(file_download.hf_hub_download(repository, name, revision=commit))
    except errors.RepositoryNotFoundError, errors.RevisionNotFoundError:
        raise
    except errors.HfHubHTTPError as error:
        if error.response.status_code == 404:  # a mirror says no more than that
            return None
        raise


def unavailable(source: str, error: Exception) -> ReelError:
    """Why the hub did not give a model, and the remedy."""
    from huggingface_hub import constants
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RevisionNotFoundError

    status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
    if isinstance(error, GatedRepoError):
        cause = "it is gated"
        remedy = f"Ask for access at {constants.ENDPOINT}/{source}, and then run `hf auth login`."
    elif isinstance(error, RevisionNotFoundError):
        cause = "the hub has dropped the version of which a part is downloaded"
        remedy = f"Run `hf download {source}`."
    elif status == 401 and "Invalid credentials" in str(error):
        cause = "the hub does not accept your token"
        remedy = "Run `hf auth login`, or mend $HF_TOKEN."
    elif status in (401, 404):  # the hub does not tell a stranger whether a private model exists
        cause = NO_SUCH_MODEL
        remedy = "Check the spelling. For a private model, run `hf auth login`."
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        cause = f"{constants.HF_HUB_CACHE}: {error.strerror}"
        remedy = "Set $HF_HOME to a folder that you can write to, on a disk with room."
    else:
        cause = first_line(error)
        remedy = (
            "Check the name and the network, "
            "or download it on another machine and give its folder in place of the name."
        )
    return ReelError(f"cannot load the model {source}: {cause}\n{remedy}")


def weights_hash(path: Path) -> str:
    """SHA-256 of a weights file. The hub's cache names its files by it, which saves reading them."""
    if shards := _companions(path):  # their index has only their names
        return hashlib.sha256("".join(weights_hash(path.with_name(name)) for name in shards).encode()).hexdigest()
    stored = path.resolve()
    if stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name):
        return stored.name
    return file_sha256(path)

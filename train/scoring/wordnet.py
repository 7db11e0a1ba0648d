"""English WordNet for METEOR and WUPS: nltk's copy, Debian's, or a download."""

import io
import warnings
from contextlib import redirect_stderr, suppress
from functools import cache
from pathlib import Path
from typing import Any

import nltk
from nltk.corpus.reader import WordNetCorpusReader

from reelqa.common.errors import ReelError

DEBIAN_WORDNET = Path("/usr/share/wordnet")


class _English(WordNetCorpusReader):
    """Needs neither the multilingual data nor the two files that Debian's wordnet-base leaves out."""

    def open(self, file: str) -> Any:
        if file == "lexnames":  # the names of WordNet's 45 topic files, which no metric looks at
            return io.StringIO("".join(f"{number} topic{number} 0\n" for number in range(45)))
        return super().open(file)

    def map_wn(self, version: str = "wordnet") -> None:
        return None


def _find() -> Any:
    for resource in ("corpora/wordnet/", "corpora/wordnet.zip/wordnet/"):
        with suppress(LookupError):
            return nltk.data.find(resource)
    if (DEBIAN_WORDNET / "data.noun").is_file():
        nltk.data.path.append(str(DEBIAN_WORDNET))  # nltk opens files only below its own path
        return str(DEBIAN_WORDNET)
    return None


@cache
def load_wordnet() -> WordNetCorpusReader:
    if (root := _find()) is None:
        nltk.downloader.NETWORK_TIMEOUT = 10  # seconds; behind a silent firewall nltk would wait two minutes
        with suppress(OSError, ValueError), redirect_stderr(io.StringIO()):
            nltk.download("wordnet", quiet=True, raise_on_error=True)
        if (root := _find()) is None:
            raise ReelError(
                "WordNet is not installed and could not be downloaded; run `python -m nltk.downloader wordnet` "
                "with a network, or install Debian's wordnet-base"
            )
    with warnings.catch_warnings(action="ignore"):  # that there is no multilingual data
        return _English(root, None)

"""Making the cache's folders."""

import stat
from contextlib import suppress
from pathlib import Path


def make_folder(cache: Path, folder: Path) -> None:
    """Make a folder below the cache's own. Whoever may write to that may write to this one, whatever the umask.

    Files follow the umask, so a strict one hides its user's files and locks nobody out of their own work.
    """
    with suppress(OSError):  # the write that follows says what is wrong
        cache.mkdir(parents=True, exist_ok=True)
        mode = cache.stat().st_mode
        shared = mode & stat.S_ISVTX
        shared |= mode & stat.S_IRWXG if mode & stat.S_IWGRP else 0
        shared |= mode & stat.S_IRWXO if mode & stat.S_IWOTH else 0
        path = cache
        for name in folder.relative_to(cache).parts:
            path /= name
            with suppress(FileExistsError):
                path.mkdir()
                if shared:
                    path.chmod(path.stat().st_mode | shared)


def list_names(folder: Path) -> list[str]:
    """The sorted names in a folder, which may not exist yet. Unlike a glob, it raises where it may not look."""
    try:
        return sorted(path.name for path in folder.iterdir())
    except FileNotFoundError, NotADirectoryError:
        return []

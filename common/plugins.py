"""Heads, kinds of feature and readers by name: built in, from an installed package, or from a file."""

import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import ReelError, first_line
from .files import json_digest

_files: dict[Path, ModuleType] = {}  # that are loaded
_registrations: list[str] = []  # the names, in the order of their coming


class Registry[T](Mapping[str, type[T]]):
    """The subclasses of `base` by name. A package's entry point is imported only when its name is asked for."""

    def __init__(
        self, what: str, group: str, base: type, built_in: Mapping[str, type[T]], names: str = r"\w[\w-]*"
    ) -> None:
        """`what` names one of them in messages, `group` is that of their entry points, and `names` a pattern."""
        self._what, self._group, self._base, self._names = what, group, base, names
        self._built_in = dict(built_in)
        self._added: dict[str, type[T]] = {}

    def register(self, name: str) -> Callable[[type[T]], type[T]]:
        """A class decorator."""

        def add(cls: type[T]) -> type[T]:
            self._check(name, cls)
            earlier = self._added.get(name, cls)
            if _full_name(earlier) != _full_name(cls):  # a notebook's cell may define the same class again
                raise ReelError(f"two classes are the {self._what} {name!r}: {_full_name(earlier)}, {_full_name(cls)}")
            self._added[name] = cls
            _registrations.append(name)
            return cls

        return add

    def _check(self, name: str, cls: Any) -> None:
        if name in self._built_in:
            raise ReelError(f"{name!r} is a built-in {self._what}: give yours another name")
        if not (isinstance(name, str) and re.fullmatch(self._names, name)):
            raise ReelError(f"{name!r} cannot name a {self._what}: it must match {self._names}")
        if not (isinstance(cls, type) and issubclass(cls, self._base)):
            raise ReelError(f"the {self._what} {name!r} must be a subclass of {_full_name(self._base)}")
        if lacking := sorted(getattr(cls, "__abstractmethods__", ())):
            raise ReelError(f"the {self._what} {name!r} must define {', '.join(lacking)}")

    @cached_property
    def _entry_points(self) -> Any:
        from importlib.metadata import entry_points

        return entry_points(group=self._group)

    def _load_installed(self, name: str) -> None:
        offered = {point.value: point for point in self._entry_points.select(name=name)}
        if len(offered) > 1:
            raise ReelError(f"several packages have a {self._what} {name!r} ({', '.join(offered)}): uninstall one")
        for place, point in offered.items():
            try:
                cls = point.load()
            except Exception as error:  # someone else's code
                raise ReelError(f"cannot load the {self._what} {name!r} from {place}: {_cause(error)}") from error
            self.register(name)(cls)

    def __getitem__(self, name: str) -> type[T]:
        if name in self._built_in:
            return self._built_in[name]
        if name not in self._added:
            self._load_installed(name)
        return self._added[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._built_in, *self._added, *sorted(self._entry_points.names)]))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def is_built_in(self, name: str) -> bool:
        return name in self._built_in

    def find(self, name: str, needed_by: object = None) -> type[T]:
        """As `self[name]`, with a message for a name that is unknown."""
        if name in self:
            return self[name]
        problem = f"{needed_by} needs the {self._what} {name!r}" if needed_by else f"unknown {self._what} {name!r}"
        raise ReelError(
            f"{problem}: there are only {', '.join(self)}. For a plug-in, install its package or give --plugin FILE.py."
        )


def load_plugin(file: Path | str) -> None:
    """Run a Python file that registers heads, kinds of feature or readers. A file is run only once."""
    path = Path(file).expanduser().resolve()
    if path in _files:
        return
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ReelError(f"cannot read the plug-in {file}: {error.strerror}") from error
    # Named by its whole path, so that a file called random.py hides no library.
    module = ModuleType(f"reelqa_plugin_{path.stem.replace('.', '_')}_{json_digest(str(path))[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    before = len(_registrations)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:  # someone else's code
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise ReelError(f"{file}{f', line {lines[-1]}' if lines else ''}: {_cause(error)}") from error
    if len(_registrations) == before:
        raise ReelError(
            f"the plug-in {file} registers nothing: put @HEADS.register(NAME), @KINDS.register(NAME) or "
            "@READERS.register(NAME) above its class"
        )
    _files[path] = module


def has_plugins() -> bool:
    return bool(_registrations)


def plugin_options() -> list[str]:
    """What gives another command the files that this one has."""
    return [word for path in _files for word in ("--plugin", str(path))]


def pickled_with_plugins(value: object) -> bytes:
    """For another process, which cannot import a plug-in's file or a script's own classes: their code goes along."""
    import cloudpickle

    for module in _files.values():
        cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps(value)


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, ReelError) else f"{type(error).__name__}: {first_line(error)}"

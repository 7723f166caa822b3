"""Reading what users saved, and writing without ever leaving half a file."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from harness.core.errors import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Model = TypeVar("Model", bound=BaseModel)
parse_toml = tomllib.loads


def read_text(path: Path, what: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read the {what} {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise UsageError(f"the {what} {path} is not UTF-8 text; save it as UTF-8") from error


def read_data(path: Path, what: str, parse: Callable[[str], Any] = json.loads) -> dict[str, Any]:
    try:
        data = parse(read_text(path, what))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the {what} {path} does not parse: {error}; fix it or write it again") from error
    if not isinstance(data, dict):
        raise UsageError(f"{path} is not a {what}: its top level must be a table of named values")
    return data


def read_model(path: Path, model: type[Model], what: str, parse: Callable[[str], Any] = json.loads) -> Model:
    """Read a versioned file. Every format is at version 1."""
    data = read_data(path, what, parse)
    if "version" not in data:
        raise UsageError(f"{path} is not a {what}: it has no version")
    if data["version"] != 1:
        raise UsageError(
            f"the {what} {path} has version {data['version']!r}, not the number 1; for a later one, upgrade lenscheck"
        )
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise UsageError(f"{path} is not a valid {what}: {place}: {first['msg']}") from error


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step, so a full disk or a second run cannot damage it."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        if path.exists() and not path.is_file():  # A device or pipe must not be replaced.
            path.write_text(text, encoding="utf-8")
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def require_writable(path: Path) -> None:
    """Fail before a long run rather than after it, and leave what is at `path` alone."""
    try:
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        if path.is_file() or not path.exists():
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def require_apart(inputs: Iterable[Path | str | None], outputs: Iterable[Path | str | None]) -> None:
    """No output may replace an input or another output, under any spelling or link."""
    taken = {_identity(Path(path)): "is an input of this command" for path in inputs if path}
    for path in map(Path, filter(None, outputs)):
        if path.exists() and not path.is_file():  # A device such as /dev/stdout holds nothing to lose.
            continue
        if clash := taken.get(_identity(path)):
            raise UsageError(f"{path} {clash}; give the output another name")
        taken[_identity(path)] = "is named for two outputs"


def _identity(path: Path) -> object:
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """For a read, change and write of one of its files that must not lose another process's change."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)

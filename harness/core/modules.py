"""Importing a Python file that the user names."""

import importlib.util
import os
import sys
import zlib
from pathlib import Path
from types import ModuleType

from harness.core.errors import UsageError, one_line


def file_of(cls: type) -> str:
    """A class from a notebook or a prompt has no file, so a script says where its reader must put it."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return os.path.abspath(file) if file else f"FILE_THAT_DEFINES_{cls.__name__}.py"


def import_file(path: Path, what: str) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"the {what} file {path} does not exist")
    name = f"lenscheck_{zlib.crc32(bytes(path.resolve())):x}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    if spec is None or spec.loader is None:
        raise UsageError(f"the {what} file {path} is not a .py file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # Its neighbours import, as they would for a script.
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise UsageError(f"the {what} file {path} does not import: {one_line(error)}") from error
    return module

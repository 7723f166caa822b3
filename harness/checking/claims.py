"""A property as an object, and the loading of property files."""

from __future__ import annotations

import difflib
import fnmatch
import importlib.util
import inspect
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from harness.core.errors import UsageError, one_line
from harness.core.results import Mode

if TYPE_CHECKING:
    from harness.checking.checks import Check
    from harness.models.specimen import Specimen

    Body = Callable[[Specimen, Check], None]

_PACKAGE = Path(__file__).parent.parent
# The wheel carries the properties inside the package; a checkout has them beside it.
PROPERTIES = _PACKAGE / "properties" if (_PACKAGE / "properties").is_dir() else _PACKAGE.parent / "properties"


@dataclass(frozen=True)
class Claim:
    name: str
    text: str
    body: Body
    modes: tuple[Mode, ...]
    needs: tuple[str, ...]
    needs_model: bool


def claim(
    *,
    modes: Sequence[Mode] = ("raw", "compat"),
    needs: Sequence[str] = ("compat_invariance",),
    needs_model: bool = True,
) -> Callable[[Body], Claim]:
    """Declare `test_NAME(specimen, check)` as the property NAME.

    It runs once in each of `modes`, and only where the properties that it `needs` hold.
    """

    def declare(body: Body) -> Claim:
        text = " ".join((inspect.getdoc(body) or "").split())
        return Claim(body.__name__.removeprefix("test_"), text, body, tuple(modes), tuple(needs), needs_model)

    return declare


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


def load_claims(plugins: Iterable[str] = ()) -> dict[str, Claim]:
    modules = [import_file(path, "property") for path in sorted(PROPERTIES.glob("*/test_*.py"))]
    modules += [import_file(Path(path), "plugin") for path in plugins]
    return {v.name: v for module in modules for v in vars(module).values() if isinstance(v, Claim)}


def select_claims(patterns: Sequence[str], claims: dict[str, Claim]) -> list[str]:
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        wanted = pattern.strip().lower().replace("-", "_")
        matches = [name for name in claims if fnmatch.fnmatch(name.lower(), wanted)]
        if not matches:
            nearest = ", ".join(difflib.get_close_matches(wanted, claims, n=3, cutoff=0))
            raise UsageError(f"no property matches {pattern!r}; nearest: {nearest}")
        chosen.update(matches)
    return [name for name in claims if name in chosen]

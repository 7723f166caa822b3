"""A property as an object, and the loading of property files."""

from __future__ import annotations

import difflib
import fnmatch
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.errors import UsageError
from harness.core.modules import import_file
from harness.core.options import Share
from harness.core.outcomes import Mode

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
    cases: Share
    takes_dtype: bool

    @property
    def file(self) -> Path:
        return Path(inspect.getfile(self.body)).resolve()

    @property
    def group(self) -> str:
        return self.file.parent.name if self.file.is_relative_to(PROPERTIES.resolve()) else "custom"


def claim(
    *,
    modes: Sequence[Mode] = ("raw", "compat"),
    needs: Sequence[str] = ("compat_invariance",),
    needs_model: bool = True,
    cases: Share = "all",
    takes_dtype: bool = True,
) -> Callable[[Body], Claim]:
    """Declare `test_NAME(specimen, check)` as the property NAME.

    It runs once in each of `modes`, and only where the properties that it `needs` hold.
    A dear property can ask for only `some` of the `cases`, and one about TL's shared code for a `few`.
    Unless it `takes_dtype`, it stays in float32 under --dtype.
    """

    def declare(body: Body) -> Claim:
        text = " ".join((inspect.getdoc(body) or "").split())
        name = body.__name__.removeprefix("test_")
        return Claim(name, text, body, tuple(modes), tuple(needs), needs_model, cases, takes_dtype)

    return declare


def load_claims(plugins: Iterable[str] = (), extra: Iterable[Claim] = ()) -> dict[str, Claim]:
    modules = [import_file(path, "property") for path in sorted(PROPERTIES.glob("*/test_*.py"))]
    modules += [import_file(Path(path), "plugin") for path in plugins]
    claims: dict[str, Claim] = {}
    for found in [*(v for module in modules for v in vars(module).values() if isinstance(v, Claim)), *extra]:
        add_claim(claims, found)
    return claims


def add_claim(claims: dict[str, Claim], new: Claim) -> None:
    """One file may be imported twice, by us and by pytest, but no property may take another's name."""
    old = claims.setdefault(new.name, new)
    if old.file != new.file:
        raise UsageError(f"{new.file} defines the property {new.name}, as {old.file} does; give it another name")


def select_claims(patterns: Sequence[str], claims: dict[str, Claim]) -> list[str]:
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        wanted = pattern.strip().lower().replace("-", "_")
        matches = [name for name in claims if fnmatch.fnmatch(name.lower(), wanted)]
        matches = matches or [name for name, found in claims.items() if found.group == wanted]
        if not matches:
            nearest = ", ".join(difflib.get_close_matches(wanted, claims, n=3, cutoff=0))
            raise UsageError(f"no property matches {pattern!r}; nearest: {nearest}")
        chosen.update(matches)
    return [name for name in claims if name in chosen]

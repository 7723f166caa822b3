"""`lenscheck list`."""

import argparse
import json
from collections.abc import Iterator

from harness.core.options import Options, add_options
from harness.reports import wording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser.add_argument, "arch", "property", "adapter", "remote_code", "config", "plugin")


def execute(arguments: argparse.Namespace) -> int:
    print("\n".join(_listing(Options.parsed(arguments))))
    return 0


def _listing(options: Options) -> Iterator[str]:
    from harness.engine.session import Session, UnavailableError, environment
    from harness.models import catalog
    from harness.models.registry import registered

    session = Session(options)
    yield wording.header(environment())
    yield f"\nArchitectures ({len(session.selected)})"
    for key in sorted(session.selected):
        name = catalog.class_name_for(key, session.adapters)
        built_from = "TL's own model" if key == catalog.NATIVE else name or "needs --remote-code"
        yield f"  {key:<45}{catalog.shipped()[key] if name == key else built_from}"
    yield f"\nProperties ({len(session.properties)})"
    for name in session.properties:
        yield f"  {name:<21}{session.claims[name].text}"
    for key in session.selected if options.arch or options.config else ():
        try:
            with registered(key, session.adapters[key]):
                space = session.space(session.origin(key), options.seed)
        except UnavailableError as error:
            yield f"\n{key}: {error}"
            continue
        yield f"\nDrawn for {key} (simplest value first)"
        for name in space.knobs:
            values = space.values(name)
            shown = [values[space.pinned[name]]] if name in space.pinned else values
            yield f"  {name:<44} {' | '.join(dict.fromkeys(map(json.dumps, shown)))}"
        yield f"\nHeld fixed for {key}"
        yield from (f"  {name:<44} {reason}" for name, reason in space.held().items())
        yield from (f"  {name:<44} NOT DRAWN: no rule fits its type" for name in space.undrawn())

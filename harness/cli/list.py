"""`lenscheck list`."""

import argparse
from collections.abc import Iterator

from harness.core.errors import UnavailableError
from harness.core.options import Options, add_options
from harness.engine.checkout import prefer_checkout, require_usable
from harness.reports import wording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser.add_argument, "arch", "property", "adapter", "remote_code", "config", "plugin")


def execute(arguments: argparse.Namespace) -> int:
    prefer_checkout()
    require_usable()
    print("\n".join(_listing(Options.parsed(arguments))))
    return 0


def _listing(options: Options) -> Iterator[str]:
    from harness.engine.session import Session
    from harness.models import catalog
    from harness.models.environment import environment

    session = Session(options)
    architectures = session.architectures
    yield wording.header(environment())
    yield f"\nArchitectures ({len(architectures.selected)})"
    for key in sorted(architectures.selected):
        name = catalog.class_name_for(key, architectures.adapters)
        built_from = "TL's own model" if key == catalog.NATIVE else name or "needs --remote-code"
        yield f"  {key:<45}{catalog.shipped()[key] if name == key else built_from}"
    yield f"\nProperties ({len(session.properties)})"
    claims = [session.claims[name] for name in session.properties]
    for group in dict.fromkeys(claim.group for claim in claims):
        yield f" {group}"
        yield from (f"  {claim.name:<21}{claim.text}" for claim in claims if claim.group == group)
    for key in architectures.selected if options.arch or options.config else ():
        try:
            with architectures.opened(key) as origin:
                space = architectures.space(origin, options.seed)
        except UnavailableError as error:
            yield f"\n{key}: {error}"
            continue
        yield f"\nDrawn for {key} (simplest value first)"
        for name, knob in space.knobs.items():
            kinds = [space.pinned[name].kind] if name in space.pinned else range(len(knob.values))
            yield f"  {name:<44} {' | '.join(dict.fromkeys(space.class_in_words(name, kind) for kind in kinds))}"
        yield f"\nHeld fixed for {key}"
        yield from (f"  {name:<44} {reason}" for name, reason in space.held().items())
        yield from (f"  {name:<44} NOT DRAWN: no rule fits its type" for name in space.undrawn())

from functools import partial
from typing import Any

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.structure.gaps import declaration_for, extent, unmapped, unread
from harness.checking.structure.promises import gated_hooks, other_ends, promised_hooks
from harness.checking.structure.reference import has_reference, reference_bridge
from harness.checking.structure.wrappers import wrappers
from harness.models.specimen import Specimen

Found = tuple[float, float]  # One if it is there, against one.


def module_is_mapped(bridge: Any, path: str) -> Found:
    """Each HF module with weights is wrapped by a component, or is a gap that the adapter declares."""
    hook = getattr(bridge.original_model.get_submodule(path), "hook_out", None)
    return float(any(hook is point for point in bridge.hook_dict.values())), 1.0


def promised_hook_exists(bridge: Any, hook: str) -> Found:
    """The bridge has each hook that TL promises for a model of this structure."""
    return float(hook in bridge.hook_dict), 1.0


def promised_hook_fires(cache: Any, hook: str) -> Found:
    """run_with_cache returns each hook that TL promises for a model of this structure."""
    return float(hook in cache.cache_dict), 1.0


def flag_has_its_hook(bridge: Any, hook: str) -> Found:
    """A flag that TL lets one switch on has its hooks, in every block that has the sublayer."""
    return float(hook in bridge.hook_dict), 1.0


def alias_resolves(bridge: Any, hook: str) -> Found:
    """Each alias that a component lists names a hook."""
    return float(hook in bridge.hook_dict), 1.0


def reference_name_exists(bridge: Any, name: str) -> Found:
    """An adapter has each hook and weight that TL's own adapter has on the same model."""
    return float(name in bridge.hook_dict or name in bridge.state_dict()), 1.0


def _refusal_of(bridge: Any, flag: str) -> str | None:
    try:
        getattr(bridge, f"set_{flag}")(True)
    except Exception as error:
        return f"TL refuses {flag} on this model" if isinstance(error, NotImplementedError) else None
    getattr(bridge, f"set_{flag}")(False)
    return None


def _names(bridge: Any) -> set[str]:
    return {*bridge.hook_dict, *bridge.state_dict()}


@claim(needs=["builds"])
def test_hook_surface(specimen: Specimen, check: Check) -> None:
    """The hooks that TL promises for this structure exist, and each HF module with weights is mapped or declared."""
    bridge = specimen.bridge
    existing, declared = set(bridge.hook_dict), partial(declaration_for, bridge.adapter)

    def expect(probe: Any, hook: str) -> None:
        check(probe, hook=hook, where=hook, unless=partial(declared, hook), exact=True)

    def excuse(path: str) -> str | None:
        return declared(path) or unread(specimen, path)

    promised = promised_hooks(specimen)
    aliases = [f"{name}.{alias}" for name, part in wrappers(specimen).values() for alias in part.hook_aliases or {}]
    for hook in dict.fromkeys(promised + aliases):
        if hook not in existing:
            expect(promised_hook_exists if hook in promised else alias_resolves, hook)
    for flag, hook in gated_hooks(specimen):
        if hook not in existing and not declared(hook):
            check(flag_has_its_hook, hook=hook, where=hook, unless=partial(_refusal_of, bridge, flag), exact=True)
    if specimen.mode == "raw":
        for path in unmapped(specimen):
            place, hint = extent(specimen, path), f"nothing wraps HF's {path}"
            check(module_is_mapped, path=path, where=place, hint=hint, unless=partial(excuse, path), exact=True)
        if has_reference(specimen):
            reference = reference_bridge(specimen)
            if reference is None:
                check.note("TL's own adapter cannot wrap this model, so there is no reference")
            for name in sorted(_names(reference) - _names(bridge) - set(promised)) if reference else ():
                check(reference_name_exists, name=name, where=name, unless=partial(declared, name), exact=True)
    check.require_cache()
    for hook in dict.fromkeys([*promised, *other_ends(specimen)]):
        if hook in existing:
            expect(promised_hook_fires, hook)

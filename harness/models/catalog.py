"""Every key in TL's registry and entry points, and the HF class that it stands for."""

import difflib
import fnmatch
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import transformers
from transformer_lens.model_bridge.sources.transformers import get_hf_model_class_for_architecture
from transformers.models.auto import modeling_auto

from harness.core.errors import UsageError

NATIVE = "TransformerLensNative"


@cache
def shipped() -> dict[str, str]:
    """HF class name -> model type, read from the auto mappings so that no model code is imported."""
    found: dict[str, str] = {}
    for name, mapping in vars(modeling_auto).items():
        if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", name):
            for model_type, classes in mapping.items():
                for class_name in [classes] if isinstance(classes, str) else classes:
                    # A class can serve several types; its own is the one that it is named after.
                    if class_name not in found or _plain(class_name).startswith(_plain(model_type)):
                        found[class_name] = model_type
    return found


def class_name_for(key: str, adapters: dict[str, type]) -> str | None:
    """The key itself, or for an alias the shipped class with the same spelling or the same adapter."""
    if key in shipped():
        return key
    respelled = (name for name in shipped() if name.lower() == key.lower())
    siblings = (name for name, adapter in adapters.items() if adapter is adapters.get(key) and name in shipped())
    # A key that looks like another head of a model that this transformers lacks is no alias.
    return next(respelled, None) or (None if key.endswith("ForConditionalGeneration") else next(siblings, None))


def model_class_for(name: str, as_tl_loads_it: bool = True) -> Any:
    """A key without a task head names a kind of checkpoint, and TL chooses the class that it loads into."""
    named = getattr(transformers, name)
    if as_tl_loads_it and name.endswith(("Model", "ForPreTraining")):
        return get_hf_model_class_for_architecture(name)._model_mapping.get(named.config_class, named)
    return named


def _plain(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.lower())


def _spellings(key: str) -> set[str]:
    stem = re.sub(r"(For[A-Z]\w*|(With)?LMHead\w*|MTModel|Model(LM)?)$", "", key)
    return {_plain(name) for name in (key, stem, shipped().get(key, key))}


def select(patterns: Iterable[str], keys: Iterable[str]) -> tuple[list[str], list[str]]:
    """The keys that the patterns match, and those among them that were named without a glob."""
    spellings = {key: _spellings(key) for key in keys}
    chosen: dict[str, None] = {}
    named = []
    for pattern in patterns:
        wanted = pattern.lower() if "[" in pattern else _plain(pattern)
        matches = [pattern] if pattern in spellings else []
        matches = matches or [key for key in spellings if _plain(shipped().get(key, "")) == wanted]
        matches = matches or [key for key, names in spellings.items() if fnmatch.filter(names, wanted)]
        if not matches:
            raise UsageError(_unknown(pattern, spellings))
        chosen |= dict.fromkeys(matches)
        if not set(pattern) & set("*?["):
            named.append(matches[0])
    return list(chosen), named


def select_one(pattern: str, keys: list[str]) -> str:
    """The one class that `pattern` names, among TL's keys or else among all that transformers ships."""
    candidates = list(dict.fromkeys([*keys, *shipped()]))
    matches = select([pattern], candidates)[0]
    for preferred in (
        matches,
        [key for key in matches if key in keys],
        fnmatch.filter(matches, "*ForCausalLM"),
    ):
        if len(preferred) == 1:
            return preferred[0]
    raise UsageError(f"{pattern!r} matches several classes; name one of: {', '.join(matches[:8])}")


def _unknown(pattern: str, spellings: dict[str, set[str]]) -> str:
    def closeness(key: str) -> float:
        return max(difflib.SequenceMatcher(None, _plain(pattern), name).ratio() for name in spellings[key])

    nearest = ", ".join(sorted(spellings, key=closeness, reverse=True)[:3])
    return f"no architecture matches {pattern!r}; nearest: {nearest} (`lenscheck list` shows all)"

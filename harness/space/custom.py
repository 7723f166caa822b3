"""Rules for a config class of custom code. Its released config says which fields exist, and what they usually are."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from harness.space import fields
from harness.space.attention import resized_factors
from harness.space.fields import Field
from harness.space.recipes import recipe_for
from harness.space.rules import Rule, follow, hold
from harness.space.scope import Schema

_METADATA = re.compile(
    r"_\w*|auto_map|architectures|model_type|(torch_)?dtype|transformers_version|\w*implementation\w*"
)
_CONTEXT = re.compile(r"\w*(length|len|positions|block_size|ctx)")
_RELEASED = "the value in the code's own config.json"


def custom_schema(config_class: Any, released: dict[str, Any]) -> Schema:
    """A config that takes `**kwargs` declares nothing, so the released values count as fields too."""
    aliases = getattr(config_class, "attribute_map", {})
    released = {aliases.get(name, name): value for name, value in released.items() if not _METADATA.fullmatch(name)}
    declared = {field.name: field for field in fields.fields_of(config_class) if not _METADATA.fullmatch(field.name)}
    for name, value in released.items():
        if value is not None or name not in declared:
            is_multiplier = re.fullmatch(fields.MULTIPLIER, name) and type(value) is int
            declared[name] = Field(name, "float" if is_multiplier else type(value).__name__, value)
    special = {name: rule for name, value in released.items() if (rule := _special_rule(name, value, released))}
    schema = Schema.of(config_class, inherited=special | recipe_for(config_class), declared=list(declared.values()))
    held = {name: hold(_RELEASED, released[name]) for name in schema.undrawn if name in released}
    return replace(schema, rules=schema.rules | held, undrawn=[name for name in schema.undrawn if name not in held])


def _special_rule(name: str, value: Any, released: dict[str, Any]) -> Rule | None:
    if isinstance(value, dict) and "long_factor" in value:
        return follow(lambda c: resized_factors(c, value))
    if type(value) is not int or value < 64 or fields.rule_by_name(name):
        return None
    for other, size in released.items():  # A size of no known name may still repeat one that has such a name.
        if re.fullmatch(f"{fields.HIDDEN}|vocab_size", other) and value % size == 0 and not _CONTEXT.fullmatch(name):
            return follow(_times(value // size, other))
    return fields.rule_by_name("max_position_embeddings") if value >= 512 and _CONTEXT.fullmatch(name) else None


def _times(factor: int, field: str) -> Callable[[Any], int]:
    return lambda c: min(factor, 8) * getattr(c, field)

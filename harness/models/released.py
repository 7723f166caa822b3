"""Released models as starting points: find their config, and keep its flags while the sizes shrink."""

import copy
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.core.errors import UsageError, one_line
from harness.core.files import read_data
from harness.models import catalog
from harness.space.knobs import Space
from harness.space.rows import Choice
from harness.space.rules import Draw, hold
from harness.space.scope import Schema


def read_config(location: str) -> dict[str, Any]:
    path = Path(location).expanduser()
    if not path.exists():
        if not re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", location) or location.lower().endswith(".json"):
            raise UsageError(f"{location} does not exist; give a folder, a config.json or a Hub id")
        import huggingface_hub

        try:
            path = Path(huggingface_hub.hf_hub_download(location, "config.json"))
        except Exception as error:  # The Hub client has many types for "cannot fetch".
            cause = one_line(error)
            raise UsageError(f"{location} is no local path, and the Hub gave no config.json: {cause}") from error
    return read_data(path / "config.json" if path.is_dir() else path, "config")


def key_for(config: dict[str, Any], keys: list[str], location: str) -> str:
    stated = config.get("architectures")
    named = [key for key in (stated if isinstance(stated, list) else []) if key in keys]
    same_type = [key for key in keys if catalog.shipped().get(key, "") == config.get("model_type")]
    if not named + same_type:
        what = stated or config.get("model_type") or "no architecture"
        raise UsageError(f"the config {location} names {what}, which TL does not support; name one with --arch")
    return (named + same_type)[0]


def pin_flags(space: Space, config_class: Any, config: dict[str, Any], location: str) -> None:
    """Give each flag the released value in every planned row. Shrinking still shows which of them matter."""
    try:
        parsed = config_class.from_dict(copy.deepcopy(config))
    except Exception as error:  # Config classes validate with exception types of their own.
        cause = one_line(error)
        raise UsageError(f"{config_class.__name__} rejects the config {location}: {cause}; fix that field") from error
    _pin(space, space.schema, parsed)


def _pin(space: Space, schema: Schema, parsed: Any) -> None:
    released = parsed.to_dict()
    if rope := released.get("rope_parameters"):
        released |= {"rope_type": rope, "rope_theta": rope.get("rope_theta", 10000.0)}
        released["partial_rotary_factor"] = fraction = rope.get("partial_rotary_factor") or 1.0
        if fraction not in (0.5, 1.0):  # Heads of 40 give an even rotary width for every released fraction.
            schema.rules[schema.roles["hidden"]] = hold("fits the rotary fraction", lambda c: 40 * c.heads)
            schema.rules |= {"head_dim": hold("fits the rotary fraction", 40)} if "head_dim" in schema.rules else {}
    for name, rule in schema.rules.items():
        if isinstance(rule, Draw) and not rule.is_size and name in released:
            schema.rules[name] = replace(rule, values=(rule.values[0], released[name]), common=2, themes=())
            space.pinned[schema.prefix + name] = Choice(1)
    for name, child in schema.children.items():
        if (sub_config := getattr(parsed, name, None)) is not None:
            _pin(space, child, sub_config)

"""One config or sub-config: its rules (`Schema`), and their values for one row of choices (`Scope`)."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from harness.space import fields
from harness.space.attention import attention_rules
from harness.space.recipes import recipe_for
from harness.space.rows import SIMPLEST, Row, chosen
from harness.space.rules import HF_DEFAULT, Hold, Rule, hold


@dataclass
class Schema:
    prefix: str
    rules: dict[str, Rule]
    defaults: dict[str, Any]
    children: dict[str, Schema]
    undrawn: list[str]

    @classmethod
    def of(
        cls,
        config_class: Any,
        default: Any = None,
        prefix: str = "",
        inherited: Any = None,
        declared: list[fields.Field] | None = None,
    ) -> Schema:
        """`inherited` holds what the parent's recipe says about this sub-config. `declared` replaces its fields."""
        default = _default_instance(config_class) if default is None else default
        declared = declared or fields.fields_of(config_class)
        recipe = recipe_for(config_class) | (inherited or {})
        rules = attention_rules(config_class, {field.name for field in declared}, default)
        if not prefix:
            rules["dropout_level"] = fields.DROPOUT_LEVEL
        rules |= {name: rule for name, rule in recipe.items() if not isinstance(rule, dict)}
        children, undrawn = {}, []
        for name, declared_class in getattr(config_class, "sub_configs", {}).items():
            if name not in rules:
                child = getattr(default, name, None)
                child_class = declared_class if child is None else type(child)
                children[name] = cls.of(child_class, child, f"{prefix}{name}.", recipe.get(name))
                if declared_class.__name__ == "AutoConfig" or child_class is not declared_class:
                    children[name].rules["model_type"] = hold("the default backbone", child_class.model_type)
        for field in declared:
            if field.name not in rules and field.name not in children:
                rule = fields.rule_for(field)
                if rule is None:
                    undrawn.append(prefix + field.name)
                else:
                    rules[field.name] = rule
        rules |= fields.group_rule(rules)
        return cls(prefix, rules, {field.name: field.default for field in declared}, children, undrawn)

    def walk(self) -> Iterator[Schema]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    @cached_property
    def roles(self) -> dict[str, str]:
        """The field that plays each role, whatever this family calls it."""
        patterns = {"hidden": fields.HIDDEN, "heads": fields.HEADS, "depth": fields.DEPTH}
        return {
            role: name
            for role, pattern in (patterns | {"experts": fields.EXPERTS}).items()
            for name in reversed(self.rules)
            if re.fullmatch(pattern, name)
        }


def _default_instance(config_class: Any) -> Any:
    try:
        return config_class()
    except (TypeError, ValueError, KeyError, AttributeError, AssertionError):  # Some configs have required fields.
        return None


class Scope:
    """The `c` that rules see: `c.some_field`, and the roles `c.hidden`, `c.heads`, `c.depth`, `c.experts`."""

    def __init__(self, schema: Schema, row: Row, prompt_length: int = 0, parent: Scope | None = None) -> None:
        self._schema, self._row, self.prompt_length, self.parent = schema, row, prompt_length, parent
        self.root: Scope = parent.root if parent else self
        self._values: dict[str, Any] = {
            name: Scope(sub, row, prompt_length, self) for name, sub in schema.children.items()
        }

    @property
    def text(self) -> Any:
        """The language model's scope."""
        root = self.root
        return root.get("text_config") or root.get("decoder") or root

    def __getattr__(self, name: str) -> Any:
        field = self._schema.roles.get(name, name)
        value = self._resolve(field)
        if value is not HF_DEFAULT:
            return value
        if field not in self._schema.defaults:
            raise AttributeError(f"a rule reads {self._schema.prefix}{name}, which this config does not have")
        return self._schema.defaults[field]

    def get(self, name: str, fallback: Any = None) -> Any:
        field = self._schema.roles.get(name, name)
        known = field in self._values or field in self._schema.rules or field in self._schema.defaults
        return getattr(self, field) if known else fallback

    def matching(self, pattern: str) -> list[Any]:
        return [getattr(self, name) for name in self._schema.rules if re.fullmatch(pattern, name)]

    def _resolve(self, name: str) -> Any:
        if name not in self._values:
            rule = self._schema.rules.get(name)
            if rule is None:
                return HF_DEFAULT
            choice = self._row.get(self._schema.prefix + name, SIMPLEST)
            value = rule.value if isinstance(rule, Hold) else chosen(rule, choice)
            self._values[name] = value(self) if callable(value) else value
        return self._values[name]

    def config(self) -> dict[str, Any]:
        names = [name for name, rule in self._schema.rules.items() if isinstance(rule, Hold) or rule.is_field]
        config = {name: self._resolve(name) for name in names if self._resolve(name) is not HF_DEFAULT}
        return config | {name: self._values[name].config() for name in self._schema.children}

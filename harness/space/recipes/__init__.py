"""What the generic rules cannot know about a family, keyed by HF's `model_type`.

A recipe maps field names to rules, and a sub-config's name to a recipe for it.
"""

from typing import Any

from harness.space.recipes import audio, dense, encoder_decoder, gemma, hybrid, mixture, vision

Recipe = dict[str, Any]

RECIPES: dict[str, Recipe] = {}


def add_recipe(model_types: str, **rules: Any) -> None:
    """Add rules for one or more space-separated model types."""
    for model_type in model_types.split():
        RECIPES[model_type] = RECIPES.get(model_type, {}) | rules


def recipe_for(config_class: type) -> Recipe:
    return RECIPES.get(getattr(config_class, "model_type", None) or config_class.__name__, {})


for family in (dense, gemma, mixture, hybrid, encoder_decoder, vision, audio):
    for names, recipe in family.RECIPES.items():
        add_recipe(names, **recipe)

"""A researcher's own model: real weights, and real prompts."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import transformers

from harness.core.case import Case
from harness.core.errors import UsageError, one_line
from harness.models import building
from harness.models.origins import ModelOrigin, expert_kernel
from harness.models.steps import Step
from harness.space.knobs import INPUT_SHAPE, Space
from harness.space.rules import Draw, Rule, draw, hold
from harness.space.scope import Schema

MAX_PROMPT_TOKENS = 256
"""Every tensor of the pass is kept, several times over."""

_SHORT_PROMPT = 5  # The properties about TL's shared code make hundreds of passes, so they take a prompt's beginning.


class Checkpoint(ModelOrigin):
    """Only the inputs and the bridge's options are drawn."""

    has_drawn_weights = False

    def __init__(self, origin: ModelOrigin, location: str, prompts: Sequence[str] = ()) -> None:
        super().__init__(origin.key, origin.model_class, origin.config_class)
        self._origin, self._location, self._prompts = origin, location, prompts
        self._classes, self.is_custom_code = origin._classes, origin.is_custom_code

    def space(self, seed: int) -> Space:
        """Its cases carry the checkpoint's config, so that ledger conditions can read it."""
        config = self.config_class.from_pretrained(self._location)
        stored = _plain_values(config.to_dict())
        rules: dict[str, Rule] = {name: hold("the checkpoint's own", value) for name, value in stored.items()}
        impossible = frozenset({"final_norm"} | (set() if self.model_class._supports_sdpa else {"sdpa"}))
        inputs = {INPUT_SHAPE: self._prompt_rule(config)} if self._prompts else {}
        return Space(self.key, Schema("", rules, {}, {}, []), seed=seed, impossible=impossible, inputs=inputs)

    def _prompt_rule(self, config: Any) -> Draw:
        if self.main_input != "input_ids":
            raise UsageError(f"{self._location} reads {self.main_input}, not text; leave out the prompts")
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self._location, trust_remote_code=self.is_custom_code
            )
        except Exception as error:  # Each kind of tokenizer has errors of its own.
            raise UsageError(f"a prompt needs the tokenizer of {self._location}: {one_line(error)}") from error
        room_to_generate = 4
        context = getattr(config.get_text_config(), "max_position_embeddings", None) or 2 * MAX_PROMPT_TOKENS
        most = min(MAX_PROMPT_TOKENS, context - room_to_generate)
        cases: list[dict[str, Any]] = []
        for prompt in self._prompts:
            tokens = tokenizer(prompt, verbose=False)["input_ids"]
            if not 0 < len(tokens) <= most:
                raise UsageError(f"the prompt {prompt[:40]!r} has {len(tokens)} tokens; give one of 1 to {most}")
            cases.append({"prompt": prompt, "tokens": tokens, "batch": 1, "length": len(tokens)})
        beginning = cases[0]["tokens"][:_SHORT_PROMPT]
        simplest = {"prompt": tokenizer.decode(beginning), "tokens": beginning, "batch": 1, "length": len(beginning)}
        return draw(simplest, rare=[case for case in cases if case["tokens"] != beginning])

    def _first_steps(self, case: Case) -> list[Step]:
        options = {"attn_implementation": case.attention, "dtype": "float32"} | expert_kernel(case)
        return [Step("hf", building.pretrained_model, self._classes[1], self._location, **options)]

    def head_of(self, model: Any) -> Any:
        return self._origin.head_of(model)

    def save(self, model: Any, folder: str) -> None:
        self._origin.save(model, folder)

    def wrap_steps(self, case: Case) -> list[Step]:
        return self._origin.wrap_steps(case)


def _plain_values(config: dict[str, Any]) -> dict[str, Any]:
    """Without what names code or only labels things."""
    return {
        name: _plain_values(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if not re.search("auto_map|implementation|label|^_name_or_path|^dtype|^task_specific", str(name))
    }

"""A case: all that is needed to build one model and run it again. Plain data, free of torch."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

ATTENTION = "_attn_implementation"

Precision = Literal["float32", "float64", "bfloat16", "float16"]  # Each is the name of a torch dtype.
HALF_PRECISIONS = ("bfloat16", "float16")
HookFlag = Literal["use_attn_result", "use_hook_mlp_in", "use_attn_in", "use_split_qkv_input"]
ProcessingFlag = Literal[
    "no_processing",
    "fold_ln",
    "center_writing_weights",
    "center_unembed",
    "fold_value_biases",
    "refactor_factored_attn_matrices",
]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


class Media(Frozen):
    """Pixels or audio that go with (or instead of) the tokens."""

    noise: dict[str, list[int]] = {}  # Argument name -> shape of a random float tensor.
    exact: dict[str, Any] = {}  # Argument name -> nested list of integers.
    prompt: list[int] = []  # Placeholder tokens that stand for the media in each row.
    token_types: str | None = None  # The argument that marks which tokens are image placeholders.


class Case(Frozen):
    architecture: str
    config: dict[str, Any]
    weight_seed: int = Field(default=0, ge=0, lt=2**32)
    batch: int = Field(default=2, ge=1, le=64)
    length: int = Field(default=5, ge=1, le=1024)
    prompt: str | None = None  # A user's text, in place of drawn tokens,
    tokens: list[int] = Field(default=[], max_length=1024)  # and what the checkpoint's tokenizer made of it.
    media: Media | None = None
    loader: Literal["module", "boot", "adapter"] = "module"  # "adapter": no model, only TL's adapter.
    final_norm: Literal["drawn", "identity"] = "drawn"
    processing: dict[ProcessingFlag, bool] = {}
    hook_flags: list[HookFlag] = []
    edit: Literal["returned", "in_place"] = "returned"
    padding: Literal["left", "right"] = "right"
    position: int = -1
    dtype: Precision = "float32"
    nudge: float = 0.0  # Relative noise on the weights; it breaks routing ties.

    @field_validator("config")
    @classmethod
    def _loads_no_code(cls, config: dict[str, Any]) -> dict[str, Any]:
        for name, value in flatten(config).items():
            if "auto_map" in name or ("implementation" in name and value not in ("eager", "sdpa")):
                raise ValueError(f"{name}={value!r} could make transformers load code")
        return config

    @property
    def attention(self) -> str:
        return self.config.get(ATTENTION, "eager")

    @property
    def is_half(self) -> bool:
        return self.dtype in HALF_PRECISIONS

    def plainly_loaded(self) -> "Case":
        """The same model with eager attention, wrapped straight from memory."""
        return self.model_copy(update={"config": self.config | {ATTENTION: "eager"}, "loader": "module"})

    def settings(self) -> dict[str, Any]:
        """Everything that is not HF config, under flat names."""
        flat = flatten(self.model_dump(exclude={"architecture", "config", "media", "tokens"}))
        return flat | {"media": self.media is not None}

    def facts(self) -> dict[str, Any]:
        """What a ledger condition can name."""
        return flatten(self.config) | self.settings() | {"architecture": self.architecture}


def flatten(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def differences(values: dict[str, Any], baseline: dict[str, Any]) -> dict[str, Any]:
    missing = object()
    return {name: value for name, value in values.items() if baseline.get(name, missing) != value}

"""A finding in plain words: what kind of harm it is, what went wrong, and when."""

import json
from typing import Any

from harness.core.bugs import CauseKind
from harness.core.case import ATTENTION, flatten
from harness.core.outcomes import Failure, without_layers
from harness.core.results import Finding

# For each property: what is at fault, and what it does wrong.
FAULTS = {
    "builds": ("Building or running the bridge", "fails"),
    "hf_parity": ("The bridge's output", "differs from HF's"),
    "compat_invariance": ("Compatibility mode", "changes the model's predictions"),
    "gradients": ("The gradient", "differs from HF's"),
    "kv_cache": ("Decoding with the KV cache", "differs from a full forward pass"),
    "padding": ("A padded batch", "gives real tokens the wrong logits"),
    "loss": ("The loss", "differs from HF's"),
    "generation": ("Generation", "differs from HF's"),
    "strings": ("Passing a string", "differs from passing its tokens"),
    "partial_forward": ("Running the model in parts", "differs from one full pass"),
    "precision": ("Running in half precision", "is less accurate than in HF"),
    "hook_liveness": ("An edit", "is silently dropped"),
    "hook_neutrality": ("A hook that does nothing", "changes the output"),
    "hook_values": ("The cached value", "is not the tensor that its name promises"),
    "hook_edits": ("An edit or a gradient", "does not act as it does in HF"),
    "hook_surface": ("The bridge", "lacks a hook or a mapping that it should have"),
    "cache_options": ("Caching with options", "differs from the same cut of the full cache"),
    "lifecycle": ("A bridge that has been used", "no longer acts like a fresh one"),
    "config_shapes": ("A size or a weight accessor", "does not match the real weights"),
    "config_values": ("The bridge's cfg", "says something untrue of the model"),
    "weight_processing": ("Weight processing", "does not do what its flags say"),
    "training": ("Training", "does not update the model as HF does"),
    "save_load": ("Saving or copying the bridge", "does not give the same model back"),
    "logit_scale": ("The adapter's logit scale or soft cap", "does not give HF's logits"),
    "dla_sum": ("Direct logit attribution", "does not add up to HF's logit difference"),
    "logit_lens": ("The logit lens", "does not end at HF's logits"),
    "residual_directions": ("A token's residual direction", "is not its column of HF's unembedding"),
    "residual_sum": ("The residual stream's decomposition", "does not add up to the stream"),
    "head_sum": ("The sum of the heads' results", "is not the attention's output"),
    "decompositions": ("A decomposition", "does not add up, or mislabels its parts"),
    "patching": ("Patching", "differs from the same patches made in HF"),
    "circuits": ("A circuit built from the weights", "does not match HF's weights"),
}
_WRONG_ANSWERS = {"wrong values": None, "wrong shape": "has the wrong shape", "not finite": "gives NaN or infinity"}
_HIDDEN_SIZES = ("hidden_size", "text_config.hidden_size", "d_model", "n_embd")
_SETTINGS = {
    ("edit", "in_place"): "the hook edits in place",
    ("loader", "boot"): "loaded with boot_transformers",
    ("padding", "left"): "padded on the left",
    ("final_norm", "identity"): "the final norm has unit gain",
    ("media", "True"): "the input has an image or audio",
    (ATTENTION, "sdpa"): "attention runs on sdpa",
}


def _manner_of(failure: Failure) -> str:
    """A symptom is the key `PROBE: MANNER`, as ledgers spell it."""
    return failure.symptom.partition(": ")[2]


def kind_of(failure: Failure) -> CauseKind:
    if failure.symptom == "lost coverage":
        return "lost_coverage"
    if failure.property == "behaviour":  # The gate's comparison of the head with the base.
        return "changed_behaviour"
    raised_in_0_2 = not failure.probe and _manner_of(failure) not in ("", *_WRONG_ANSWERS)  # It had no `exception`.
    if failure.fatal or failure.exception or raised_in_0_2:
        return "crash"
    return "missing_warning" if failure.property == "hook_liveness" else "wrong_numbers"


def is_yes_or_no(failure: Failure) -> bool:
    """The probe answered a question with 1 or 0, so its numbers would tell a reader nothing."""
    return set(failure.expected) == {1.0} and set(failure.actual) == {0.0}


def listed(names: list[str], most: int) -> str:
    """`a, b and c`, or `a, b and 7 more`."""
    shown = names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def sentence(finding: Finding, others: list[Finding] | None = None) -> str:
    """What is wrong. `others` are findings of the same cause, which may add places."""
    subject, fault = FAULTS.get(finding.property, (f"The property {finding.property}", "does not hold"))
    kind = kind_of(finding)
    if kind == "lost_coverage":
        return f"What passed {finding.property} on the base can no longer be checked"
    if kind == "changed_behaviour":
        return f"The bridge no longer behaves as it did on the base ({finding.where}: {_manner_of(finding)})"
    alike = [finding, *(other for other in others or [] if other.property == finding.property)]
    places = list(dict.fromkeys(without_layers(f.where) for f in alike if f.where))
    hooks = [place for place in places if "hook_" in place and " " not in place]
    if hooks and finding.property.startswith("hook_"):
        subject, places = f"{subject} at {listed(hooks, 3)}", []
    if finding.declined:
        fault = f"is declined by TL ({finding.exception}), in a way that is not on the list of reviewed refusals"
    elif kind == "crash":
        fault = "ends or hangs the process" if finding.fatal else f"stops with {_manner_of(finding)}"
    else:
        fault = _WRONG_ANSWERS.get(_manner_of(finding)) or fault
    if finding.ratio:
        return f"{subject} {fault}: it is off by a factor of {finding.ratio:.4g}" + (
            f" ({places[0]})" if len(places) == 1 else ""
        )
    return f"{subject} {fault}" + (f" (at {listed(places, 2)})" if places else "")


def _condition(name: str, value: Any, finding: Finding) -> str:
    if name == "hook_flags":
        return f"with {', '.join(value)} on"
    if words := _SETTINGS.get((name, str(value))):
        return words
    config = flatten(finding.case.config)
    hidden = next((size for size in _HIDDEN_SIZES if size in config), name)
    is_square = name in finding.config and hidden != name and config[hidden] == value
    return f"{name}={json.dumps(value)}" + (f" (equal to {hidden})" if is_square else "")


def circumstances(finding: Finding) -> str:
    """What it takes to see the finding."""
    moved = (finding.config | finding.settings).items()
    conditions = [_condition(name, value, finding) for name, value in moved]
    if finding.mode == "compat":
        conditions.append("in compatibility mode")
    words = ", ".join(conditions if moved else ["even on the simplest config", *conditions])
    return f"{words} ({'; '.join(finding.boundaries)})" if finding.boundaries else words


def numbers(failure: Failure) -> dict[str, str]:
    """Label -> text, for what was measured."""
    if is_yes_or_no(failure):
        return {"hint": failure.hint} if failure.hint else {}
    rows = {
        "detail": failure.detail,
        "hint": failure.hint,
        "expected": ", ".join(map(str, failure.expected)),
        "actual": ", ".join(map(str, failure.actual)),
        "ratio": f"actual / expected = {failure.ratio:.5g} throughout" if failure.ratio else "",
    }
    return {label: text for label, text in rows.items() if text}

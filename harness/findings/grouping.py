"""Which findings share a root cause. Two findings are joined only on evidence, and never across triggers."""

import json
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from harness.core.case import ATTENTION
from harness.core.outcomes import without_layers
from harness.core.results import Finding
from harness.findings.symptoms import kind_of

# A probe or property that reads what other properties check must fail whenever they do.
_READS = {
    "heads_sum_to_attention_row": ("head_sum",),
    "dla_sums_to_difference": ("residual_sum", "logit_scale"),
    "logit_attrs_sum_to_difference": ("logit_scale",),
    "logit_lens": ("logit_scale", "residual_sum"),
}
# The same, for properties that judge each hook on its own.
_READS_AT_THE_SAME_HOOK = {"hook_edits": ("hook_values",), "hook_liveness": ("hook_values", "hook_edits")}
# These make a comparison possible or repeatable. They are not what is broken.
_NO_TRIGGERS = ("final_norm", "weight_seed")


def trigger_of(finding: Finding) -> dict[str, Any]:
    """A multimodal model's language fields go by their plain names, as in a ledger."""
    moved = finding.config | finding.settings
    return {name.removeprefix("text_config."): value for name, value in moved.items() if name not in _NO_TRIGGERS}


def _exact_trigger(finding: Finding) -> Hashable:
    return finding.architecture, finding.change, json.dumps(trigger_of(finding), sort_keys=True)


def _hook_family(where: str) -> str:
    """`hook_scale` is the same code in every norm, but a `hook_in` belongs to its sublayer."""
    if "hook_" not in where:
        return where
    path = without_layers(where).rpartition("N.")[2].split(".")
    return f"{path[0]} {path[-1]}" if path[-1] in ("hook_in", "hook_out") else path[-1]


def evidence(finding: Finding) -> Iterator[Hashable]:
    """Findings that share any of these values have one cause."""
    if finding.known:
        yield "ledger entry", finding.known
        return
    trigger, here = trigger_of(finding), _exact_trigger(finding)
    if kind_of(finding) == "lost_coverage":
        yield "refusal", finding.change, finding.detail, *sorted(trigger)
        return
    # Sizes differ from family to family, so across architectures only a flag's value must agree.
    fields = [(name, value if isinstance(value, bool) else None) for name, value in sorted(trigger.items())]
    yield "symptom", finding.change, finding.signature(), finding.mode, *fields
    place = None if trigger else _hook_family(finding.where or "")
    yield "check", here, finding.property, finding.symptom, finding.mode, place
    if kind_of(finding) == "crash":
        yield "exception", here, finding.detail
    elif kind_of(finding) == "wrong_numbers" and finding.config.keys() - {ATTENTION}:
        yield "config", here
    elif finding.ratio:
        yield "factor", here, finding.property, round(math.log(abs(finding.ratio)), 3)


def _source(finding: Finding, neighbours: list[Finding]) -> Finding | None:
    """The finding that this one follows from. Only one, so that a shared victim cannot join two bugs."""
    anywhere = _READS.get(finding.probe) or _READS.get(finding.property, ())
    at_hook = _READS_AT_THE_SAME_HOOK.get(finding.property, ())
    for other in neighbours if kind_of(finding) != "crash" else ():
        same_hook = other.signature()[2] == finding.signature()[2]
        reads = other.property in anywhere or (same_hook and other.property in at_hook)
        if reads and kind_of(other) == "wrong_numbers" and other.mode in ("raw", finding.mode):
            return other
    return None


def grouped(findings: Iterable[Finding]) -> list[list[Finding]]:
    """One list for each cause, led by the finding that shows it best. The order of `findings` makes no difference."""
    ordered = sorted(findings, key=Finding.name)
    neighbours: dict[Hashable, list[Finding]] = defaultdict(list)
    for finding in ordered:
        if not finding.known:
            neighbours[_exact_trigger(finding)].append(finding)
    sources = {id(f): _source(f, near) for near in neighbours.values() for f in near}

    parents: dict[Hashable, Hashable] = {}

    def root(item: Hashable) -> Hashable:
        while parents.setdefault(item, item) != item:
            item = parents[item]
        return item

    def links(finding: Finding) -> list[Hashable]:
        # A mere consequence brings no evidence: it looks the same whichever bug lies behind it.
        source = sources.get(id(finding))
        return links(source) if source else list(evidence(finding))

    for finding in ordered:
        first, *others = links(finding)
        for other in others:
            parents[root(other)] = root(first)
    groups: dict[Hashable, list[Finding]] = defaultdict(list)
    for finding in sorted(ordered, key=lambda f: (bool(sources.get(id(f))), not f.script, len(f.config | f.settings))):
        groups[root(links(finding)[0])].append(finding)
    return list(groups.values())

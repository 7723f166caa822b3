from typing import Any

from harness.checking import edit_probes as probes
from harness.checking.checks import Check, Hint
from harness.checking.claims import claim
from harness.checking.edit_screen import (
    Target,
    backward_gradients,
    edit_gradients,
    screened,
    target_at,
)
from harness.checking.hooks import by_kind, canonical_names, culprits, hooked_tensors, is_shut
from harness.checking.meanings import meanings
from harness.checking.meanings.place import Form
from harness.core.outcomes import Outcome, without_layers
from harness.models.inputs import InputKind
from harness.models.specimen import Specimen
from harness.models.tolerance import tolerance


@claim(cases="some")
def test_hook_edits(specimen: Specimen, check: Check) -> None:
    """An edit at a hook, returned or in place, has the effect of the same edit to that tensor in HF.
    It keeps its autograd graph, and a backward hook sees HF's gradient."""
    if specimen.mode == "compat" and specimen.case.processing.get("refactor_factored_attn_matrices"):
        check.skip("refactoring changes the basis of every head, which weight_processing judges")
    targets = _targets(specimen, check)
    additive = [target for target in targets if _takes_a_sum(target)]
    sound = _check_edits(specimen, check, additive)
    others = {without_layers(target.name): target for target in targets if not _takes_a_sum(target)}
    for target in others.values():  # In the last layer that has it.
        if specimen.mode == "raw" or target.place.form is Form.PER_HEAD_COPY:
            _account(check, target, _check_other_edit(specimen, check, target))
    if specimen.case.edit == "returned":  # Backward hooks have no other way, so these cases are enough.
        _check_backward_hooks(specimen, check, sound)


def _targets(specimen: Specimen, check: Check) -> list[Target]:
    targets = []
    for name, value in hooked_tensors(specimen, check).items():
        if name not in meanings(specimen):
            check.account_for(name, "no rule finds its tensor in HF's pass")
        elif (target := target_at(specimen, name, value)) is None:
            check.account_for(name, "it holds another tensor, which hook_values reports")
        elif target.spec["step"] in specimen.trace.uneven:
            check.account_for(name, "it fires several times, with different shapes")
        elif is_shut(specimen, name):
            check.account_for(name, "its gate was shut")
        elif specimen.mode == "compat" and target.place.role == "attention pattern" and value.shape[-1] == 1:
            check.account_for(name, "with one key no edit keeps a row's sum, on which folded value biases rely")
        elif name.endswith("hook_expert_indices"):
            check.account_for(name, "TL looks the weights up again after this edit, which no edit in HF does")
        else:
            targets.append(target)
    return targets


def _takes_a_sum(target: Target) -> bool:
    """Whether adding to the hook's tensor is adding to one tensor of HF's."""
    place = target.place
    is_whole = place.other is None or place.form is Form.PER_HEAD_PARTS
    return is_whole and place.node.value.is_floating_point()


def _feeds_a_choice(target: Target) -> bool:
    """A gradient cannot see which experts are chosen, so such a hook is always edited, and edited alone."""
    return target.place.role == "router logits"


def _account(check: Check, target: Target, outcome: Outcome) -> None:
    check.account_for(target.name, outcome.reason or None)


def _check_edits(specimen: Specimen, check: Check, targets: list[Target]) -> list[Target]:
    """Returns those at which the edit is HF's."""
    in_place = specimen.case.edit == "in_place"
    sound, unsound = [], set()
    for target, error in screened(specimen, targets, edit_gradients(specimen), in_place):
        if error <= tolerance() and not _feeds_a_choice(target):
            outcome = check.passed(error)
        elif without_layers(target.name) in unsound or check.has_blamed(probes.edit_has_hfs_effect, target.name):
            continue  # An earlier layer, or the raw bridge, has the outcome.
        else:
            outcome = _check_edit(check, target, in_place)
        _account(check, target, outcome)
        sound += [target] * bool(outcome)
        unsound |= set() if outcome else {without_layers(target.name)}
    if specimen.mode == "raw" and not in_place:
        _check_together(specimen, check, [target for target in sound if not _feeds_a_choice(target)], unsound)
    return sound


def _check_edit(check: Check, target: Target, in_place: bool) -> Outcome:
    hint = Hint(f"The edit should act on HF's {target.place.role}.", target.place.role)
    places = {target.name: target.spec}
    outcome = check(probes.edit_has_hfs_effect, where=target.name, hint=hint, places=places, in_place=in_place)
    if outcome and not in_place:
        return check(probes.edit_keeps_its_graph, where=target.name, hint=hint, name=target.name, place=target.spec)
    return outcome


def _check_together(specimen: Specimen, check: Check, sound: list[Target], unsound: set[str]) -> None:
    """A gradient says nothing of a path that TL takes only when a value has changed."""
    canonical = canonical_names(specimen)
    spoilt = {first for name, first in canonical.items() if without_layers(name) in unsound}
    # The last name of each hook point, so that edits are also addressed through aliases.
    each = {canonical[target.name]: target for target in sound if canonical[target.name] not in spoilt}
    gentle = {target.name: target.spec | {"size": target.spec["size"] / 10} for target in each.values()}

    def edits(names: list[str]) -> dict[str, Any]:
        return {"places": {name: gentle[name] for name in names}, "in_place": False}

    def holds(names: list[str]) -> bool:
        return check.holds(probes.edit_has_hfs_effect, **edits(names))

    def at_fault(names: list[str]) -> str:
        """An edit that does nothing alone, as before a norm, can matter beside others. No gradient has tested it."""
        kinds = list(by_kind(names).values())
        for kind in kinds:
            rest = [name for name in names if name not in kind]
            if not rest or (all(_is_inert(specimen, gentle[name]) for name in kind) and holds(rest)):
                return kind[0]
        return "several hooks together"

    for names in culprits(list(gentle), holds):
        check(probes.edit_has_hfs_effect, where=at_fault(names), **edits(names))


def _is_inert(specimen: Specimen, spec: dict[str, Any]) -> bool:
    effect = specimen.trace.gradient(spec["step"]).abs().max() * spec["size"]
    return bool(effect < tolerance() * specimen.hf_logits.abs().max())


def _check_other_edit(specimen: Specimen, check: Check, target: Target) -> Outcome:
    name, place, in_place = target.name, target.place, specimen.case.edit == "in_place"
    if place.form is Form.BY_EXPERT or place.other is None:
        in_place &= place.form is Form.BY_EXPERT  # Token ids that are edited in place are the caller's own.
        return check(probes.rewrite_has_hfs_effect, where=name, name=name, step=place.node.name, in_place=in_place)
    readers, heads = [{"step": place.other.name}], None
    if place.form is Form.PER_HEAD_COPY:
        readers = [reader.literal() for reader in place.readers]
        counts = {reader.node.value.numel() for reader in place.readers}
        heads = [specimen.hooked[name].shape[2] - 1] if len(counts) == 1 else None  # A grouped head is not one's own.
    # In place, the other parts of a fused projection read the same edited tensor, as they would in HF.
    in_place &= place.form is Form.PER_HEAD_COPY
    fork = {"name": name, "place": target.spec, "readers": readers, "heads": heads, "in_place": in_place}
    return check(probes.fork_has_hfs_effect, where=name, **fork)  # type: ignore[arg-type]


def _check_backward_hooks(specimen: Specimen, check: Check, targets: list[Target]) -> None:
    probe = probes.backward_hook_sees_hfs_gradient
    reached = [target for target in targets if target.place.node.is_trained]
    for target, error in screened(specimen, reached, backward_gradients(specimen)):
        if error > tolerance() and not check.has_blamed(probe, target.name):
            check(probe, where=target.name, name=target.name, place=target.spec)
    predicts_next_token = specimen.head and not specimen.has_decoder and specimen.input_kind is InputKind.TOKENS
    first = next((target for target in targets if target.name == "blocks.0.hook_resid_post"), None)
    if first and predicts_next_token and specimen.case.length > 1 and specimen.mode == "raw":
        check(probes.cached_gradient_is_hfs, where=first.name, name=first.name, place=first.spec)

"""The mutant tool: a mutant takes effect, only a silent one counts, and a run catches it."""

from pathlib import Path

import pytest

from harness.core.options import Options
from harness.engine.session import Session
from harness.gate.imports import module_name
from tools.mutants import drawing, judges
from tools.mutants.mutating import applied, mutants_of, prepare_to_mutate


@pytest.fixture(scope="module")
def stacks():
    return [baseline for baseline in drawing.baselines("LlamaForCausalLM", 0) if baseline.trial.section == "stacks"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "name", "file", "line", "change"),
    [
        ("LlamaForCausalLM", "decompositions", "tools/analysis/logit_lens.py", 582, "-> `log_probs.exp() / log_probs`"),
        ("LlamaForCausalLM", "decompositions", "tools/analysis/logit_lens.py", 400, "`True` -> `False`"),
        (
            "LlamaForCausalLM",
            "dla_sum",
            "tools/analysis/direct_logit_attribution.py",
            127,
            "(apply_ln=False, pos_slice",
        ),
        ("LlamaForCausalLM", "decompositions", "tools/analysis/logit_lens.py", 756, "-> `cache.has_batch_dim or"),
        ("HubertModel", "partial_forward", "model_bridge/transformer_bridge.py", 1207, "-> `pass`"),
        ("Mamba2ForCausalLM", "decompositions", "ActivationCache.py", 1247, "-> `if not indices"),
        ("LlamaForCausalLM", "patching", "patching.py", 491, "`1` -> `2`"),
        ("T5ForConditionalGeneration", "loss", "model_bridge/transformer_bridge.py", 2669, "`1` -> `2`"),
    ],
)
def test_a_fault_in_shared_code_that_no_adapter_can_plant_is_caught(key, name, file, line, change):
    mutant = next(mutant for mutant in mutants_of(drawing.PACKAGE / file, {line}) if change in str(mutant))
    prepare_to_mutate([module_name(Path(drawing.PACKAGE.name, file))])
    with applied(mutant):
        reports = Session(Options(profile="smoke")).check(key, [name])
        assert any(report.results[0].status == "failed" for report in reports)


@pytest.mark.slow
def test_a_mutant_counts_only_if_it_is_silent_and_then_a_run_catches_it(stacks):
    file = drawing.PACKAGE / "ActivationCache.py"
    mutants = mutants_of(file, set().union(*(baseline.executed[file] for baseline in stacks)))

    def silent(change):
        return drawing.if_silent(next(mutant for mutant in mutants if change in str(mutant)), stacks)

    assert silent("`components = [head_stack]` -> `pass`") is None  # It raises.
    found = silent("residual_stack / scale` -> `residual_stack * scale")
    assert "normed" in found.result
    assert "decompositions" in next(judges.run(found.mutant, found.case, Options(profile="smoke")))
    assert drawing.changed(stacks[0].results, stacks[0].trial.run()) == [], "the mutant must be gone again"

"""The mutant tool: a mutant takes effect, only a silent one counts, and a run catches it."""

import pytest

from harness.core.options import Options
from tools.mutants import drawing, judges
from tools.mutants.mutating import mutants_of


@pytest.fixture(scope="module")
def stacks():
    return [baseline for baseline in drawing.baselines("LlamaForCausalLM", 0) if baseline.trial.section == "stacks"]


def test_a_wrong_entropy_in_the_logit_lens_is_not_set_aside(stacks):
    file = drawing.PACKAGE / "tools" / "analysis" / "logit_lens.py"
    mutant = next(m for m in mutants_of(file, set(range(1000))) if "-> `log_probs.exp() / log_probs`" in str(m))
    assert "decompositions" in next(judges.run(mutant, stacks[0].trial.case, Options(profile="smoke")))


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

"""Cases on which TransformerLens is right, though a naive check says otherwise. Each is named PROPERTY-WHY.json."""

from pathlib import Path

import broken_adapters as broken
import pytest
from planted import calls

from harness.core.case import Case
from harness.core.options import Options
from harness.engine.session import Session

FOLDER = Path(__file__).with_name("data") / "sound_cases"


def alarms(path, adapter=None):
    case = Case.model_validate_json(path.read_text())
    session = Session(Options(arch=(case.architecture,)), adapter=adapter)
    (verdict,) = session.run_cases([(case, path.stem.partition("-")[0])])
    assert verdict.ran and verdict.outcomes
    return [failure for failure in verdict.failures if not session.ledger.entry_for(case, failure)]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.json")), ids=lambda path: path.stem)
def test_a_sound_case_raises_no_alarm(path):
    assert alarms(path) == []


def test_an_encoder_that_may_number_its_pads_still_may_not_attend_to_them():
    found = alarms(FOLDER / "generation-encoder_numbers_its_pads.json", calls.EncoderReadsLeftPadding)
    assert "mask=left" in {failure.where for failure in found}


def test_a_backward_pass_that_only_the_bridge_cannot_make_is_a_finding(check):
    (finding,) = check("llama", "training", adapter=broken.OverwritesWhatBackwardNeeds)["training"].findings
    assert finding.symptom.startswith("same_number_is_trained: RuntimeError")

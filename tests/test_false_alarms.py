"""Cases on which TransformerLens is right, though a naive check says otherwise. Each is named PROPERTY-WHY.json."""

from pathlib import Path

import pytest

from harness.core.case import Case
from harness.core.options import Options
from harness.engine.session import Session

CASES = sorted(Path(__file__).with_name("data").glob("sound_cases/*.json"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_sound_case_raises_no_alarm(path):
    session, case = Session(Options()), Case.model_validate_json(path.read_text())
    (verdict,) = session.run_cases([(case, path.stem.partition("-")[0])])
    assert verdict.ran and verdict.outcomes
    assert [failure.symptom for failure in verdict.failures if not session.ledger.entry_for(case, failure)] == []

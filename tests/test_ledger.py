import json

import broken_adapters as broken
import pytest

from harness.cli import main
from harness.core import conditions
from harness.core.errors import UsageError
from harness.core.options import Options
from harness.engine.session import Session
from harness.findings.ledger import PACKAGED, read_ledger
from tools.audit_ledger import gather
from tools.run_scripts import outcomes

FACTS = {"heads": 4, "kv": 2, "bias": True, "cap": None, "flags": ["a or b"], "text_config.width": 8}


@pytest.mark.parametrize(
    ("clause", "expected"),
    [
        ("kv < heads", True),
        ("kv * 2 == heads", True),
        ("heads * kv != width", False),
        ("bias == TRUE", True),
        ("cap == null", True),
        ("cap < 3", False),
        ("typo != 1", False),
        ("kv == 1 or kv == 2", True),
        ("kv == 1 and heads == 4 or kv in [2, 3] and bias == false", False),
        ("kv == 1 and heads == 4 or kv in [2, 3] and bias == true", True),
        ('flags has "a or b"', True),
        ('flags lacks "a or b"', False),
        ('flags lacks "a"', True),
        ('typo lacks "a"', False),
    ],
)
def test_conditions(clause, expected):
    assert conditions.holds(clause, FACTS) is expected


@pytest.mark.parametrize("clause", ["__import__('os').system('true')", "kv == open('x')", "kv = 2", ""])
def test_a_condition_is_data_and_never_code(clause):
    with pytest.raises(ValueError, match=r"NAME OPERATOR VALUE|neither"):
        conditions.validate(clause)


def test_a_ledger_with_a_bom_and_crlf_reads_the_same(tmp_path):
    saved = tmp_path / "known.toml"
    saved.write_bytes(b"\xef\xbb\xbf" + PACKAGED.read_bytes().replace(b"\n", b"\r\n"))
    assert read_ledger(saved) == read_ledger(PACKAGED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2", "upgrade lenscheck"),
        ("[[finding]", "does not parse"),
        ("", "has no version"),
        ("version = 1\n[[finding]]\nid = 'x'", r"finding\.0\.title"),
    ],
)
def test_a_broken_ledger_names_its_fault(tmp_path, text, message):
    (tmp_path / "known.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_ledger(tmp_path / "known.toml")


def test_an_entry_covers_its_bug_hides_no_other_and_is_reported_once_stale(check, tmp_path):
    from harness.api import check_architecture

    ledger, name = tmp_path / "known.toml", "compat_invariance"
    (finding,) = [f for f in check("llama", name, adapter=broken.DropsMlpBias)[name].findings if f.property == name]
    for _ in range(2):
        assert main(["accept", finding.saved_case, "--known", str(ledger), "--cause", 'says "why"\nin two lines']) == 0
    entries = read_ledger(ledger).finding
    assert (len(entries), entries[-1].when) == (len(read_ledger(PACKAGED).finding) + 1, ["mlp_bias == true"])

    assert check("llama", name, adapter=broken.DropsMlpBias, known=str(ledger))[name].status == "known"
    second = check("llama", name, adapter=broken.TwoFaults, known=str(ledger), profile="ci")[name]
    assert {frozenset(f.config) for f in second.findings if f.is_new()} == {frozenset({"intermediate_size"})}
    mended = check_architecture("llama", properties=[name], known=str(ledger), profile="smoke", out=tmp_path)
    assert (mended.coverage[0].stale_entries, mended.exit_status()) == ([finding.name()], 0)


def test_the_audit_notices_an_entry_that_lacks_a_condition():
    (entry,) = [entry for entry in read_ledger(PACKAGED).finding if entry.id == "neox-no-bias"]
    *_, outcome = Session(Options(profile="smoke")).check("GPTNeoXForCausalLM", ["builds"])
    wide, exact = (
        gather(entry.model_copy(update={"when": [], "unless": unless}), [outcome])
        for unless in ([], ["attention_bias == true"])
    )
    assert (bool(exact.failing), exact.passing) == (True, [])
    assert {case.config["attention_bias"] for case in wide.passing} == {True}


def test_every_packaged_entry_reproduces_without_the_harness(tmp_path):
    entries = read_ledger(PACKAGED).finding
    verdicts = iter(Session(Options()).run_cases([(e.pinned, name) for e in entries for name in e.properties]))
    scripts, expected = [], {}
    for entry in entries:
        own = [next(verdicts) for _ in entry.properties]
        if "vision extra" in (own[0].unavailable or ""):  # CI runs this test with the extra too.
            continue
        failures = [f for verdict in own for f in verdict.failures if entry.covers(entry.pinned, f)]
        assert failures, f"{entry.id}: {json.dumps([v.unavailable or v.rejected for v in own])}"
        scripts.append(tmp_path / f"{entry.id}.py")
        scripts[-1].write_text(failures[0].script)
        kind = failures[0].symptom.split()[1]
        expected[entry.id] = kind if kind.endswith("Error") else "AssertionError"
    assert dict(zip(expected, outcomes(scripts), strict=True)) == expected

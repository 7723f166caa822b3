"""What the gate makes of a change to one adapter. Both sides run in this process."""

import pickle
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from harness.core.case import Case
from harness.core.errors import UsageError
from harness.core.options import Options
from harness.core.outcomes import Failure, Kind, Outcome, Verdict
from harness.core.results import Gate, Report
from harness.findings.ledger import ledger_for
from harness.gate import behaviour
from harness.gate.accepting import added_lines
from harness.gate.behaviour import WRAPPING, Idle, Observation, Raises
from harness.gate.examination import Examiner
from harness.gate.losses import lost_coverage
from harness.gate.pairs import Pair
from harness.reports import gate_comment, markdown, terminal

GPT2, PHI, BITNET, LLAMA = "GPT2LMHeadModel", "PhiForCausalLM", "BitNetForCausalLM", "LlamaForCausalLM"
ADAPTERS = Path(__file__).with_name("changed_adapters.py")
CASE = Case(architecture=LLAMA, config={})


@cache
def answer(task, pickled_arguments):
    """Many tests ask the same of the base."""
    return pickle.dumps(list(task(*pickle.loads(pickled_arguments)))[-1])


def gate(key, head, *properties, base=None, accept="", narrowed=False):
    options = Options(arch=(key,), property=("builds", *properties), profile="smoke")
    sides = [replace(options, adapter=name and f"{ADAPTERS}:{name}") for name in (base, head)]
    examiner = Examiner(
        options if narrowed else Options(),  # Unless narrowed, these few properties stand for all.
        Gate(base="base", head="head", selection={key: "it changed"}),
        accept_lines=added_lines(None, accept.encode()),
        titles={entry.id: entry.title for entry in ledger_for(options).finding},
    )
    steps, answers = examiner.examine(key), None
    try:
        while True:
            asked = [(job.task, pickle.dumps((sides[job.side], *job.arguments[1:]))) for job in steps.send(answers)]
            answers = [pickle.loads(answer(*question)) for question in asked]
    except StopIteration as ended:
        return Report(gate=examiner.gate, results=ended.value.results, coverage=[ended.value.coverage])


def new(report):
    return {(finding.property, finding.symptom) for finding, _ in report.findings() if finding.is_new()}


def differences(report):
    return {(found.subject, found.how): found.standing for found in report.gate.differences}


def test_a_refactor_passes_with_its_old_bug_and_changes_no_behaviour():
    report = gate(GPT2, "RoundsDifferently", "hf_parity")
    assert report.exit_status() == 0
    assert {(f.change, f.known) for f, _ in report.findings()} == {("already_there", "unscaled-attention-scaled")}
    assert markdown.render(report).count("unscaled-attention-scaled") == 1
    assert gate_comment.lead(report) == [f"Checked 1 architecture: {GPT2}.", "No behaviour changed on 1 architecture."]


def test_a_fix_passes_explains_what_it_changes_and_makes_its_entry_stale():
    report = gate(GPT2, "MendsUnscaledAttention", "hf_parity", "kv_cache", "padding", "gradients")
    assert report.exit_status() == 0
    assert differences(report)["output:logits", "changed"] == "explained"
    assert gate_comment.lead(report)[0] == (
        f"Fixed on {GPT2}: scale_attn_weights=False is ignored [unscaled-attention-scaled]"
    )
    for text in (markdown.render(report), terminal.summary(report)):
        assert "makes stale: unscaled-attention-scaled" in text


def test_a_fix_of_one_cfg_field_explains_its_change_on_every_case():
    report = gate(LLAMA, "StatesItsRotaryBase", "config_values")
    assert report.exit_status() == 0
    assert differences(report) == {("cfg:rotary_base", "changed"): "explained"}


def test_bringing_a_known_bug_back_is_new():
    report = gate(GPT2, None, "hf_parity", base="MendsUnscaledAttention")
    assert new(report) == {("hf_parity", "output_is_hfs: wrong values")}


def test_a_refusal_that_replaces_only_a_wrong_answer_is_a_fix():
    report = gate(GPT2, "RefusesUnscaledAttention", "hf_parity")
    assert report.exit_status() == 0
    assert "It is now refused: NotImplementedError: unscaled attention" in gate_comment.lead(report)[0]


def test_a_refusal_of_what_passed_is_lost_coverage_and_no_fix():
    report = gate(GPT2, "RefusesEverything", "hf_parity")
    assert ("builds", "lost coverage") in new(report)
    assert (report.exit_status(), report.gate.fixes) == (1, {})


def test_switching_off_compatibility_mode_fails_despite_its_known_bugs():
    report = gate(PHI, "WithoutCompatibilityMode", "compat_invariance")
    assert (report.exit_status(), report.gate.fixes) == (1, {})
    assert {name for name, _ in new(report)} >= {"builds", "behaviour"}
    assert differences(report)["flag:supports_compatibility_mode", "vanished"] == "blocking"


def test_a_second_bug_is_found_where_the_simplest_case_already_fails():
    report = gate(BITNET, "SecondBugInLargerModels", "compat_invariance", narrowed=True)
    (finding,) = [finding for finding, _ in report.findings() if finding.is_new()]
    assert (finding.property, finding.config["num_attention_heads"] > 4) == ("compat_invariance", True)
    assert "gives other numbers on this case" in finding.hint


def test_a_hook_that_vanished_fails_until_a_line_accepts_it():
    report = gate(LLAMA, "DropsAnAlias", narrowed=True)
    assert differences(report) == {("hook:blocks.N.mlp.hook_pre_linear", "vanished"): "blocking"}
    assert report.exit_status() == 1
    line = gate_comment.accept_lines(report)[1].replace("REASON", "It was never *documented*")
    assert f"{LLAMA} hook:blocks.N.mlp.hook_pre_linear REASON" in markdown.render(report)

    accepted = gate(LLAMA, "DropsAnAlias", accept=line)
    assert accepted.exit_status() == 0
    assert line in terminal.summary(accepted)
    assert markdown.text(line) in markdown.render(accepted)
    for other in (line.replace(LLAMA, GPT2), line.replace("_linear", "")):
        assert gate(LLAMA, "DropsAnAlias", accept=other).exit_status() == 1


def test_a_change_that_nothing_explains_fails_if_every_property_ran():
    report = gate(LLAMA, "ChangesWhatNoPropertyReads")
    assert differences(report) == {
        ("cfg:initializer_range", "changed"): "blocking",
        ("cfg:novelty", "appeared"): "noted",
    }
    assert report.exit_status() == 1
    assert "became 7)" in gate_comment.sections(report)["Behaviour diff"][0]
    assert gate(LLAMA, "ChangesWhatNoPropertyReads", narrowed=True).exit_status() == 0


def test_a_snapshot_holds_every_kind_of_subject():
    from harness.engine.session import Session
    from harness.gate.tasks import few_cases, observations

    session = Session(Options())
    (seen,) = observations(session, few_cases(session, LLAMA)[:1])
    numbers = {subject for subject, value in seen.snapshots["compat"].items() if isinstance(value, np.ndarray)}
    assert numbers >= {"output:loss", "weight:W_Q", "hook:blocks.1.attn.hook_z", "edit:blocks.1.attn.hook_z"}
    raising = [subject for subject, value in seen.snapshots["compat"].items() if isinstance(value, Raises)]
    assert raising == []
    assert seen.snapshots["raw"]["flag:supports_fold_ln"] == "True"


ONES = np.ones(3)


@pytest.mark.parametrize(
    ("old", "now", "how"),
    [
        (ONES, ONES + 1e-6, None),
        (1e-9 * ONES, -1e-9 * ONES, None),
        (np.array([1, -np.inf]), np.array([1, -3e38]), None),
        (Raises("KeyError"), Raises("ValueError"), None),
        (ONES, ONES + 1e-3, "changed"),
        (np.array([1, -3e38]), np.array([2, -3e38]), "changed"),
        (np.array([1, -np.inf]), np.array([1, np.nan]), "changed"),
        (ONES, np.nan * ONES, "changed"),
        (ONES, ONES[None], "reshaped"),
        (ONES, Raises("KeyError"), "raises"),
        (ONES, Idle("does not fire"), "vanished"),
        (Idle("does not fire"), None, "vanished"),
        (Raises("KeyError"), ONES, "appeared"),
    ],
)
def test_how_two_observations_differ(old, now, how):
    before, after = (
        Observation(CASE, {"raw": {WRAPPING: "True"} | ({} if value is None else {"hook:z": value})})
        for value in (old, now)
    )
    assert [change.how for change in behaviour.changes(before, after)] == [how] * bool(how)


def test_only_what_agrees_in_float64_is_rounding():
    def seen(value):
        return Observation(CASE, {"raw": {WRAPPING: "True", "hook:z": value}})

    (change,) = behaviour.changes(seen(ONES), seen(1.001 * ONES))
    assert behaviour.is_rounding(change, seen(ONES), seen(ONES))
    assert not behaviour.is_rounding(change, seen(ONES), seen(1.001 * ONES))
    assert not behaviour.is_rounding(change, seen(Raises("TypeError")), seen(Raises("TypeError")))


HELD, REFUSED, SKIPPED = Outcome(Kind.HELD), Outcome(Kind.REFUSED, "no"), Outcome(Kind.NOT_APPLICABLE, "none")
WRONG = Outcome(Kind.FAILED, failure=Failure(property="dla_sum", symptom="sums: wrong values"))


@pytest.mark.parametrize(
    ("before", "after", "is_lost"),
    [
        ([HELD], [REFUSED], True),
        ([HELD], [SKIPPED], True),
        ([HELD], [Outcome(Kind.UNAVAILABLE, "no adapter")], True),
        ([HELD], [HELD, REFUSED], True),
        ([HELD, WRONG], [REFUSED], True),
        ([HELD, WRONG], [HELD, WRONG, REFUSED], True),
        ([HELD, WRONG], [HELD, REFUSED], False),
        ([HELD, REFUSED], [HELD, SKIPPED], False),
        ([HELD, REFUSED], [HELD, REFUSED], False),
        ([WRONG], [REFUSED], False),
    ],
)
def test_what_counts_as_lost_coverage(before, after, is_lost):
    pair = Pair("dla_sum", CASE, CASE, Verdict(tuple(before)), Verdict(tuple(after)))
    assert bool(lost_coverage([pair], set())) is is_lost


def test_an_accept_line_counts_only_in_the_change_that_adds_it():
    merged = b"Phi* cfg:eps It was wrong\n"
    (line,) = added_lines(merged, b"\xef\xbb\xbf# Notes\r\nPhi*  cfg:eps It was wrong\r\nA,B hook:*_z,cfg:x Why\r\n")
    assert line.covers("B", "hook:blocks.N.attn.hook_z")
    assert not line.covers("PhiForCausalLM", "cfg:eps")


@pytest.mark.parametrize("line", [b"A cfg:eps", b"A cfg:eps REASON", b"* * Everything", b"A cgf:eps Why", b"\xff"])
def test_a_malformed_accept_line_is_a_usage_error(line):
    with pytest.raises(UsageError, match=r"lenscheck-accept\.txt"):
        added_lines(None, line)


def test_the_shards_of_a_gate_join():
    first = Gate(base="a", head="b", selection={"A": "x"}, compared=["A"], accepted={"line": []}, remarks=["same"])
    second = Gate(base="a", head="b", selection={"B": "x"}, compared=["B"], accepted={"line": ["B"]}, remarks=["same"])
    joined = first.joined(second)
    assert (list(joined.selection), joined.compared) == (["A", "B"], ["A", "B"])
    assert (joined.accepted, joined.remarks) == ({"line": ["B"]}, ["same"])

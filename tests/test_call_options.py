"""A call's options are drawn, and a failure is shrunk to the options or the calls that it needs."""

import random

import pytest
from planted import calls as planted

from harness.checking.call_options import drawn_rows, first_difference
from harness.checking.hook_model import HookModel, drawn_steps
from harness.core.options import Options
from harness.engine.session import Session


def failures(architecture, name, adapter=None, **config):
    """On the simplest case alone, but for `config`."""
    session = Session(Options(arch=(architecture,), no_known=True), adapter=adapter)
    case = session.architectures.origin(architecture).space(0).case({})
    (verdict,) = session.run_cases([(case.model_copy(update={"config": case.config | config}), name)])
    return verdict.failures


def test_drawn_rows_hold_every_value_and_seeds_bring_every_pair():
    options = {"mask": "abcd", "call": "xyz"}
    plans = [drawn_rows(options, random.Random(seed)) for seed in range(20)]
    assert all({row[name] for row in rows} == set(options[name]) for rows in plans for name in options)
    assert len({(row["mask"], row["call"]) for rows in plans for row in rows}) == 12


@pytest.mark.parametrize(
    "actual", [{"a": [1.0]}, {"a": [1.0], "b": [2.0], "c": [3.0]}, {"a": [float("nan")], "b": [2.0]}]
)
def test_a_missing_extra_or_nan_result_is_a_difference(actual):
    ours, theirs = first_difference(actual, {"a": [1.0], "b": [2.0]})
    assert ours.tolist() != theirs.tolist()


@pytest.mark.parametrize(
    ("name", "architecture", "adapter", "place"),
    [
        ("partial_forward", planted.LLAMA, planted.ResumesWithoutMaskPositions, "mask=gap"),
        ("loss", planted.LLAMA, planted.LossInvertsBooleanMask, "mask=keeping_4d"),
        ("strings", planted.LLAMA, planted.AlwaysPadsRight, "padding_side=left"),
        # Mamba is excused from gaps, which HF cannot ignore. That must not excuse it from left padding.
        ("generation", "MambaForCausalLM", planted.StateReadsLeftPadding, "mask=left"),
    ],
)
def test_a_failure_is_placed_at_the_options_that_it_needs(name, architecture, adapter, place):
    assert place in {failure.where for failure in failures(architecture, name, adapter)}


@pytest.mark.parametrize("adapter", [None, planted.GeneratesFromReversedPrompt])
def test_where_hfs_ways_of_decoding_disagree_only_their_answers_pass(adapter):
    # HF's cached steps ignore this limit, which its full pass obeys.
    probes = {f.probe for f in failures("Mamba2ForCausalLM", "generation", adapter, time_step_limit=[0.5, 0.8])}
    assert ("steps_are_one_of_hfs_answers" in probes) == bool(adapter)


@pytest.mark.parametrize("name", ["loss", "strings", "generation"])
def test_another_familys_refusal_is_a_finding(name):
    assert any(failure.declined for failure in failures(planted.LLAMA, name, planted.ClaimsToBeLikeOthers))


def test_a_lifecycle_failure_shrinks_to_a_few_calls():
    first = failures(planted.LLAMA, "lifecycle", planted.ResetRemovesPermanentHooks)[0]
    assert [call.partition("=")[0] for call in first.where.split()] == ["add_hook", "reset_hooks"]
    assert "bridge.add_perma_hook(" in first.script


def test_the_state_machine_makes_every_kind_of_call():
    drawn = {step[0] for seed in range(12) for step in drawn_steps(seed, 15)}
    assert drawn >= {"add_hook", "reset_hooks", "set_gate", "enter_context", "leave_context", "run", "fail", "cast"}


def test_the_model_silences_a_hook_while_its_gate_is_shut():
    model = HookModel({"use_attn_in": "point"})
    fired = []
    for step in [("set_gate", "use_attn_in", True, False), ("add_hook", "use_attn_in", "by_name")]:
        model.take(step)
    for value in (False, True):
        model.take(("set_gate", "use_attn_in", value, False))
        fired.append(model.state()["fired at point"])
    assert fired == [[], [1]]

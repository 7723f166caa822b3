"""Findings and reports made by hand, for tests of what happens after a run."""

from harness.core.case import Case
from harness.core.results import Finding, Report, Result

LLAMA = "LlamaForCausalLM"


def finding(name="hf_parity", architecture=LLAMA, probe="output_is_hfs", manner="wrong values", **fields):
    measured = {"error": 0.3, "expected": [1.5], "actual": [2.0]} if manner == "wrong values" else {}
    case = Case(architecture=architecture, config={"hidden_size": 48})
    fields = measured | {"script": "assert False\n", "symptom": f"{probe}: {manner}"} | fields
    return Finding(property=name, architecture=architecture, probe=probe, case=case, **fields)


def dead_hook(where, **fields):
    numbers = {"error": 1.0, "expected": [1.0], "actual": [0.0], "detail": "relative error 1"}
    return finding("hook_liveness", probe="edit_reaches_output", where=where, **numbers, **fields)


def crash(name="builds", **fields):
    fields = {"detail": "KeyError: 'q' (a.py:1)"} | fields
    return finding(name, probe="set_up", manner="KeyError in fold", exception="KeyError", **fields)


def report_of(*findings, **fields):
    cells = {}
    for found in findings:
        cells.setdefault((found.architecture, found.property), []).append(found)
    results = [
        Result(
            architecture=key,
            property=name,
            status="failed" if any(found.is_new() for found in members) else "known",
            examples=4,
            findings=members,
        )
        for (key, name), members in cells.items()
    ]
    return Report(results=results, **fields)

"""For a run on real weights: which analyses can be trusted on this model, in words."""

from harness.core.results import Report, Result
from harness.findings.causes import causes_of
from harness.findings.symptoms import FAULTS
from harness.reports import wording


def subject(report: Report) -> list[str]:
    """What the run was made on, where that is not the usual drawn models in float32."""
    info = report.checkpoint
    if info is None:
        return [f"Run in {report.dtype}."] * (report.dtype != "float32")
    inputs = wording.counted(len(info.prompts), "prompt") if info.prompts else "random tokens"
    lines = [f"Checkpoint {info.name}, on {inputs}, in {report.dtype}."]
    if info.stored_dtype and info.stored_dtype != report.dtype:
        how = "upcast" if report.dtype == "float32" else "cast"
        lines.append(
            f"Its weights are stored in {info.stored_dtype} and were {how} to {report.dtype}."
            f" To check it as stored, give --dtype {info.stored_dtype}."
        )
    return lines


def _name(result: Result) -> str:
    words = FAULTS.get(result.property, (result.property,))[0]
    return f"{words[0].lower()}{words[1:]} ({result.property})"


def trust(report: Report) -> dict[str, list[str]]:
    """Heading -> lines."""
    if report.checkpoint is None:
        return {}
    causes = causes_of(report)
    touched = {name for cause in causes for name in cause.properties}
    sound = [result for result in report.results if result.status == "passed"]
    rest = [result for result in report.results if result.status != "passed" and result.property not in touched]
    return {
        "These agree with HF on this model": [_name(result) for result in sound],
        "These bugs touch this model, worst first": [
            f"{cause.sentence} [{cause.id}]."
            f" A {cause.state} bug: {wording.harm(cause.kind)} in {', '.join(cause.properties)}"
            for cause in causes
        ],
        "These could not be checked on it": [f"{_name(result)}: {result.reason}" for result in rest],
    }

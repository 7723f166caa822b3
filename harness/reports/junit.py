"""JUnit XML: one test case for each architecture and property."""

from xml.etree import ElementTree

from harness.core.results import Report, Result
from harness.findings.causes import Cause, causes_of
from harness.reports import checkpoint, gaps, wording
from harness.reports.terminal import cause_text, printable

_TAGS = {
    "failed": "failure",
    "error": "error",
    "known": "skipped",
    "not_applicable": "skipped",
    "unavailable": "skipped",
}


def _account(cause: Cause, result: Result) -> str:
    """A new cause's script is given once, under the test case of its example."""
    example = cause.example
    if cause.state != "new" or not example.script:
        return cause_text(cause)
    if (example.architecture, example.property) == (result.architecture, result.property):
        return f"{cause_text(cause)}\n\n{example.script}"
    return f"{cause_text(cause)}\n\nIts script is under {example.architecture} {example.property}."


def _add_case(suite: ElementTree.Element, result: Result, causes: list[Cause]) -> None:
    names = {"classname": printable(result.architecture), "name": printable(result.property)}
    case = ElementTree.SubElement(suite, "testcase", names)
    if causes:
        properties = ElementTree.SubElement(case, "properties")
        for cause in causes:
            ElementTree.SubElement(properties, "property", name="cause", value=printable(cause.id))
    if tag := _TAGS.get(result.status):
        shown = [cause for cause in causes if cause.state == "new"] if tag == "failure" else causes
        why = "; ".join(cause.sentence for cause in shown) if result.status in ("failed", "known") else ""
        message = why if tag == "failure" else f"{result.status}: {why or result.reason}"
        body = "\n\n".join(_account(cause, result) for cause in shown)
        ElementTree.SubElement(case, tag, message=printable(message)).text = printable(body)
    if gaps.set_aside(result):
        ElementTree.SubElement(case, "system-out").text = printable(gaps.evidence(result))


def render(report: Report) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="lenscheck")
    causes = causes_of(report)
    ranks = {finding.identity(): rank for rank, cause in enumerate(causes) for finding in cause.findings}
    for result in report.results:
        _add_case(suite, result, [causes[rank] for rank in sorted({ranks[f.identity()] for f in result.present()})])
    for obstacle in report.obstacles():
        case = ElementTree.SubElement(suite, "testcase", classname="lenscheck", name="complete")
        ElementTree.SubElement(case, "error", message=printable(obstacle))
    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    ranking = [f"{cause.state.replace('_', ' ')}: {wording.cause_in_a_line(cause)}" for cause in causes]
    overview = [*checkpoint.subject(report), wording.verdict(report), *ranking, *gaps.hooks(report)]
    ElementTree.SubElement(suite, "system-out").text = printable("\n".join(overview).rstrip())
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"

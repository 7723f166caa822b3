"""JUnit XML: one test case for each architecture and property."""

from xml.etree import ElementTree

from harness.core.results import Report
from harness.reports.terminal import finding_text, printable

_TAGS = {
    "failed": "failure",
    "error": "error",
    "known": "skipped",
    "not_applicable": "skipped",
    "unavailable": "skipped",
}


def render(report: Report) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="lenscheck")

    def add(architecture: str, name: str, tag: str | None, message: str, body: str = "") -> None:
        case = ElementTree.SubElement(suite, "testcase", classname=printable(architecture), name=printable(name))
        if tag:
            ElementTree.SubElement(case, tag, message=printable(message)).text = printable(body)

    for result in report.results:
        new = [finding for finding in result.findings if finding.is_new()]
        message = new[0].symptom if new else f"{result.status}: {result.reason or 'nothing new'}"
        body = "\n\n".join(f"{finding_text(finding, [])}\n\n{finding.script}" for finding in new)
        add(result.architecture, result.property, _TAGS.get(result.status), message, body)
    for obstacle in report.obstacles():
        add("lenscheck", "complete", "error", obstacle)
    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"

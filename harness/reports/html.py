"""One self-contained page: the matrix, the findings, and every error against the tolerance."""

import math
import zlib
from collections import defaultdict
from pathlib import Path

import jinja2

from harness.core.outcomes import WORST_FIRST
from harness.core.results import Report, Result
from harness.reports import wording

_FIRST = ("logit_scale", "dla_sum", "residual_directions", "builds", "hf_parity", "compat_invariance")
_DECADES = range(-9, 3)


def _across(error: float) -> float:
    """Where an error lies on the plot's log axis, from 0 to 1. Exact agreement sits at the left edge."""
    exponent = math.log10(max(error, 10.0 ** _DECADES[0]))
    return min(1.0, (exponent - _DECADES[0]) / (len(_DECADES) - 1))


def _points(report: Report, properties: list[str]) -> list[dict[str, object]]:
    measured = [(r.architecture, r.property, r.max_error, "passed") for r in report.results]
    measured += [
        (f.architecture, f.property, f.error, "failed" if f.is_new() else "known") for f, _ in report.findings()
    ]
    return [
        {
            "x": _across(error),
            "y": properties.index(name) + 0.2 + 0.6 * zlib.crc32(key.encode()) / 2**32,
            "status": status,
            "label": f"{key} {name}: {error:.1e}",
        }
        for key, name, error, status in dict.fromkeys(measured)
        if error is not None and name in properties
    ]


def render(report: Report) -> str:
    names = {result.property for result in report.results}
    properties = [name for name in _FIRST if name in names] + sorted(names - set(_FIRST))
    matrix: dict[str, dict[str, Result]] = defaultdict(dict)
    for result in report.results:
        matrix[result.architecture][result.property] = result
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("report.html.j2").render(
        report=report,
        wording=wording,
        properties=properties,
        matrix=matrix,
        statuses=WORST_FIRST,
        findings=sorted(report.findings(), key=lambda pair: not pair[0].is_new()),
        points=_points(report, properties),
        ticks=[(_across(10.0**exponent), f"1e{exponent}") for exponent in _DECADES],
        tolerance_at=_across(report.tolerance),
    )

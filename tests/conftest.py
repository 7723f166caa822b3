import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

# On tiny models, torch's threads in several workers only wait for each other, and take up to 80 times as long.
os.environ["OMP_NUM_THREADS"] = "1"

ROOT = Path(__file__).parent.parent
BROKEN = Path(__file__).with_name("broken_adapters.py")
# Copies of Hub code are not ours to ship. Each is a folder that is named for its registry key.
REMOTE_CODE = Path(os.environ.get("LENSCHECK_REMOTE_CODE", ROOT.parent / "shared" / "remote-code"))
REMOTE_FAMILIES = ["MiniCPMForCausalLM", "InternLM2ForCausalLM", "RavenForCausalLM", "BD3LM"]
FIRST_THREE = ["--property", "logit_scale", "--property", "dla_sum", "--property", "residual_directions"]


@dataclass
class Done:
    status: int
    text: str
    report: dict | None

    def result(self, architecture, name):
        (found,) = [r for r in self.report["results"] if (r["architecture"], r["property"]) == (architecture, name)]
        return found


def triggers_of(findings):
    """An MLP becomes square through its own width, or through a number of heads that sets the stream's."""

    def trigger(finding):
        is_square = finding.case.config["hidden_size"] == finding.case.config["intermediate_size"]
        return "square MLP" if is_square and "mlp_bias" not in finding.config else " ".join(finding.config)

    return set(map(trigger, findings))


def environment(source=None, **more):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("GITHUB_", "PYTEST_"))}
    return inherited | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, [source, ROOT])))} | more


@pytest.fixture
def run(tmp_path):
    """Run `python ARGUMENTS` in a scratch folder, and read the report.json that it may leave there."""

    def run(*arguments, source=None, cwd=tmp_path, **variables):
        report = tmp_path / "report.json"
        report.unlink(missing_ok=True)
        done = subprocess.run(
            [sys.executable, *["-P"] * (sys.version_info >= (3, 11)), *map(str, arguments)],
            cwd=cwd,
            env=environment(source, **variables),
            capture_output=True,
            text=True,
            timeout=900,
        )
        parsed = json.loads(report.read_text()) if report.exists() else None
        return Done(done.returncode, done.stdout + done.stderr, parsed)

    return run


@pytest.fixture
def lenscheck(run, tmp_path):
    def lenscheck(command, *arguments, **options):
        report = ["--json", tmp_path / "report.json"] if command in ("run", "gate", "fuzz") else []
        return run("-m", "harness", command, *arguments, *report, **options)

    return lenscheck


@pytest.fixture
def check(tmp_path):
    """The Python API, in this process. Returns the results by property."""
    from harness.api import check_architecture

    def check(architecture, *properties, profile="smoke", **options):
        report = check_architecture(architecture, properties=properties, profile=profile, out=tmp_path, **options)
        return {result.property: result for result in report.results}

    return check


@pytest.fixture(scope="session")
def sample_report(tmp_path_factory):
    """A real report with new findings, each saved with its script."""
    from broken_adapters import SameWrongFactor

    from harness.api import check_architecture

    folder = tmp_path_factory.mktemp("sample")
    return check_architecture(
        "GraniteForCausalLM",
        adapter=SameWrongFactor,
        properties=["logit_scale", "builds"],
        profile="smoke",
        out=folder,
    )

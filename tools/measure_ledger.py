"""Record the wrong answers of the packaged ledger's bugs.  python -m tools.measure_ledger [REPORT.json ...]

It writes the record for the installed version of transformers.
It runs the pinned cases, and takes the other measured cases from the reports of full runs. Run it with the vision
extra, and with --remote-code for the entries of custom code. After a change to what a probe returns, run it first with
--forget, and make the reports after that.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from harness.core.files import read_model, write_text
from harness.core.options import Options, add_options
from harness.core.outcomes import Failure
from harness.core.results import Report
from harness.engine.session import Session
from harness.findings.ledger import fingerprint_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="*", type=Path)
    parser.add_argument("--forget", action="store_true", help="only empty the record")
    add_options(parser.add_argument, "remote_code")
    arguments = parser.parse_args()
    measured: dict[str, dict[str, float]] = defaultdict(dict)

    def record(entry: str, failure: Failure) -> None:
        if failure.trial and failure.fingerprint is not None:
            measured[entry][failure.trial] = float(f"{failure.fingerprint:.5g}")

    session = Session(Options.parsed(arguments))
    for entry in [] if arguments.forget else session.ledger.finding:
        for verdict in session.run_cases([(entry.pinned, name) for name in entry.properties]):
            for failure in verdict.failures:
                if entry.resembles(entry.pinned, failure):
                    record(entry.bug, failure)
    for path in arguments.reports:
        for result in read_model(path, Report, "JSON report").results:
            for finding in result.present():
                if finding.known and finding.case.weight_seed == 0:  # Other weights come only with their own seed.
                    record(finding.known, finding)
    lines = [f"{json.dumps(name)}: {json.dumps(found, sort_keys=True)}" for name, found in sorted(measured.items())]
    write_text(fingerprint_file(), "{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()

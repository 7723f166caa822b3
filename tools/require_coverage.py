"""Fail if a full run with the vision extra compared fewer architectures than lenscheck promises."""

import sys
from pathlib import Path

from harness.core.files import read_model
from harness.core.results import Report

if __name__ == "__main__":
    results = read_model(Path(sys.argv[1]), Report, "JSON report").results
    figures = {
        "registry keys": (len({result.architecture for result in results}), 165),
        "checked on real models": (len({result.architecture for result in results if result.examples}), 144),
        "dla_sum compared": (sum(bool(result.examples) for result in results if result.property == "dla_sum"), 90),
    }
    for name, (found, promised) in figures.items():
        print(f"{name}: {found} (at least {promised})")
    sys.exit(any(found < promised for found, promised in figures.values()))

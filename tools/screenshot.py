"""Take the README's picture of the HTML report.  python -m tools.screenshot REPORT.json

It needs Chromium on PATH.
"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

from harness.core.files import read_model
from harness.core.results import Report
from harness.reports import html

PICTURE = Path(__file__).parent.parent / "docs" / "report.png"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    report = read_model(parser.parse_args().report, Report, "JSON report")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 1500})
        page.set_content(html.render(report))
        page.screenshot(path=PICTURE)


if __name__ == "__main__":
    main()

"""Times how long Chromium takes to open a report: python -m benchmarks.report_loading EVALUATION/report.html"""

import argparse
import shutil
import time
from pathlib import Path

from playwright.sync_api import sync_playwright


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report_loading", description=__doc__)
    parser.add_argument("report", type=Path)
    url = parser.parse_args().report.resolve().as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("google-chrome"))
        page, started = browser.new_page(offline=True), time.perf_counter()
        page.goto(url)
        page.screenshot()  # forces layout and painting
        print(f"{time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()

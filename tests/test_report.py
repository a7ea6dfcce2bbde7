import os
import shutil
import subprocess
from dataclasses import replace

import pytest
from support import CLEAN

import trojanscan
from trojanscan import Verdict, write_report

HOSTILE = "<script>document.write('ran' + 'script')</script>$\\frac{$"


def test_the_page_opens_offline_in_a_browser_and_names_stay_text(suspected, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    exhibits = replace(suspected.exhibits, class_names=[HOSTILE] * 10)
    write_report(replace(suspected, model=HOSTILE, suspect_name=HOSTILE, exhibits=exhibits), tmp_path / "page.html")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "page.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<script" not in page and "&lt;script&gt;" in page
    assert page.count("src=") == page.count('src="data:image/png') > 7
    for part in (
        "recovered trigger",
        "Source by target",
        "Persistence diagram",
        "Among known models",
        suspected.sha256,
    ):
        assert part in page


def test_a_weights_only_page_shows_what_there_is(tmp_path):
    write_report(trojanscan.scan(CLEAN, effort="weights"), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Dixon" in page and "Skipped" in page and "Persistence" not in page


def test_several_models_are_sorted_by_probability_after_the_failures(tmp_path):
    verdicts = [
        Verdict("m-low", "no-backdoor-found", 0.1),
        Verdict("m-high", "backdoor-suspected", 0.9),
        Verdict("m-bad", "not-scanned", error="cut"),
    ]
    write_report(verdicts, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.index("m-bad") < page.index("m-high") < page.index("m-low")

"""Pages in a real, headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

NAMES = ("chromium", "chromium-browser", "google-chrome")
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync
--disable-component-update --disable-dev-shm-usage --dump-dom""".split()  # noqa: SIM905


def evaluate(page, function, folder, *, dark=False, width=1100):
    """What a JavaScript function returns once the page has loaded."""
    browser = next(filter(None, map(shutil.which, NAMES)), None)
    if browser is None:
        pytest.skip("needs Chromium or Chrome on PATH, which `make browser` installs")
    probe = f"addEventListener('load', () => document.body.dataset.answer = JSON.stringify(({function})()))"
    (folder / "page.html").write_text(f"{page}<script>{probe}</script>", encoding="utf-8")
    flags = [f"--user-data-dir={folder / 'profile'}", f"--window-size={width},900"]
    flags += [f"--blink-settings=preferredColorScheme={0 if dark else 1}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *FLAGS, *flags, (folder / "page.html").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    answer = re.search(r'<body[^>]* data-answer="([^"]*)"', done.stdout)
    assert answer, done.stderr
    return json.loads(html.unescape(answer[1]))

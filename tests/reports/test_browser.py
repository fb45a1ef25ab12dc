"""The page in Chromium, driven over its debugging pipe, so that no port is opened."""

import json
import os
import select
import shutil
import subprocess
from base64 import b64decode
from xml.etree import ElementTree

import numpy as np
import pytest

import priorfit as pf
from priorfit.reports import Subject, page

CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
]
LABELS = ["<img src=x>", "</td><script>1</script>", r"$\frac{$ & $x$", "東京 'a' \"b\"", "W" * 300]


class BrowserTab:
    def __init__(self, process):
        self.process, self.buffer, self.events, self.session = process, b"", [], {}
        target = self.send_command("Target.createTarget", url="about:blank")
        self.session = self.send_command("Target.attachToTarget", flatten=True, **target)

    def receive_message(self):
        while b"\0" not in self.buffer:
            assert select.select([self.process.stdout], [], [], 60)[0], (
                "Chromium did not respond within 60 seconds"
            )
            chunk = self.process.stdout.read(1 << 16)
            assert chunk, "Chromium closed its pipe"
            self.buffer += chunk
        message, self.buffer = self.buffer.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def send_command(self, method, **params):
        message = {"id": 1, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        while "id" not in (reply := self.receive_message()):
            pass
        return reply["result"]

    def get_events(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def open_file(self, path):
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.send_command(f"{domain}.enable")
        self.send_command("Page.navigate", url=path.as_uri())
        while not self.evaluate_expression(
            "location.protocol == 'file:' && document.readyState == 'complete'"
        ):
            self.receive_message()

    def evaluate_expression(self, expression):
        return self.send_command("Runtime.evaluate", expression=expression, returnByValue=True)[
            "result"
        ]["value"]

    def click_element(self, selector):
        x, y = self.evaluate_expression(
            f"""{{
                const element = document.querySelector('{selector}');
                element.scrollIntoView({{block: "center", inline: "end"}});
                const box = element.getBoundingClientRect();
                [box.x + box.width / 2, box.y + box.height / 2];
            }}"""
        )
        for event_type in ("mousePressed", "mouseReleased"):
            self.send_command(
                "Input.dispatchMouseEvent", type=event_type, x=x, y=y, button="left", clickCount=1
            )

    def type_text(self, selector, text):
        """Replace the content of a text field."""
        self.click_element(selector)
        self.evaluate_expression("document.activeElement.select(), 0")
        self.send_command("Input.insertText", text=text)

    def query_properties(self, selector, field):
        return self.evaluate_expression(
            f"[...document.querySelectorAll('{selector}')].map(e => e.{field})"
        )


@pytest.fixture
def tab(tmp_path):
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None or os.name != "posix":
        pytest.skip("needs chromium on PATH, on a POSIX system")
    flags = [*CHROMIUM_FLAGS, f"--user-data-dir={tmp_path / 'profile'}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    # Chromium reads commands from descriptor 3, and writes responses to descriptor 4.
    command = [
        "sh",
        "-c",
        'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1',
        "sh",
        executable,
        *flags,
    ]
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield BrowserTab(process)
        finally:
            process.terminate()


def test_page_renders_escapes_text_sorts_searches_and_makes_no_requests(tab, tmp_path):
    rng, site = np.random.default_rng(0), np.arange(400) % 2
    se = rng.uniform(0.5, 2, 400)
    data = pf.Normal(3 * site + rng.normal(0, np.hypot(1, se)), se)
    fit = pf.fit(data, "normal", covariates={"<u>site</u>": site})
    means = fit.posterior().mean()
    subjects = [
        Subject(fit, fit.posterior().take(range(6)), "<u>few</u>", [*LABELS, "a\0\udcff"]),
        Subject(fit, fit.posterior(), "all"),
    ]
    title, path = "</title><link rel=stylesheet href=x>", tmp_path / "report.html"
    path.write_bytes(page(subjects, title=title, notes=["<iframe src=x>"]).encode())
    tab.open_file(path)

    assert [width > 0 for width in tab.query_properties("img", "naturalWidth")] == [True] * 12
    assert tab.query_properties("script, link, iframe, u", "tagName") == ["SCRIPT"]
    assert tab.query_properties("title, h1", "textContent") == [title, title]
    assert {*LABELS, "<u>few</u>"} <= set(tab.query_properties("td", "textContent"))
    assert any("<u>site</u>" in text for text in tab.query_properties("li", "textContent"))
    assert "<iframe src=x>" in tab.query_properties("p", "textContent")
    svg = b64decode(tab.query_properties('img[alt*="few"]', "src")[0].split(",")[1])
    assert set(LABELS[:4]) <= set(ElementTree.fromstring(svg).itertext())

    urls = [event["request"]["url"] for event in tab.get_events("Network.requestWillBeSent")]
    assert [url for url in urls if not url.startswith("data:")] == [path.as_uri()]
    for width in (1280, 360):
        metrics = {"width": width, "height": 700, "deviceScaleFactor": 1, "mobile": width < 500}
        tab.send_command("Emulation.setDeviceMetricsOverride", **metrics)
        assert tab.evaluate_expression("document.documentElement.scrollWidth") <= width
        check_table_controls(tab, np.r_[means[:6], means])
    assert tab.get_events("Log.entryAdded") == []
    assert tab.get_events("Runtime.exceptionThrown") == []


def check_table_controls(tab, means):
    """Sort, page and search the table of rows with the mouse and the keyboard."""

    def read_column(number):
        return tab.query_properties(f"#section-2 td:nth-child({number})", "textContent")

    def read_status():
        return tab.query_properties("#section-2 output", "textContent")[0]

    header = "#section-2 th:nth-child(4) button"
    assert tab.query_properties(header, "textContent") == ["Estimate"]
    # The order is numeric: the estimates include negative numbers.
    for expected in (np.sort(means)[::-1], np.sort(means)):
        tab.click_element(header)
        np.testing.assert_allclose(np.array(read_column(4), float), expected[:15], atol=0.01)
    tab.click_element("#section-2 [name=Next]")
    np.testing.assert_allclose(np.array(read_column(4), float), expected[15:30], atol=0.01)
    assert read_status().endswith("30 of 406")

    tab.click_element("#section-2 th:first-child button")
    tab.type_text("#section-2 input", "ROW 10")
    assert read_column(1) == ["Row 10", *(f"Row {number}" for number in range(100, 110))]
    tab.type_text("#section-2 input", "<img")
    assert read_column(1) == [LABELS[0]]
    tab.type_text("#section-2 input", ".*")
    assert (read_column(1), read_status()) == ([], "No row matches")
    tab.type_text("#section-2 input", " ")
    tab.click_element('#section-2 [name="Show all"]')
    assert len(read_column(1)) == len(means)
    tab.click_element('#section-2 [name="Show all"]')

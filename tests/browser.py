"""Headless Chromium, driven through its DevTools pipe. On Debian, scripts/setup installs it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

PROGRAMS = ["chromium-headless-shell", "chromium", "google-chrome"]


class Browser:
    def __init__(self, profile):
        program = next(filter(None, map(shutil.which, PROGRAMS)), None)
        if program is None:
            pytest.skip(f"needs one of {PROGRAMS}")
        flags = ["--headless", "--remote-debugging-pipe", f"--user-data-dir={profile}"]
        flags += ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")  # Chromium has none for root.
        # It takes commands on descriptor 3, and answers on 4.
        self.process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.unread, self.sent, self.events, self.session = b"", 0, [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ["Page", "Runtime", "Network", "Log"]:
            self.call(f"{domain}.enable")

    def close(self):
        self.process.stdin.close()
        self.process.wait(timeout=60)

    def receive(self):
        while b"\0" not in self.unread:
            more = self.process.stdout.read1()
            assert more, "the browser has ended"
            self.unread += more
        message, self.unread = self.unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **parameters):
        self.sent += 1
        message = {"id": self.sent, "method": method, "params": parameters} | self.session
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()
        while (reply := self.receive()).get("id") != self.sent:
            pass
        assert "result" in reply, reply
        return reply["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def wait_for_load(self):
        while not self.seen("Page.loadEventFired"):
            self.receive()

    def open(self, file, width=1280):
        """Fails if the page has an error, or asks for anything but itself."""
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.events.clear()
        self.call("Page.navigate", url=Path(file).as_uri())
        self.wait_for_load()
        self.check()
        return self

    def check(self):
        self.evaluate("0")
        assert self.seen("Runtime.exceptionThrown") + self.seen("Log.entryAdded") == []
        urls = [event["request"]["url"] for event in self.seen("Network.requestWillBeSent")]
        assert sum(not url.startswith("data:") for url in urls) == 1

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, expression):
        """The value of `expression` for each element, which it calls `it`."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.map(it => {expression})")

    def texts(self, selector):
        return self.each(selector, "it.textContent")

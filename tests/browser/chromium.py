"""Drives a headless Chromium over a pipe, with the DevTools protocol."""

import json
import os
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from itertools import count

import pytest

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--remote-debugging-pipe"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
PATIENCE = 300  # seconds


@contextmanager
def started(profile):
    """Gives a tab of a new browser, whose settings go to the folder `profile`."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.fail("These tests need chromium on PATH: apt-get install chromium", pytrace=False)
    flags = [*FLAGS, f"--user-data-dir={profile}"]
    if os.geteuid() == 0:  # it refuses to start as root otherwise
        flags.append("--no-sandbox")
    # The protocol's pipes are the descriptors 3 and 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", program, *flags]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, start_new_session=True) as process:

        def stop():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        (watchdog := threading.Timer(PATIENCE, stop)).start()
        try:
            yield Tab(process)
        finally:
            watchdog.cancel()
            stop()


class Tab:
    def __init__(self, process):
        self._process, self._numbers, self._unread = process, count(1), b""
        self._address, self._events = {}, []
        target = self.send("Target.createTarget", url="about:blank")
        self._address = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Runtime", "Log"):
            self.send(f"{domain}.enable")

    def open(self, path, width=1150):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.send("Emulation.setDeviceMetricsOverride", **size)
        self._events.clear()
        self.send("Page.navigate", url=path.as_uri())
        while not self._seen("Page.loadEventFired"):
            self._receive()

    def evaluate(self, expression):
        answer = self.send("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    @property
    def requests(self):
        """The addresses asked for since `open`."""
        return [event["request"]["url"] for event in self._seen("Network.requestWillBeSent")]

    @property
    def complaints(self):
        """Exceptions, and what the browser has logged, such as a malformed chart."""
        thrown = [
            event["exceptionDetails"]["text"] for event in self._seen("Runtime.exceptionThrown")
        ]
        return thrown + [event["entry"]["text"] for event in self._seen("Log.entryAdded")]

    def send(self, method, **params):
        message = {"id": next(self._numbers), "method": method, "params": params, **self._address}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (answer := self._receive()).get("id") != message["id"]:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def _seen(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read1()
            assert more, "Chromium ended, or did not answer"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        self._events.append(message := json.loads(text))
        return message

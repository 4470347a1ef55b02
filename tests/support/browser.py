"""Drives headless Chromium through its DevTools pipe, which needs no library and no port."""

import base64
import json
import os
import select
import shutil
import subprocess
from pathlib import Path

from support import TIMEOUT

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # Tests reach loopback only.
    "--no-proxy-server",
    "--hide-scrollbars",
    "--remote-debugging-pipe",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # As root, Chromium starts no other way.
]
NEXT_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def chromium_program():
    names = ("chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


class Browser:
    def __init__(self, program, profile):
        # Chromium reads commands from descriptor 3 and answers on 4.
        self._process = subprocess.Popen(
            [
                "sh",
                "-c",
                'exec "$@" 3<&0 4>&1 >&2',
                "sh",
                program,
                *FLAGS,
                f"--user-data-dir={profile}",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
        self._unread, self._session, self._events = b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")

    def close(self):
        self._session = {}
        self.call("Browser.close")
        self._process.communicate(timeout=TIMEOUT)

    def call(self, method, **params):
        message = {"id": 1, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while "id" not in (answer := self._receive()):
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def resize(self, width, height, phone=False):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": phone}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.call("Emulation.setTouchEmulationEnabled", enabled=phone)
        self.evaluate(NEXT_FRAMES)

    def open(self, page, width=1280, height=900, phone=False, fragment=""):
        """Open a file or an address, and wait until the page has drawn itself."""
        self._load("about:blank")  # Or a page that is open already would only get a new fragment.
        self.resize(width, height, phone)
        self._load((page if "://" in str(page) else Path(page).resolve().as_uri()) + fragment)
        self.settle()

    def settle(self):
        """A view asks for a chart once it knows that the card is on the screen, a frame later."""
        self.evaluate(f"{NEXT_FRAMES}.then(() => {NEXT_FRAMES})")

    def _load(self, url):
        self._events.clear()
        self.call("Page.navigate", url=url)
        while not self.events("Page.loadEventFired"):
            self._receive()
        self.evaluate(NEXT_FRAMES)

    def evaluate(self, code):
        answer = self.call(
            "Runtime.evaluate", expression=code, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression="node.textContent"):
        """Return an expression's value for each visible `node` that matches."""
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{nodes}.filter(n => n.checkVisibility()).map(node => {expression})")

    def mouse(self, selector, *moves):
        """Do each of `Moved`, `Pressed` or `Released` at a share of an element's width."""
        node = f"document.querySelector({json.dumps(selector)})"
        self.evaluate(f"{node}.scrollIntoView({{block: 'center'}}); {NEXT_FRAMES}")
        box = self.evaluate(f"{node}.getBoundingClientRect().toJSON()")
        button = "none"
        for kind, share in moves:
            button = "left" if kind == "Pressed" else button
            place = {"x": box["x"] + share * box["width"], "y": box["y"] + box["height"] / 2}
            self.call(
                "Input.dispatchMouseEvent",
                type=f"mouse{kind}",
                button=button,
                clickCount=1,
                **place,
            )
        self.settle()

    def click(self, selector):
        self.mouse(selector, ("Pressed", 0.5), ("Released", 0.5))

    def select(self, selector, value):
        node = f"document.querySelector({json.dumps(selector)})"
        self.evaluate(
            f"{node}.value = {json.dumps(value)};"
            f"for (const kind of ['input', 'change']) {node}.dispatchEvent(new Event(kind))"
        )
        self.settle()

    def type(self, selector, text, then=None):
        """Replace the text of a field, and perhaps press a key."""
        node = f"document.querySelector({json.dumps(selector)})"
        self.evaluate(f"{node}.focus(); {node}.select()")
        self.call("Input.insertText", text=text)
        self.press(then) if then else self.settle()

    def press(self, key):
        codes = {"Enter": 13, "Tab": 9, " ": 32, "ArrowDown": 40, "ArrowUp": 38, "/": 191}
        text = {"Enter": "\r"}.get(key, key if len(key) == 1 else "")
        event = {"key": key, "windowsVirtualKeyCode": codes[key]}
        self.call("Input.dispatchKeyEvent", type="keyDown", text=text, **event)
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)
        self.settle()

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def pdf(self):
        return base64.b64decode(self.call("Page.printToPDF")["data"])

    def events(self, *methods):
        """Return the parameters of these events since the page was opened."""
        return [event["params"] for event in self._events if event.get("method") in methods]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], TIMEOUT)[0], "Chromium is silent"
            chunk = self._process.stdout.read(2**20)
            assert chunk, "Chromium has ended"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        self._events.append(json.loads(message))
        return self._events[-1]

"""Reading our pages as a visitor does: in Chromium, over HTTP, or from the file."""

import html
import json
import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests
from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
HOSTILE = r"""</script><img src=x onerror=alert(1) id=mine> \input{x} $1 & 狗 🐕 "it's" """.strip()

# What a reader would call a broken layout. Text that a scrolling box hides is not counted.
FAULTS = """() => {
  const faults = [], boxes = [], root = document.documentElement;
  if (root.scrollWidth > root.clientWidth) faults.push(`the page is ${root.scrollWidth} px wide`);
  const top = document.querySelector("dialog[open]") ?? document.body;
  const scrolls = (node) => getComputedStyle(node).overflowY === "auto";
  for (const node of [top, ...top.querySelectorAll(":not(textarea)")]) {
    if (scrolls(node) && node.scrollWidth > node.clientWidth + 1) faults.push(`${node.className} scrolls sideways`);
  }
  const walker = document.createTreeWalker(top, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode, parent = node.parentElement, range = document.createRange();
    if (!parent.checkVisibility() || parent.closest(".unseen, select, script") || !node.data.trim()) continue;
    let box = parent;
    while (box && !scrolls(box)) box = box.parentElement;
    range.selectNodeContents(node);
    for (const rect of range.getClientRects()) {
      if (rect.width > 1 && rect.height < 11) faults.push(`${node.data} is ${rect.height} px high`);
      if (rect.width > 1 && !(box && rect.bottom > box.getBoundingClientRect().bottom)) boxes.push([rect, node]);
    }
    for (const word of node.data.matchAll(/(?<!\\S)[A-Za-z]{2,12}(?!\\S)/g)) {
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      if (parent.closest("table") && range.getClientRects().length > 1) faults.push(`${word[0]} is broken`);
    }
  }
  const shared = (a, b, low, high) => Math.min(a[high], b[high]) - Math.max(a[low], b[low]);
  boxes.forEach(([one, text], place) => {
    for (const [other, otherText] of boxes.slice(0, place)) {
      if (text !== otherText && shared(one, other, "left", "right") > 1 && shared(one, other, "top", "bottom") > 4) {
        faults.push(`${text.data} overlaps ${otherText.data}`);
      }
    }
  });
  return faults;
}"""


@contextmanager
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@contextmanager
def visiting(browser, address):
    """No script may fail, no text may run as one, and nothing may be fetched from elsewhere."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.on("request", lambda sent: sent.url.startswith((address, "data:", "blob:")) or faults.append(sent.url))
    page.goto(address)
    yield page
    assert not faults and not page.locator("#mine").count()
    page.close()


def check_layout(page, name, widths):
    """At each width, the first in light and the others in dark colours."""
    for number, width in enumerate(widths):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme="dark" if number else "light")
        if folder := os.environ.get("REELQA_TEST_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)
        assert not (faults := page.evaluate(FAULTS)), f"at {width} px: {faults}"
    page.set_viewport_size({"width": 1280, "height": 800})


def post(server, address, files=None, headers=None, **texts):
    """`files` are paths by field, or lists of them."""
    listed = [(field, path) for field, paths in (files or {}).items() for path in _listed(paths)]
    parts = [(field, (path.name, path.read_bytes())) for field, path in listed]
    with requests.Session() as session:
        session.trust_env = False  # no proxy
        return session.post(f"{server.local_url}api/{address}", texts, files=parts, headers=headers)


def _listed(paths):
    return paths if isinstance(paths, list) else [paths]


def report_text(folder):
    """What it shows without its script."""
    source = Path(folder, "report.html").read_text()
    return html.unescape(re.sub(r"<(style|script)\b.*?</\1>|<[^>]*>", "", source, flags=re.S))


def report_column(folder, name):
    data = json.loads(re.search(r'id="data">(.*?)</script>', Path(folder, "report.html").read_text(), re.S)[1])
    if name in data["plain"]:
        return data["plain"][name]
    return [data["repeating"][name]["distinct"][place] for place in data["repeating"][name]["places"]]

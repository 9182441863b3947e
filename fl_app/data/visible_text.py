"""The text that a reader sees of an HTML page. Nothing that the page refers to is fetched."""

import re
from collections import Counter
from html.parser import HTMLParser

_UNSEEN = frozenset(["script", "style", "template", "title"])
_WITHOUT_END = frozenset(["area", "base", "br", "col", "hr", "img", "input", "link", "meta", "wbr"])
_BREAKS = re.compile(r"address|article|blockquote|br|center|d[dlt]|div|h[1-6r]|li|p|pre|t[dhr]")
_HIDING_STYLE = re.compile(r"(?i)display\s*:\s*none|visibility\s*:\s*hidden")
_FONT_SIZE = re.compile(r"(?i)font-size\s*:\s*([^;]*)")
_ZERO = re.compile(r"[0.]+(?![0-9.])")


def visible_text(html: str) -> str:
    """A line for each paragraph, row or cell, without scripts, styles and hidden elements."""
    parser = _Parser()
    # Python's parser fails on marked sections, which a browser takes for comments. The last tag
    # brings out the text before it: `close` would take quadratic time over unclosed tags.
    parser.feed(html.replace("<![", "<!") + "<br>")
    lines = (" ".join(line.split()) for line in "".join(parser.pieces).split("\n"))
    return "\n".join(filter(None, lines))


class _Parser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        # For each open element: its tag, whether it is hidden, and whether its letters have size 0.
        self._open = [("", False, False)]
        self._open_tags: Counter[str] = Counter()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in ("p", "li", "td") and self._open[-1][0] == tag:  # their end tags are optional
            self.handle_endtag(tag)
        attributes = dict(attrs)
        style = attributes.get("style") or ""
        _, hidden, tiny = self._open[-1]
        hidden |= tag in _UNSEEN or "hidden" in attributes or bool(_HIDING_STYLE.search(style))
        if size := _FONT_SIZE.search(style):
            tiny = bool(_ZERO.match(size[1]))
        if _BREAKS.fullmatch(tag) and not hidden:
            self.pieces.append("\n")
        if tag not in _WITHOUT_END:
            self._open.append((tag, hidden, tiny))
            self._open_tags[tag] += 1

    def handle_endtag(self, tag: str) -> None:
        while self._open_tags[tag]:
            closed, hidden, _ = self._open.pop()
            self._open_tags[closed] -= 1
            if _BREAKS.fullmatch(closed) and not hidden:
                self.pieces.append("\n")
            if closed == tag:
                break

    def handle_data(self, data: str) -> None:
        _, hidden, tiny = self._open[-1]
        if not (hidden or tiny):
            self.pieces.append(data.replace("\n", " "))

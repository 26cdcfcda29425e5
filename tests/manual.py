"""Reads a page of the manual as a list of blocks to run. CONTRIBUTING.md has the conventions."""

import re
from dataclasses import dataclass

from markdown_it import MarkdownIt

REPLACEMENT = re.compile(r"<!-- in tests: (.+?) =>(.*?)-->")
NOT_TESTED = "<!-- not tested: "
TITLE = re.compile(r'title="(.+?)"')
NUMBER = re.compile(r"[-+]?\d[\d.,]*(e[-+]?\d+)?")
# White space depends on the terminal's width, and so do the rules of a table.
LAYOUT = re.compile(r"[\s.,─━│┃-]")


@dataclass
class Block:
    line: int
    language: str
    title: str | None  # the file that it is saved as
    text: str


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    """The page's fenced blocks, as changed by the comments that stand just above them."""
    comments = ""
    for token in tokens(page):
        if token.type == "html_block":
            comments += token.content
            continue
        if token.type == "fence" and NOT_TESTED not in comments:
            yield _block(token, comments)
        comments = ""


def _block(fence, comments):
    line = fence.map[0] + 1
    text = fence.content
    for old, new in REPLACEMENT.findall(comments):
        assert old in text, f"The block at line {line} has no {old!r} to replace."
        text = text.replace(old, new.strip())
    title = TITLE.search(fence.info)
    language = fence.info.partition(" ")[0]
    return Block(line, language, title and title[1], text)


def _words(text):
    return LAYOUT.sub("", NUMBER.sub("", text))


def first_missing(quoted, output):
    """The first passage of a quoted output that the real one lacks, or None.

    Numbers are left out, since training amplifies a processor's rounding.
    """
    rest = _words(output)
    for passage in quoted.split("..."):
        words = _words(passage)
        if words not in rest:
            return passage
        rest = rest[rest.index(words) + len(words) :]
    return None


def links(page):
    """The target of each link and image."""
    for token in tokens(page):
        for child in token.children or ():
            if child.type == "link_open":
                yield child.attrs["href"]
            if child.type == "image":
                yield child.attrs["src"]


def anchors(page):
    """The anchor that GitHub gives each heading."""
    found = tokens(page)
    for index, token in enumerate(found):
        if token.type == "heading_open":
            heading = found[index + 1].content.lower()
            yield re.sub(r"[^\w\- ]", "", heading).replace(" ", "-")

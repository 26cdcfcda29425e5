"""A model of known tails, and a reader of the pages that rg writes."""

import html
import json
import re
from pathlib import Path

import numpy as np
from support import with_singular_values

BLOCKS, SIDE = 9, 40
# The alpha of each type in its first block and in its last.
ALPHAS = {"attn.q": (3.0, 1.8), "attn.v": (4.0, 4.0), "mlp.up": (5.0, 9.0)}


def known_model(steeper=1.0):
    """Each matrix's eigenvalues are the quantiles of a Pareto law."""
    shares = (np.arange(SIDE) + 0.5) / SIDE
    return {
        f"layers.{block}.{kind}.weight": with_singular_values(
            shares ** (-0.5 / (steeper * alpha - 1)), 50, seed=block
        )
        for kind, ends in ALPHAS.items()
        for block, alpha in enumerate(np.linspace(*ends, BLOCKS))
    }


def page_of(folder):
    return Path(folder, "report.html").read_text(encoding="utf-8")


def claims(page):
    """Each finding's sentence, the title of its picture, and all of its text."""
    return [
        [
            html.unescape(re.search(r'class="claim">(.*)</p>', card)[1]),
            html.unescape("".join(re.findall(r'alt="([^"]*)"', card))),
            html.unescape(re.sub(r"<[^>]*>", "", card)),
        ]
        for card in re.findall(r"<article.*?</article>", page, re.DOTALL)
    ]


def viewer_of(page):
    """The table of matrices, and the data that the browser draws their spectra from."""
    found = re.findall(r'<script type="application/json">(.*?)</script>', page)
    blocks = list(map(json.loads, found))
    (place,) = (index for index, block in enumerate(blocks) if "entries" in block)
    return blocks[place - 1], blocks[place]

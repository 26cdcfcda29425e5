"""The contract suite of a rule."""

import rgcore

from .contract import Rule


def check_rule(chosen: rgcore.Component) -> None:
    if not isinstance(chosen.build(), Rule):
        raise AssertionError(f"{chosen} must build a Rule.")

"""Adds card.md to every finished run, and a [card] table to the spec."""

import attrs

import rgcore

RG_API_VERSION = (1, 3)


@attrs.frozen(kw_only=True)
class Card:
    """What the run's card.md says."""

    title: str = rgcore.option("", "The heading; by default the name of the run's folder.")
    digits: int = rgcore.option(2, "Decimal places of alpha.", ge=0, le=10)


@rgcore.hookimpl
def rg_tables() -> dict[str, type]:
    return {"card": Card}


@rgcore.hookimpl
def rg_run_finished(run: "rgcore.Run") -> None:
    # A spec need not have the table, and a recording or an inspection never does.
    card = Card(**run.spec.get("card", {}))
    title = card.title or run.path.name
    lines = [f"# {title}", "", f"This {run.kind} is {run.status}.", ""]

    fits = run.fits
    sound = fits[fits.status == "ok"]
    latest = sound.groupby(["matrix", "spectrum"]).tail(1)
    for fit in latest.itertuples():
        alpha = f"{fit.alpha:.{card.digits}f}"
        lines.append(f"- {fit.matrix}, {fit.spectrum}: alpha is {alpha} at step {fit.step}.")

    run.write_file("card.md", "\n".join(lines) + "\n")

"""Plots one spectrum's exponent and its distance from the null, window by window.

python tools/plot_verdicts.py RUN SPECTRUM OUT.svg
"""

import sys

from matplotlib.figure import Figure

import rgcore

folder, spectrum, out = sys.argv[1:]
run = rgcore.open_run(folder)
verdicts = run.verdicts.query("spectrum == @spectrum")
figure = Figure(figsize=(10, 5), layout="constrained")
columns = figure.subplots(2, verdicts.matrix.nunique(), sharex=True, squeeze=False).T
for (top, bottom), (matrix, rows) in zip(columns, verdicts.groupby("matrix"), strict=True):
    epochs, high = (
        rows.last_step / run.manifest["steps_per_epoch"],
        rows.null_alpha_high.clip(0, 10),
    )
    top.fill_between(epochs, rows.null_alpha_low, high, color="0.85", label="null, 99% range")
    top.plot(epochs, rows.alpha_median, ".-", label="measured")
    top.axhline(2, color="black", linewidth=0.8, linestyle=":")
    top.set_title(f"{matrix} {spectrum}")
    bottom.semilogy(epochs, rows.spectrum_effect, ".-", label="measured")
    bottom.semilogy(epochs, rows.null_effect, "--", color="0.5", label="by chance")
    bottom.set_xlabel("epoch")
for axes, label in zip(columns[0], ("alpha", "mean abs(log ratio) to the null"), strict=True):
    axes.set_ylabel(label)
    axes.legend()
figure.savefig(out, metadata={"Date": None} if out.endswith(".svg") else None)

"""From named matrices to spectra, fits and verdicts, wherever the matrices come from."""

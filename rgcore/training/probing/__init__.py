"""Gives a model to the spectra that need it: live, or rebuilt from a run's captured state."""

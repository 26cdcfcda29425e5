"""Errors, the console and files: what every other layer stands on."""

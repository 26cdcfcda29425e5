"""For applications: the options and the closing output that rg's commands have in common."""

from ..cli.shared import (
    PATH,
    all_option,
    changed_code_option,
    conclude,
    device_option,
    json_option,
    large_option,
    note_non_finite,
    note_report,
    print_summary,
    registry,
    set_option,
    wants_all,
)
from ..plugin.hooks import API_ADDITIONS, API_VERSION

PLUGIN_API = (API_VERSION, API_ADDITIONS)  # what a plugin that is written today asks for

__all__ = [
    "PATH",
    "PLUGIN_API",
    "all_option",
    "changed_code_option",
    "conclude",
    "device_option",
    "json_option",
    "large_option",
    "note_non_finite",
    "note_report",
    "print_summary",
    "registry",
    "set_option",
    "wants_all",
]

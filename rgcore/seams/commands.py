"""For applications: the options and the closing output that rg's commands have in common."""

from ..cli.shared import (
    PATH,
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
)

__all__ = [
    "PATH",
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
]

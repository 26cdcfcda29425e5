"""The rules that come with rg."""

from typing import Any

# By name: a config class, or the rule's own class as ".rules.module:Class".
RULES: dict[str, Any] = {}

"""From TOML to typed, checked settings. Nothing here imports torch."""

"""Where weights come from: a live module, captures, or checkpoints."""

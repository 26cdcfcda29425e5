"""From a spec to trained weights."""

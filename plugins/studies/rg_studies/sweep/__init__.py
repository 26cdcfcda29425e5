"""Many runs from one spec."""

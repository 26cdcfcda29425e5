"""The shipped specs. This file lets importlib find them in any kind of install."""

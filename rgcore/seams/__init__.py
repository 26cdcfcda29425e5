"""What rg's own applications may use of the host, beyond its public API and `rgcore.base`.

Nothing here is promised to third parties: a seam and its users change together.
"""

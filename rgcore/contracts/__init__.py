"""What the host asks of each kind of component, and what it gives to them.

Plugins import these while they are discovered, so none of them imports torch or numpy until one of
its methods needs it.
"""

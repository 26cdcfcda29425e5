"""What rg asks of a file format."""


class Reader:
    """Opens the checkpoints of one format."""

"""What rg asks of a tracker, which shows a run's figures elsewhere as they come."""


class Tracker:
    """Is sent each row of metrics and of fits."""

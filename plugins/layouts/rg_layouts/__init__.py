"""The ways in which models store their weight matrices."""

RG_API_VERSION = (1, 1)

"""Power-law fitters and their uncertainty, and rg fit."""

RG_API_VERSION = (1, 1)

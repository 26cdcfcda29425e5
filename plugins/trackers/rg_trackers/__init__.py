"""TensorBoard and Weights & Biases trackers for rg."""

RG_API_VERSION = (1, 2)

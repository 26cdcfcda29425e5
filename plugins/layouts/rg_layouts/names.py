"""The parts of a tensor's dotted name, such as blocks.0.attn.qkv.weight."""


def owner(name: str) -> str:
    """The name of the layer that holds the tensor: blocks.0.attn.qkv."""
    return name.rpartition(".")[0]


def leaf(name: str) -> str:
    """The tensor's name within its layer: weight."""
    return name.rpartition(".")[2]


def leaf_of_any_framework(name: str) -> str:
    """The leaf, where the parts may also be joined by slashes, as in Keras and Flax."""
    return leaf(name.replace("/", "."))


def sibling(name: str, other_leaf: str) -> str:
    """The name of another tensor of the same layer."""
    return name.removesuffix(leaf(name)) + other_leaf


def part_name(name: str, part: object) -> str:
    """qkv.weight gives qkv.q.weight, and experts.down_proj gives experts.down_proj.3."""
    if name.endswith(".weight"):
        return f"{owner(name)}.{part}.weight"
    return f"{name}.{part}"

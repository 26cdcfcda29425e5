"""What the numbered layers of an `nn.Sequential` tell about each other, in a file.

One layer's outputs are mostly the next one's inputs. Not always: a shuffle of pixels changes their
number, and an `nn.ModuleList` of parallel branches is saved in the same way.
"""

from collections import defaultdict

from rgcore import Tensors

from .common import leaf, owner

Shape = tuple[int, ...]


class Sequences:
    """The shapes of each container's weights, by their layers' numbers."""

    def __init__(self, tensors: Tensors) -> None:
        self._shapes: dict[str, dict[int, Shape]] = defaultdict(dict)
        for name, tensor in tensors.items():
            if leaf(name) in ("weight", "running_mean") and _number(name) is not None:
                self._shapes[_container(name)][int(leaf(owner(name)))] = tensor.shape

    def width_of_next_norm(self, name: str) -> int | None:
        """The number of this layer's outputs, if a norm comes straight after it."""
        shape = self._neighbour(name, [1])
        return shape[0] if len(shape) == 1 and shape[0] > 1 else None

    def output_axes(self, name: str) -> set[int]:
        """Which of its first two axes the layers on either side take for its outputs."""
        own = self._neighbour(name, [0])
        before = self._neighbour(name, [-1, -2, -3])  # past an activation, and pooling or dropout
        after = self._neighbour(name, [1, 2, 3])
        are_branches = own[:2] in (before[:2], after[:2]) or _container(name).endswith("convs")
        if not own or are_branches:
            return set()
        axes = set()
        for axis in (0, 1):
            if before[:1] == (own[1 - axis],):
                axes.add(axis)
            if len(after) == len(own) and after[1] == own[axis]:
                axes.add(axis)
        return axes

    def _neighbour(self, name: str, offsets: list[int]) -> Shape:
        """The first of the layers at those distances that has a weight."""
        number = _number(name)
        if number is not None:
            shapes = self._shapes[_container(name)]
            for offset in offsets:
                if number + offset in shapes:
                    return shapes[number + offset]
        return ()


def _number(name: str) -> int | None:
    layer = leaf(owner(name))
    return int(layer) if layer.isdecimal() and len(layer) < 10 else None


def _container(name: str) -> str:
    return owner(owner(name))

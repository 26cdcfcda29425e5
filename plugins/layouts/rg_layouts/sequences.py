"""What the numbered layers of an `nn.Sequential` tell about each other, in a file.

One layer's outputs are mostly the next one's inputs. Not always: a shuffle of pixels changes their
number, and an `nn.ModuleList` of parallel branches is saved in the same way.
"""

from collections import defaultdict

from rgcore import Tensors

from .common import Shape
from .names import leaf, owner


class Sequences:
    """The shapes of each container's weights, by their layers' numbers."""

    def __init__(self, tensors: Tensors) -> None:
        self._shapes: dict[str, dict[int, Shape]] = defaultdict(dict)
        for name, tensor in tensors.items():
            number = _number(name)
            if number is not None and leaf(name) in ("weight", "running_mean"):
                self._shapes[_container(name)][number] = tensor.shape

    def width_of_next_norm(self, name: str) -> int | None:
        """The number of this layer's outputs, if a norm comes straight after it."""
        shape = self._neighbour(name, [1])
        is_a_norm = len(shape) == 1 and shape[0] > 1  # a PReLU has one weight by default
        return shape[0] if is_a_norm else None

    def output_axes(self, name: str) -> set[int]:
        """Which of its first two axes the layers on either side take for its outputs."""
        own = self._neighbour(name, [0])
        before = self._neighbour(name, [-1, -2, -3])  # past an activation, and pooling or dropout
        after = self._neighbour(name, [1, 2, 3])
        are_branches = own[:2] in (before[:2], after[:2]) or _container(name).endswith("convs")
        if not own or are_branches:
            return set()

        axes = set()
        for output_axis, input_axis in ((0, 1), (1, 0)):
            takes_what_comes_before = before[:1] == (own[input_axis],)
            feeds_what_comes_after = len(after) == len(own) and after[1] == own[output_axis]
            if takes_what_comes_before or feeds_what_comes_after:
                axes.add(output_axis)
        return axes

    def _neighbour(self, name: str, offsets: list[int]) -> Shape:
        """The shape of the first layer at one of these distances that has a weight, or else ()."""
        number = _number(name)
        if number is None:
            return ()
        shapes = self._shapes[_container(name)]
        for offset in offsets:
            if number + offset in shapes:
                return shapes[number + offset]
        return ()


def _number(name: str) -> int | None:
    """The number of the tensor's layer in its container: 3 for features.3.weight."""
    layer = leaf(owner(name))
    if layer.isdecimal() and len(layer) < 10:
        return int(layer)
    return None


def _container(name: str) -> str:
    return owner(owner(name))

"""The state that a model keeps outside its `state_dict()`, such as a counter of its steps.

The spec builds the model again for a resume, so a checkpoint holds only the attributes that have
changed since it was built. They are packed as an optimizer's are, and load without running code.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import attrs
import torch
import xxhash
from torch import Tensor, nn

from rgcore import InputError, Model

from .packing import TAG, Packer
from .unpacking import Unpacker

# What torch itself keeps in every layer. Of that, only the mode can be the model's own doing.
_TORCHS_OWN = vars(nn.Module()).keys() - {"training"}
_MODELS_OWN = {"module", "matrices"}


@attrs.frozen
class _Attribute:
    """One attribute of a layer, or of the `Model` around the layers."""

    owner: Any
    key: str

    def get(self) -> Any:
        return getattr(self.owner, self.key, None)


class ModelAttributes:
    """Saves and restores a model's changed attributes. Make it before the first step."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._parameters = dict(model.module.named_parameters(remove_duplicate=False))
        self._digests_as_built = {}
        for name, attribute in self._attributes():
            _, digest = self._pack(attribute)
            self._digests_as_built[name] = digest

    def state_dict(self) -> dict[str, Any]:
        """Each changed attribute as (packed value, digest). The digest is None if it is lost."""
        changed = {}
        for name, attribute in self._attributes():
            packed, digest = self._pack(attribute)
            if name not in self._digests_as_built and inspect.isroutine(attribute.get()):
                continue  # a function that was attached later is no state
            if digest is None or digest != self._digests_as_built.get(name):
                changed[name] = (packed, digest)
        return changed

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns the names of the attributes that could not be brought back as they were."""
        owners = self._owners()
        lost = []
        for name, (packed, digest) in state.items():
            path, _, key = name.rpartition(".")
            if digest is None or path not in owners:
                lost.append(name)
                continue

            attribute = _Attribute(owners[path], key)
            unpacker = Unpacker(self._parameters, packages=set(), objects={})
            with torch.no_grad(), contextlib.suppress(InputError):  # the digest then differs
                setattr(attribute.owner, key, unpacker.unpack(packed, attribute.get()))
            _, restored_digest = self._pack(attribute)
            if restored_digest != digest:
                lost.append(name)
        return lost

    def _owners(self) -> dict[str, Any]:
        """The `Model` and each of its layers, by dotted path."""
        layers = self._model.module.named_modules(prefix="model.module")
        return {"model": self._model, **dict(layers)}

    def _attributes(self) -> Iterator[tuple[str, _Attribute]]:
        for path, owner in self._owners().items():
            if isinstance(owner, nn.Module):
                keys = vars(owner).keys() - _TORCHS_OWN
                keys |= owner._non_persistent_buffers_set  # which state_dict() leaves out
            else:
                keys = vars(owner).keys() - _MODELS_OWN
            for key in sorted(keys):
                attribute = _Attribute(owner, key)
                if not isinstance(attribute.get(), nn.Module):  # which is among the owners
                    yield f"{path}.{key}", attribute

    def _pack(self, attribute: _Attribute) -> tuple[Any, str | None]:
        """The packed value and its digest, or two Nones if no checkpoint can hold it."""
        value = attribute.get()
        if type(value) in (bool, int, float, str, type(None)):  # as nearly all are
            return value, repr(value)

        digest = xxhash.xxh3_128()
        try:
            packed = Packer(self._parameters).pack(value)
            _add_to_digest(digest, packed)
        except (TypeError, RuntimeError):  # the second includes too deep a nesting
            return None, None
        return packed, digest.hexdigest()


def _add_to_digest(digest: Any, packed: Any) -> None:
    """Hash a packed value. Raises TypeError for what a checkpoint cannot hold."""
    if isinstance(packed, Tensor):
        if type(packed) not in (Tensor, nn.Parameter):
            raise TypeError("a subclass of Tensor needs code to load")
        tensor = packed.detach().cpu()
        if tensor.layout != torch.strided:
            tensor = tensor.to_sparse_coo().coalesce().values()
        digest.update(repr((tensor.shape, tensor.dtype)).encode())
        digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    elif isinstance(packed, dict):
        if packed.get(TAG) == "lost":
            raise TypeError("an iterator does not tell where it is")
        _add_to_digest(digest, list(packed.items()))
    elif isinstance(packed, list | tuple):
        digest.update(f"{len(packed)} items".encode())
        for item in packed:
            _add_to_digest(digest, item)
    else:
        digest.update(repr(packed).encode())

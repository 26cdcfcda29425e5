"""MNIST, and the three-layer perceptron of the pilot."""

from pathlib import Path
from typing import Literal

import attrs

import rgcore
from rgcore import option

RG_API_VERSION = (1, 1)


@attrs.frozen(kw_only=True)
class Mnist:
    """Handwritten digits, by LeCun, Cortes and Burges; or any other folder of IDX files."""

    path: Path | None = option(None, "A folder of IDX files, gzipped or not; by default our copy.")
    validation: int | None = option(
        None, "Training images held out; by default a twelfth, which is 5,000 of MNIST.", ge=1
    )
    labels: Literal["real", "random"] | None = option(
        None, "As a control, train on fixed random labels. Validation and test keep the real ones."
    )

    def build(self) -> rgcore.Dataset:
        from .dataset import IdxDataset

        folder = self.path or Path(__file__).with_name("data")
        return IdxDataset(folder, self.validation, random_labels=self.labels == "random")


@attrs.frozen(kw_only=True)
class Mlp3:
    """Three linear layers, fc1 to fc3, with ReLU or tanh between them."""

    hidden: tuple[int, int] = option((512, 512), "Widths of the hidden layers.", ge=1, le=2**15)
    activation: Literal["relu", "tanh"] | None = option(
        None, "By default ReLU. tanh has no kinks, so the Hessian holds all of its curvature."
    )

    def build(self, data: rgcore.DataInfo) -> rgcore.Model:
        from .model import build

        return build(data, self.hidden, self.activation or "relu")


@rgcore.hookimpl
def rg_datasets() -> dict[str, type]:
    return {"mnist": Mnist}


@rgcore.hookimpl
def rg_models() -> dict[str, type]:
    return {"mlp3": Mlp3}

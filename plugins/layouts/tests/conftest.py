import json

import pytest
import torch
from safetensors.torch import save_file

import rgcore


class Rows:
    """An inspection's rows, to be held against the matrices that they should be."""

    def __init__(self, weights, **options):
        self.run = rgcore.inspect(weights, nulls=[], metrics=[], **options)
        self.fits = self.run.fits.set_index("matrix")
        self.names = list(self.fits.index)
        self.skipped = dict(zip(self.run.skipped.tensor, self.run.skipped.reason, strict=True))

    def values(self, name):
        return torch.tensor(self.run.spectrum(name)).flip(0)

    @staticmethod
    def agree(values, matrix):
        """With a float64 SVD, to float32's precision. What a row lacks must be rounding."""
        right = torch.linalg.svdvals(matrix.detach().double().flatten(1))
        if len(values) > len(right):
            return False
        kept, lacking = right[: len(values)], right[len(values) :]
        rounding = max(1e-5, torch.finfo(matrix.dtype).eps / 2)
        close = ((values.sqrt() - kept).abs() < 1e-5 * right[0]).all()
        return bool(close and (lacking < rounding * right[0]).all())

    def are(self, matrices):
        assert sorted(self.names) == sorted(matrices), self.skipped
        for name, matrix in matrices.items():
            assert self.fits["shape"][name] == "x".join(map(str, matrix.shape)), name
            assert self.agree(self.values(name), matrix), name
        return self


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def rows():
    return Rows


@pytest.fixture
def saved(tmp_path_factory):
    """A folder with these tensors, and a JSON file for each keyword."""

    def save(tensors, **configs):
        folder = tmp_path_factory.mktemp("model")
        save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
        for name, config in configs.items():
            (folder / f"{name}.json").write_text(json.dumps(config))
        return folder

    return save

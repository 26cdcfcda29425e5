"""The perceptron and its initialisation."""

from collections import OrderedDict

from torch import nn

from rgcore import DataInfo, InputError, MatrixInfo, Model
from rgcore.kernels import Linear


def build(data: DataInfo, hidden: tuple[int, int]) -> Model:
    """Make the perceptron, with He's initialisation before each ReLU and Glorot's in the head."""
    if data.kind != "features":
        raise InputError(f"mlp3 classifies vectors, and this data set holds {data.kind}.")

    fc1 = Linear(data.input_size, hidden[0])
    fc2 = Linear(hidden[0], hidden[1])
    fc3 = Linear(hidden[1], data.classes)
    nn.init.kaiming_uniform_(fc1.weight, nonlinearity="relu")
    nn.init.kaiming_uniform_(fc2.weight, nonlinearity="relu")
    nn.init.xavier_uniform_(fc3.weight)
    for layer in (fc1, fc2, fc3):
        nn.init.zeros_(layer.bias)

    layers = OrderedDict(fc1=fc1, relu1=nn.ReLU(), fc2=fc2, relu2=nn.ReLU(), fc3=fc3)
    matrices = {
        "fc1.weight": MatrixInfo("hidden", "fc1"),
        "fc2.weight": MatrixInfo("hidden", "fc2"),
        "fc3.weight": MatrixInfo("head", "fc3"),
    }
    return Model(nn.Sequential(layers), matrices)

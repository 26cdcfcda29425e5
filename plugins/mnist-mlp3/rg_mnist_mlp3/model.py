"""The perceptron and its initialisation."""

from collections import OrderedDict

from torch import nn

from rgcore import DataInfo, InputError, MatrixInfo, Model
from rgcore.kernels import Linear

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh}


def build(data: DataInfo, hidden: tuple[int, int], activation: str) -> Model:
    """Make the perceptron, with He's initialisation before a ReLU and Glorot's elsewhere."""
    if data.kind != "features":
        raise InputError(f"mlp3 classifies vectors, and this data set holds {data.kind}.")

    fc1 = Linear(data.input_size, hidden[0])
    fc2 = Linear(hidden[0], hidden[1])
    fc3 = Linear(hidden[1], data.classes)
    for layer in (fc1, fc2):
        if activation == "relu":
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
        else:
            nn.init.xavier_uniform_(layer.weight)
    nn.init.xavier_uniform_(fc3.weight)
    for layer in (fc1, fc2, fc3):
        nn.init.zeros_(layer.bias)

    layers: OrderedDict[str, nn.Module] = OrderedDict()
    if not data.is_flat:
        layers["flatten"] = nn.Flatten()
    layers["fc1"] = fc1
    layers[f"{activation}1"] = ACTIVATIONS[activation]()
    layers["fc2"] = fc2
    layers[f"{activation}2"] = ACTIVATIONS[activation]()
    layers["fc3"] = fc3
    matrices = {
        "fc1.weight": MatrixInfo("hidden", "fc1"),
        "fc2.weight": MatrixInfo("hidden", "fc2"),
        "fc3.weight": MatrixInfo("head", "fc3"),
    }
    return Model(nn.Sequential(layers), matrices)

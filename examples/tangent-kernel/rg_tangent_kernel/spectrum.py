"""The maths of tangent-kernel."""

import torch

from rgcore import ModelSpectrum, Probe

ROWS = 128  # of the Jacobian: examples, or predicted tokens


class TangentKernel(ModelSpectrum):
    """Eigenvalues of J J^T, where J is the Jacobian of each prediction's largest logit."""

    def measure(self, probe: Probe, matrix: str) -> torch.Tensor:
        parameters = list(probe.parameters(matrix).values())
        rows = []
        for part in probe.parts(examples=ROWS, at_once=1):
            _, outputs = part.loss_and_outputs()
            for logit in outputs[0].amax(-1).flatten()[: ROWS - len(rows)]:
                slopes = torch.autograd.grad(logit, parameters, retain_graph=True)
                rows.append(torch.cat([slope.flatten() for slope in slopes]))
        jacobian = torch.stack(rows)  # [rows, parameters]
        return torch.linalg.svdvals(jacobian.double()) ** 2

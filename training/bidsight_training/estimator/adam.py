"""Adam with a normal prior on each parameter.

It calls PyTorch's functional form, since the optimiser classes take seconds to import a compiler.
"""

from math import inf

import torch
from torch import nn
from torch.optim.adam import adam


class Adam:
    """`priors` holds standard deviations by a part of the name, and `evidence` counts the rows."""

    def __init__(self, network: nn.Module, evidence: float, priors: dict[str, float]) -> None:
        self._parameters = list(network.parameters())
        spreads = [
            next((priors[part] for part in priors if part in name), inf)
            for name, _ in network.named_parameters()
        ]
        self._decays = [1 / (evidence * spread**2) for spread in spreads]
        self._means, self._squares = (list(map(torch.zeros_like, self._parameters)) for _ in "ms")
        self._steps = [parameter.new_zeros(()) for parameter in self._parameters]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Move along the gradients, and clear them."""
        gradients = []
        for parameter, decay in zip(self._parameters, self._decays, strict=True):
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(gradient.add_(parameter, alpha=decay))
            parameter.grad = None
        adam(
            [*self._parameters], gradients, self._means, self._squares, [], self._steps,
            lr=rate, beta1=0.9, beta2=0.99, eps=1e-8, fused=True,
            weight_decay=0, amsgrad=False, maximize=False,
        )  # fmt: skip

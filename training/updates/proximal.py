"""The proximal term of FedProx (Li et al., MLSys 2020), and of Ditto (Li et al., ICML 2021)."""

from fedpareto.core.settings.values import NotNegative
from fedpareto.core.tensors import Tensor

from .base import Correction, LocalUpdate, UpdateContext


class Proximal(LocalUpdate):
    """Adds μ/2 ‖y − x‖² to the loss, which draws the client's model y toward the global one, x.

    FedProx does so on its copy of x. Ditto does so on the personal model, with its lambda for μ.
    """

    mu: NotNegative = 0.01

    def correction(self, states: Tensor, context: UpdateContext) -> Correction:
        return Correction(pull=self.mu)

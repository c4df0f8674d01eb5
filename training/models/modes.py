"""Which parts of a model stay in evaluation mode while the rest of it trains."""

from torch import nn

from fedpareto.core.torch_private import keeps_statistics


def kept_in_eval(model: nn.Module) -> list[nn.Module]:
    """List the submodules that the user has put in `eval()`.

    A model that is in `eval()` as a whole, as a loaded one is, trains. Only its frozen
    normalisation layers stay as they are.
    """
    resting = [module for module in model.modules() if not getattr(module, "training", False)]
    if model.training:
        return resting
    return [
        module
        for module in resting
        if keeps_statistics(module)
        and {parameter.requires_grad for parameter in module.parameters()} == {False}
    ]


def set_mode(model: nn.Module, resting: list[nn.Module], *, training: bool) -> None:
    """Switch a model to training or evaluation, and leave the `resting` parts in evaluation."""
    model.train(training)
    for module in resting:
        module.training = False

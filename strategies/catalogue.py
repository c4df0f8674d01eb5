"""The strategy behind each `strategy.name`."""

from fedpareto.core.settings import Experiment

from .ditto import Ditto, FedAvg, Local
from .fair import FedMGDAPlus, QFedAvg, Term
from .fmgda import FMGDA, FSMGDA, MGDA, SMGDA
from .runtime.adapter import RoundStrategy

_KINDS = (FMGDA, FSMGDA, MGDA, SMGDA, Ditto, FedAvg, Local, Term, QFedAvg, FedMGDAPlus)


def strategy_for(experiment: Experiment) -> RoundStrategy:
    return next(kind for kind in _KINDS if kind.name == experiment.strategy.name)(experiment)

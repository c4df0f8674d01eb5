"""The tables of strategies, rules and aggregators, by the names that an experiment uses."""

from fedpareto.core.registry import register
from fedpareto.training.registry import UPDATES

STRATEGIES = {
    "fsmgda": "strategies.fmgda:FSMGDA",
    "fmgda": "strategies.fmgda:FMGDA",
    "mgda": "strategies.mgda:MGDA",
    "smgda": "strategies.mgda:SMGDA",
    "ditto": "strategies.ditto:Ditto",
    "fedavg": "strategies.ditto:FedAvg",
    "local": "strategies.ditto:Local",
    "term": "strategies.fair:Term",
    "qffl": "strategies.fair:QFedAvg",
    "fedmgda+": "strategies.fair:FedMGDAPlus",
}


RULES = {
    "min-norm": "strategies.rules.minnorm:MinNormRule",
    "nash": "strategies.rules.fairgrad:Nash",
    "fairgrad": "strategies.rules.fairgrad:FairGrad",
    "linear": "strategies.rules.scalarising:Linear",
    "chebyshev": "strategies.rules.chebyshev:Chebyshev",
    "wc-mgda": "strategies.rules.chebyshev:WCMGDA",
    "epsilon-constraint": "strategies.rules.constrained:EpsilonConstraint",
    "lexicographic": "strategies.rules.constrained:Lexicographic",
    "global-criterion": "strategies.rules.scalarising:GlobalCriterion",
    "utility": "strategies.rules.scalarising:Utility",
    "upgrad": "strategies.rules.torchjd:UPGrad",
    "cagrad": "strategies.rules.torchjd:CAGrad",
    "pcgrad": "strategies.rules.torchjd:PCGrad",
    "imtl-g": "strategies.rules.torchjd:IMTLG",
    "aligned-mtl": "strategies.rules.torchjd:AlignedMTL",
}


AGGREGATORS = {
    "mean": "strategies.aggregators.mean:Mean",
    "median": "strategies.aggregators.robust:Median",
    "trimmed-mean": "strategies.aggregators.robust:TrimmedMean",
    "clip": "strategies.aggregators.robust:Clip",
    "krum": "strategies.aggregators.robust:Krum",
    "multi-krum": "strategies.aggregators.robust:MultiKrum",
    "k-norm": "strategies.aggregators.robust:KNorm",
    "k-loss": "strategies.aggregators.robust:KLoss",
}

_WITH_UPDATES = dict.fromkeys(UPDATES, "strategies.with_update:FedAvgWithUpdate")

register("strategy", STRATEGIES | _WITH_UPDATES)
register(
    "fitting",
    {
        "additive": "strategies.additive.algorithm:AdditiveFit",
        "analysis": "strategies.analysis:Analysis",
    },
)
register("rule", RULES, users_own="strategies.rules.own:OwnRule")
register("aggregator", AGGREGATORS, users_own="strategies.aggregators.own:OwnAggregator")

"""Made-up studies with known effects, and statsmodels' fit of their pooled rows."""

import numpy as np
import pandas as pd
import statsmodels.api as sm

import fedpareto
from tests.wards import saved

TERMS = ["age", "dose", "ward=b", "ward=c"]
OBJECTIVES = {
    "sick": "binary",
    "days": "regression",
    "died": {"kind": "survival", "column": "time", "event": "died"},
}


def clinic(count, seed):
    """Each patient has two visits. Times are whole numbers, so many are tied."""
    rng = np.random.default_rng(seed)
    age, dose = rng.normal(60 + 3 * seed, 10, count).round(1), rng.gamma(4, 1, count).round(2)
    ward = rng.choice(list("abc"), count)
    luck = rng.normal(size=count // 2).repeat(2)
    risk = 0.05 * (age - 60) - 0.2 * (dose - 4) + 0.6 * (ward == "c") + 0.3 * seed + 0.5 * luck
    event, end = rng.exponential(20 * np.exp(-risk)), rng.uniform(1, 40, count)
    return pd.DataFrame(
        {
            "patient": [f"{seed}-{row // 2}" for row in range(count)],
            "age": np.where(rng.random(count) < 0.05, np.nan, age),
            "dose": dose,
            "ward": ward,
            "sick": (rng.logistic(size=count) < risk - 1).astype(int),
            "days": (8 + 2 * risk + rng.normal(0, 2, count)).round(2),
            "time": np.ceil(np.minimum(event, end)),
            "died": (event < end).astype(int),
        }
    )


def clinics(count=200, names="abcd"):
    return {name: clinic(count, seed) for seed, name in enumerate(names)}


def analysis(sites, data=(), by=None, **settings):
    files = {name: saved(table, f"{name}.csv") for name, table in sites.items()}
    categories = {"ward": list("abc"), "sick": [0, 1]}
    table = {"features": ["age", "dose", "ward"], "categories": categories, "files": files}
    return fedpareto.Experiment(
        data={"source": "table", **table, **dict(data)},
        analysis={"by": by} if by else {},
        **{"objectives": OBJECTIVES} | settings,
    )


def pooled_fit(sites, terms, label, measure, *, time=None, group=None):
    """Return a row of estimate, low, high and p for each term, and the number of rows."""
    rows = pd.concat([table.assign(site=name) for name, table in sites.items()], ignore_index=True)
    columns = list(dict.fromkeys(term.partition("=")[0] for term in terms))
    rows = rows.dropna(subset=[*columns, label, *filter(None, [time])])
    x = np.column_stack(
        [
            rows[column].astype(str) == value if value else rows[column]
            for column, _, value in (term.partition("=") for term in terms)
        ]
    ).astype(float)
    people = pd.factorize(rows[group])[0] if group else None
    if time:
        model = sm.PHReg(
            rows[time].values, x, rows[label].values, strata=rows.site.values, ties="efron"
        )
        fit = model.fit(groups=people, tol=1e-12)
    else:
        design = np.column_stack([x, pd.get_dummies(rows.site)]).astype(float)
        robust = {"cov_type": "cluster", "cov_kwds": {"groups": people}} if group else {}
        if measure == "odds ratio":
            fit = sm.Logit(rows[label].values.astype(float), design).fit(
                disp=0, tol=1e-12, **robust
            )
        else:
            fit = sm.OLS(rows[label].values, design).fit(**robust)
    ends = np.column_stack([fit.params, fit.conf_int()])
    ends = ends if measure == "difference" else np.exp(ends)
    return np.column_stack([ends, fit.pvalues])[: len(terms)], len(rows)


def effects_of(run, label):
    found = pd.read_csv(run.path / "effects.csv").query("objective == @label")
    return found, found[["estimate", "low", "high", "p"]].to_numpy()

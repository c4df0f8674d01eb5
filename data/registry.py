"""The table of data sources, by the names that an experiment uses."""

from fedpareto.core.registry import SourceEntry, register_sources

DEALT = "partition sizes classes_per_client alpha min_rows"


TABULAR = (
    "features categorical standardize test_fraction folds split fold_punctuation ranges categories "
    "known_in_advance"
)


SOURCES = {
    "multi-digits": SourceEntry("data.sources.digits:multi_digits", DEALT),
    "digit-grid": SourceEntry("data.sources.digits:digit_grid", DEALT),
    "mnist": SourceEntry("data.sources.mnist:mnist", f"{DEALT} test_fraction"),
    "multi-mnist": SourceEntry("data.sources.mnist:multi_mnist", DEALT),
    "fashion-mnist": SourceEntry("data.sources.mnist:fashion_mnist", DEALT),
    "river-flow": SourceEntry("data.sources.river_flow:river_flow", DEALT),
    "heart-disease": SourceEntry("data.sources.heart_disease:HeartDisease", TABULAR),
    "celeba": SourceEntry("data.sources.celeba:celeba", f"{DEALT} test_fraction path"),
    "leaf": SourceEntry("data.sources.leaf:Leaf", "path test_fraction"),
    "table": SourceEntry(
        "data.sources.table:OwnTables",
        f"{TABULAR} path files split_by group decimal missing encoding sheet hidden_rows optional",
    ),
    "python": SourceEntry(
        "data.sources.datasets:OwnDatasets",
        "factory collate public_examples split ranges categories",
    ),
    "fonseca-fleming": SourceEntry("data.sources.synthetic:FonsecaFleming"),
    "point-estimation": SourceEntry(
        "data.sources.synthetic:PointEstimation", "samples dimensions sigma tau tau_corrupt"
    ),
}

register_sources(SOURCES)

"""Short ways to write settings, spelt out before validation."""

from collections.abc import Callable, Iterable, Mapping, Sized
from pathlib import PurePath
from typing import Any

from fedpareto.core import registry
from fedpareto.core.spelling import normalized_name

_DATASET_KEYS = (
    "collate",
    "validation_fraction",
    "split",
    "min_count",
    "assignment",
    "ranges",
    "categories",
)
_HEART_FEATURES = "age sex cp trestbps chol fbs restecg thalach exang oldpeak"
_SOURCE_DEFAULTS: dict[str, dict[str, Any]] = {
    "table": {"data": {"min_count": 5}},
    "heart-disease": {
        "data": {
            "min_count": 5,
            "clients": ["cleveland", "hungarian", "switzerland", "va"],
            "features": _HEART_FEATURES.split(),
        },
        "objectives": {"disease": "binary", "thal": "multiclass", "ca": "regression"},
    },
    "celeba": {"model": {"name": "resnet18"}},
    "fonseca-fleming": {
        "rounds": 500,
        "data": {"clients": 2},
        "model": {"name": "point"},
        "local": {"steps": 1},
    },
    "point-estimation": {"model": {"name": "point"}},
}
_ADDITIVE_DEFAULTS = {"rounds": 64, "local": {"steps": 1}}


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lay changes over settings, table by table. A key's own value is replaced whole."""
    merged = dict(base)
    for key, value in changes.items():
        old = merged.get(key)
        both_tables = isinstance(old, dict) and isinstance(value, dict)
        merged[key] = {**merged[key], **value} if both_tables else value
    return merged


def expand(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turn Python objects into tables, and add the defaults of the source and of the model."""
    full: dict[str, Any] = _plain(settings)
    if full.get("analysis") is not None:
        full = merge(_analysis_defaults(full), full)
    if callable(model := full.get("model")):
        full["model"] = model = {"factory": model}
    if isinstance(model, dict) and _is_module(model.get("factory")):
        model["factory"] = _copier(
            model["factory"], share_frozen=model.get("frozen", "sent") != "sent"
        )
    if isinstance(data := full.get("data"), dict):
        data = _with_datasets(data)
        if data.get("factory") is not None:
            full["data"] = data = {"source": "python", **data}
        defaults = _SOURCE_DEFAULTS.get(str(data.get("source")), {})
        replaced = {key: full[key] for key in ("objectives", "model") if key in full}
        full = merge(defaults, full) | replaced
        full["data"] = _with_declared_categories(full["data"])
        if full["data"].get("folds"):  # the folds test every row, so none need be held out
            full["data"] = {"test_fraction": 0.0, **full["data"]}
    if isinstance(model, dict) and model.get("name") == "additive" and "factory" not in model:
        full = merge(_ADDITIVE_DEFAULTS, full)
    if isinstance(objectives := full.get("objectives"), dict):
        full["objectives"] = {name: _objective(value) for name, value in objectives.items()}
    return full


def _analysis_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """An exact fit ends once it has settled. One with noise divides its budget among its rounds."""
    privacy = settings.get("privacy")
    has_noise = isinstance(privacy, dict) and privacy.get("epsilon") is not None
    rounds = 8 if has_noise else 11
    return {"rounds": rounds, "model": {"name": "additive"}, "data": {"test_fraction": 0.0}}


def _is_module(value: Any) -> bool:
    return hasattr(value, "state_dict") and not isinstance(value, type)


def _copier(module: Any, *, share_frozen: bool) -> Callable[..., Any]:
    """Return a factory of copies, so that the caller's module stays as it is."""
    copy_of = registry.find("model", "copy")
    return lambda *_: copy_of(module, share_frozen=share_frozen)


def _with_datasets(data: dict[str, Any]) -> dict[str, Any]:
    """Datasets by client become a factory. The keys that apply to them may stand beside them."""
    keys = {k: v for k, v in data.items() if k in _DATASET_KEYS and not _is_dataset(v)}
    if "public_examples" in data:
        examples = data["public_examples"]
        keys["public_examples"] = (lambda: examples) if _is_dataset(examples) else examples
    sets = {name: value for name, value in data.items() if name not in keys}
    given = [value for value in sets.values() if not isinstance(value, list) or value]
    if given and all(map(_is_dataset, given)):
        return {"clients": list(sets), "factory": sets.__getitem__, **keys}
    return data | keys


def _with_declared_categories(data: dict[str, Any]) -> dict[str, Any]:
    """A feature whose categories are declared is categorical."""
    features, declared = data.get("features"), data.get("categories")
    listed = data.get("categorical", [])
    if not (isinstance(features, list) and isinstance(declared, dict) and isinstance(listed, list)):
        return data
    more = set(map(normalized_name, map(str, declared))) - set(
        map(normalized_name, map(str, listed))
    )
    added = [name for name in features if normalized_name(str(name)) in more]
    return data | {"categorical": listed + added} if added else data


def _objective(value: Any) -> Any:
    if isinstance(value, str) and ":" not in value:
        return {"kind": value}
    return value if isinstance(value, dict) else {"factory": value}


def _is_dataset(value: Any) -> bool:
    """Tell a dataset, or a pair of a training and a test set, from a setting's value."""
    if isinstance(value, list):
        return bool(value) and not isinstance(value[0], str | int | float)
    return isinstance(value, Sized | Iterable) and not isinstance(value, str | dict)


def _plain(value: Any, depth: int = 3) -> Any:
    """Accept paths, tuples and numpy's numbers where the file format has only plain values."""
    if isinstance(value, PurePath):
        return str(value)
    if depth and isinstance(value, Mapping):
        return {key: _plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, tuple):
        return list(value)
    return value.item() if getattr(value, "shape", None) == () else value

"""One file for each kind of objective. `objectives/registry.py` names them."""

from fedpareto.core import registry
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.objectives.registry import LABEL_KINDS

from .base import ObjectiveKind
from .label import Content, LabelKind

__all__ = [
    "Content",
    "LabelKind",
    "ObjectiveKind",
    "classifier_spec",
    "has_labels",
    "kind_drafted_for",
    "kind_of",
    "label_kind_named",
    "label_kind_of",
]


def kind_of(spec: ObjectiveSpec) -> ObjectiveKind:
    """Return the kind of any objective."""
    kind: ObjectiveKind = registry.find("objective", spec.kind)(spec)
    return kind


def has_labels(spec: ObjectiveSpec) -> bool:
    """Whether the objective has one label for each row, and so a `LabelKind`."""
    return spec.kind in LABEL_KINDS


def label_kind_of(spec: ObjectiveSpec) -> LabelKind:
    """Return the kind of an objective that has labels."""
    return label_kind_named(spec.kind)(spec)


def label_kind_named(name: str) -> type[LabelKind]:
    kind: type[LabelKind] = registry.find("label", name)
    return kind


def kind_drafted_for(content: Content) -> str:
    """Name the kind that a draft gives to a column with this content."""
    return next(name for name in LABEL_KINDS if content in label_kind_named(name).drafted_for)


def classifier_spec(name: str, classes: list[str]) -> ObjectiveSpec:
    """Describe an objective that tells these classes apart: binary if they are two."""
    if len(classes) == 2:
        return ObjectiveSpec(name=name, kind="binary", outputs=1, classes=classes)
    return ObjectiveSpec(name=name, kind="multiclass", outputs=len(classes), classes=classes)

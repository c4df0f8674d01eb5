"""The base of everything that is sent or stored as JSON."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Immutable, validated data. Unknown fields are skipped, so a later release may add some."""

    model_config = ConfigDict(
        frozen=True,
        arbitrary_types_allowed=True,
        ser_json_inf_nan="constants",
        validate_by_name=True,
        serialize_by_alias=True,
    )

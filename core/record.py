"""The base of everything that is sent or stored as JSON."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Immutable, validated data. An unknown field is an error."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        arbitrary_types_allowed=True,
        ser_json_inf_nan="constants",
    )

"""A node that holds its own data. Only its own config says what is read and what may leave."""

from typing import Self

from flwr.app import UserConfig
from pydantic import ValidationError

from fl_app.configuration import names
from fl_app.errors import UserError
from fl_app.settings import Data, Frozen, Settings

_LISTS = ("attributes", "columns", "drop")


class Site(Frozen):
    name: str
    data: Data
    allow_unmasked: bool = False

    @classmethod
    def from_config(cls, config: UserConfig, node_id: int) -> Self:
        """From a SuperNode's `--node-config`, whose keys are those of `data.*` and our fields."""
        values = {key.replace("-", "_"): value for key, value in config.items()}
        values["path"] = values.pop("data_path", "")
        if not values["path"]:
            raise UserError("This node has no data-path in its node config.")
        data = {
            key: names(str(values.pop(key))) if key in _LISTS else values.pop(key)
            for key in Data.model_fields
            if key in values
        }
        try:
            return cls.model_validate({"name": f"node {node_id}", **values, "data": data})
        except ValidationError as error:
            raise UserError(f"This node's config is wrong: {error}") from None

    def apply(self, settings: Settings) -> Settings:
        """The run's settings for this site's file. The server may only narrow what is used."""
        asked, own = settings.data, self.data
        attributes = own.attributes or asked.attributes
        data = own.but(classes=asked.classes, attributes=attributes, drop=own.drop + asked.drop)
        return settings.but(data=data)

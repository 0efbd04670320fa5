"""What a checkpoint or an export holds besides arrays, and the version of that format."""

import json
from dataclasses import dataclass, field

from pydantic import BaseModel

from spnet_jax.config import Config, DataConfig
from spnet_jax.errors import UserError
from spnet_jax.weights import Weights

FORMAT_VERSION = 2


class NewerFormatError(UserError):
    """Kept apart from damage, which a reader may step over."""


class Info(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    config: Config
    classes: tuple[str, ...]
    colors: tuple[tuple[int, int, int], ...]
    data_fingerprint: str | None = None
    holdout_edge: str | None = None
    checksums: dict[str, int] = {}

    @classmethod
    def parse(cls, text: str, source: object) -> "Info":
        content = json.loads(text)
        if (version := content["format_version"]) > FORMAT_VERSION:
            raise NewerFormatError(
                f"{source} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade spnet-jax."
            )
        # Version 2 only adds keys, whose defaults are what version 1 did.
        return cls.model_validate(content | {"format_version": FORMAT_VERSION})

    def holdout_edge_for(self, data: DataConfig) -> str | None:
        """This run's edge, unless `data` asks for another held-out share."""
        own = self.config.data
        return self.holdout_edge if (own.holdout, own.holdout_seed) == (data.holdout, data.holdout_seed) else None


@dataclass(frozen=True)
class Snapshot:
    info: Info
    weights: Weights
    average: Weights = field(default_factory=dict)
    optimizer: Weights = field(default_factory=dict)

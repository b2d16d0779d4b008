"""The [data] section. Which data to train on is `training.dataset_path`."""

from dataclasses import dataclass

from torchtitan_like.config.keys import key
from torchtitan_like.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Data:
    """How data is read."""

    text_field: str | None = key(
        None, "Field or column with the text, in JSON, CSV and Parquet. Default: text."
    )
    mixture: tuple[str, ...] = key(
        (), "Several datasets to draw from, in place of training.dataset_path and named as there."
    )
    mixture_weights: tuple[float, ...] = key(
        (), "Each dataset's share of the samples, in any unit. Default: equal shares."
    )
    holdout_fraction: float = key(
        0.01,
        "Share of the data, from its end, that is kept for validation and never trained on.",
        at_least=0,
        below=1,
    )
    cache_folder: str | None = key(
        None, "Where tokenized text is kept. Default: torchtitan_like in the user's cache folder."
    )

    def __post_init__(self) -> None:
        weights = self.mixture_weights
        if weights and len(weights) != len(self.mixture):
            raise UserError(
                f"data.mixture_weights has {len(weights)} weights, but data.mixture has "
                f"{len(self.mixture)} datasets. Give one for each."
            )
        if any(weight <= 0 for weight in weights):
            raise UserError(
                f"data.mixture_weights has {min(weights)}, but each must be above 0. To leave a "
                "dataset out, remove it from data.mixture."
            )
        if "" in self.mixture:
            raise UserError("data.mixture has an empty path. Remove it.")

"""The [data] section. Which data to train on is `training.dataset_path`."""

from dataclasses import dataclass

from torchtitan_like.config.keys import key


@dataclass(frozen=True, kw_only=True)
class Data:
    """How data is read."""

    text_field: str | None = key(
        None, "Field or column with the text, in JSON, CSV and Parquet. Default: text."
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

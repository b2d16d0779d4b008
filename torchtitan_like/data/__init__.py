"""From a user's files to batches of tokens.

A training step goes through `loader`, `order` and `tokens`. The rest runs once, at the start:
`corpus` opens the datasets, and `prepare` turns the text that `readers` give it into a `store`.
Nothing here talks to another rank, and torch is imported only when the first batch is made.
"""

from torchtitan_like.data.corpus import open_corpus, open_validation
from torchtitan_like.data.loader import IGNORE, Batch, Corpus, HeldOut
from torchtitan_like.data.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "IGNORE",
    "Batch",
    "Corpus",
    "HeldOut",
    "Tokenizer",
    "load_tokenizer",
    "open_corpus",
    "open_validation",
]

"""The base of our passes over Inductor's graphs."""

import inspect
from dataclasses import dataclass

from torch._inductor import custom_graph_pass


@dataclass(frozen=True)
class CachedPass(custom_graph_pass.CustomGraphPass):
    """A pass with no state. As a dataclass, it equals every other instance of its class.

    Blocks share a compilation only if their options are equal. Otherwise each pipeline stage of a
    rank would compile anew, until torch's limit on recompiling ended the run.
    """

    def uuid(self) -> bytes:
        """Return a hash of the pass's source. Without one, Inductor caches no graph."""
        return custom_graph_pass.get_hash_for_files((inspect.getfile(type(self)),))

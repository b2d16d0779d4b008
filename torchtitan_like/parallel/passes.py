"""The base of our passes over Inductor's graphs."""

import inspect

from torch._inductor import custom_graph_pass


class CachedPass(custom_graph_pass.CustomGraphPass):
    def uuid(self) -> bytes:
        """Name the pass's source in the keys of Inductor's cache, which needs that."""
        return custom_graph_pass.get_hash_for_files((inspect.getfile(type(self)),))

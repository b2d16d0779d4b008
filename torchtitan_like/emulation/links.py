"""How long a collective takes on a cluster's links. It needs no torch, so the planner shares it.

A size is always that of the whole tensor: an all-gather's result, a reduce-scatter's input, or
what is all-reduced or sent. Its "bus bytes", as in nccl-tests, are those on one rank's link.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

MIB = 2**20
MEASURED_OPS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send")
# A ring's step costs more as its chunk grows, and from this size on it costs `ring_step`.
LARGE_CHUNK = 4 * MIB

Curve = tuple[tuple[float, float], ...]  # (size in bytes, seconds), by rising size


class Span(NamedTuple):
    """How a group lies on the cluster."""

    ranks: int
    in_node: int  # of those, how many are in this rank's node

    @staticmethod
    def of(ranks: Sequence[int], own_rank: int, node_size: int) -> "Span":
        own_node = own_rank // node_size
        return Span(len(ranks), sum(rank // node_size == own_node for rank in ranks))


class Cost(NamedTuple):
    seconds: float  # if nothing else uses the links
    sms: int
    # The share of each link's bandwidth that it uses meanwhile. Collectives that together ask for
    # more than all of a link slow each other down.
    node_load: float
    network_load: float


@dataclass(frozen=True)
class Node:
    gpus: int
    sms: int  # that NCCL's kernel holds
    times: dict[str, Curve]  # by op, among all of the node's GPUs. It has all_gather at least.

    @property
    def bandwidth(self) -> float:
        """Bytes/s each way on a GPU's link."""
        size, seconds = self.times["all_gather"][-1]
        return bus_bytes("all_gather", size, self.gpus) / seconds

    def seconds(self, op: str, size: float, ranks: int) -> float:
        """Find the measured collective that puts as many bytes on a link as this one."""
        # Only a whole node gains from reducing inside the switch. Other groups use a ring.
        is_measured = op in self.times and (op != "all_reduce" or ranks == self.gpus)
        like = op if is_measured else "all_gather"
        same_bytes = bus_bytes(op, size, ranks) / bus_bytes(like, 1, self.gpus)
        return _interpolate(self.times[like], same_bytes)


@dataclass(frozen=True)
class Network:
    bandwidth: float  # bytes/s each way, for each GPU
    sms: int
    latency: float  # seconds for a small message to reach the next rank
    ring_step: float  # seconds that each rank adds to a ring of large chunks


@dataclass(frozen=True)
class Links:
    name: str
    node: Node
    network: Network

    def cost(self, op: str, size: float, span: Span) -> Cost:
        """Price a collective, a send or a receive. The span of the last two has two ranks."""
        if op == "recv":  # it comes in on the link's other direction, beside any send
            return self.cost("send", size, span)._replace(node_load=0, network_load=0)
        ranks, in_node = span
        on_bus = bus_bytes(op, size, ranks)
        if in_node == ranks:
            over_node, over_network = on_bus, 0.0
            seconds, sms = self.node.seconds(op, size, ranks), self.node.sms
        else:
            if op == "all_to_all":  # each rank sends straight to each other one
                over_network = size * (ranks - in_node) / ranks
            else:  # a ring leaves the node on the cards of all of its ranks there
                over_network = on_bus / in_node
            over_node = on_bus - over_network
            on_wire = max(over_network / self.network.bandwidth, over_node / self.node.bandwidth)
            seconds, sms = self._latency_across(op, size, span) + on_wire, self.network.sms
        if op == "send":  # NCCL runs a send and a receive in one kernel
            sms = max(sms // 2, 1)
        node_load = over_node / self.node.bandwidth / seconds
        network_load = over_network / self.network.bandwidth / seconds
        return Cost(seconds, sms, min(node_load, 1), network_load)

    def _latency_across(self, op: str, size: float, span: Span) -> float:
        network, start = self.network, self.node.times["all_gather"][0][1]
        if op in ("send", "all_to_all"):
            return start + network.latency
        # A ring has a chunk for each rank. NCCL's two trees each have one for each rank of a node.
        chunks = 2 * span.in_node if op == "all_reduce" else span.ranks
        largeness = min(size / chunks / LARGE_CHUNK, 1)
        step = network.latency + largeness * (network.ring_step - network.latency)
        if op == "all_reduce":  # NCCL takes a tree where a ring would be long
            depth = span.in_node - 1 + math.ceil(math.log2(span.ranks / span.in_node))
            return start + 2 * depth * step
        return start + (span.ranks - 1) * step


def bus_bytes(op: str, size: float, ranks: int) -> float:
    if op in ("send", "recv", "broadcast", "reduce"):
        return size
    share = (ranks - 1) / ranks
    return 2 * share * size if op == "all_reduce" else share * size


def _interpolate(curve: Curve, size: float) -> float:
    """Below the first point latency rules, and beyond the last one bandwidth."""
    index = bisect_left(curve, (size,))
    if index == 0:
        return curve[0][1]
    below, seconds_below = curve[index - 1]
    if index == len(curve):
        return seconds_below * size / below
    above, seconds_above = curve[index]
    return seconds_below + (seconds_above - seconds_below) * (size - below) / (above - below)

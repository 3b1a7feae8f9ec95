"""Predicts the time of an allreduce on nodes of 8 GPUs, from figures measured on CPU ranks."""

import math
from dataclasses import dataclass

GPUS_IN_A_NODE = 8
BITS = {"fp32": 32.0, "fp16": 16.25, "1bit": 1.0625}
# Assumptions: no GPU has been measured.
NVLINK_BYTES_A_SECOND = 150e9
GPU_OVER_CORE = 100


@dataclass
class Model:
    hop: float  # Seconds.
    efficiency: float  # The share of a link's rate that is reached.
    codec: dict[str, float]  # Seconds of a core for each byte of fp32.

    def seconds(self, algorithm: str, codec: str, gpus: int, gigabits: float, size: float) -> float:
        """A node has one link, which all of its ranks share."""
        nodes = gpus // GPUS_IN_A_NODE
        inside = 2 * size / NVLINK_BYTES_A_SECOND
        if algorithm == "hierarchical" and nodes == 1:
            return inside
        members = nodes if algorithm == "hierarchical" else gpus
        ring_hops = 2 * (members - 1)
        hops = {"ring": ring_hops, "tree": 2 * math.log2(gpus), "direct": 2}.get(
            algorithm, 2 if codec == "1bit" else ring_hops
        )
        # How often the vector crosses a node's link. `direct` sends every rank's chunks out, and
        # so does every flat algorithm below 16 bits.
        flat_out = algorithm == "direct" or (codec == "1bit" and algorithm != "hierarchical")
        crossings = (
            2
            * (nodes - 1)
            / nodes
            * (GPUS_IN_A_NODE if flat_out else 2 if algorithm == "tree" else 1)
        )
        wire = crossings * size * BITS[codec] / 32 / (self.efficiency * gigabits * 1e9 / 8)
        share = 1 / GPUS_IN_A_NODE if algorithm == "hierarchical" else 1
        nvlink = inside * (1 if algorithm == "hierarchical" else BITS[codec] / 32)
        return hops * self.hop + wire + nvlink + share * size * self.codec[codec] / GPU_OVER_CORE

    def best(self, gpus: int, gigabits: float, size: float) -> str:
        """The finest codec that is within a third of the fastest, with its best algorithm."""
        algorithms = ("hierarchical", "ring", "tree", "direct")
        each = {
            c: min((self.seconds(a, c, gpus, gigabits, size), a) for a in algorithms) for c in BITS
        }
        least = min(each.values())[0]
        codec = next(c for c in BITS if each[c][0] <= 1.3 * least)
        return f"{each[codec][1]} `{codec}`, {1000 * each[codec][0]:.3g} ms"

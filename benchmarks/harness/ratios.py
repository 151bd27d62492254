"""The ratios that `compare` reports. A ratio over 1 means that salesgraph is faster."""

import statistics
from collections.abc import Iterator
from typing import TypedDict

BARE_PEERS = ("mercurius", "postgraphile", "strawberry")
# The peers that also cache, or that also check access and record history.
FEATURE_PEERS = ("mercurius-cache", "postgraphile-secured")

# The requests per second of each measured round.
type RatesByServer = dict[str, list[float]]


class Ratio(TypedDict):
    workload: str
    server: str
    peer: str
    ratio: float


def compute_throughput_ratios(workload: str, rates: RatesByServer) -> Iterator[Ratio]:
    """Yield the median of the per-round ratios for each pair of servers that is compared.

    The runs of one round are adjacent in time, so their ratio cancels slow changes in the
    machine's speed. A round in which the peer completed no request has no ratio.
    """
    bare_peers = [name for name in BARE_PEERS if name in rates]
    if workload == "Update" and "postgraphile" in rates:
        bare_peers = ["postgraphile"]  # The Redis peers' Update has no transaction or constraint.
    pairs = []
    if bare_peers:
        fastest_peer = max(bare_peers, key=lambda name: statistics.median(rates[name]))
        pairs += [("salesgraph", fastest_peer), ("no-response-cache", fastest_peer)]
    pairs += [("salesgraph", peer) for peer in (*FEATURE_PEERS, "baseline")]
    for server, peer in pairs:
        rounds = zip(rates.get(server, []), rates.get(peer, []))
        if ratios := [rate / peer_rate for rate, peer_rate in rounds if peer_rate]:
            yield Ratio(
                workload=workload, server=server, peer=peer, ratio=statistics.median(ratios)
            )


def compute_import_ratios(seconds_by_database: dict[str, float]) -> Iterator[Ratio]:
    if own_seconds := seconds_by_database.get("salesgraph"):
        for label, seconds in seconds_by_database.items():
            if label != "salesgraph":
                yield Ratio(
                    workload="Import", server="salesgraph", peer=label, ratio=seconds / own_seconds
                )

"""The ratios of the `compare` benchmark, its chart, and its check of cache invalidation."""

from random import Random
from xml.etree import ElementTree

from benchmarks.harness.dataset import generate_records
from benchmarks.harness.ratios import compute_import_ratios, compute_throughput_ratios
from benchmarks.harness.workloads import generate_mix, get_affected_reads
from benchmarks.scenarios.chart import render_chart


def compute_ratios_by_pair(workload, rates):
    rows = compute_throughput_ratios(workload, rates)
    return {(row["server"], row["peer"]): row["ratio"] for row in rows}


def test_ratio_is_the_median_of_the_per_round_ratios():
    rates = {"salesgraph": [100, 200, 900, 5], "baseline": [50, 400, 300, 0]}
    assert compute_ratios_by_pair("Tree", rates) == {("salesgraph", "baseline"): 2}


def test_reads_are_compared_with_the_fastest_bare_peer_and_the_caching_peer():
    rates = {
        "salesgraph": [800],
        "no-response-cache": [300],
        "mercurius": [200],
        "postgraphile": [100],
        "mercurius-cache": [400],
    }
    assert compute_ratios_by_pair("Point", rates) == {
        ("salesgraph", "mercurius"): 4,
        ("no-response-cache", "mercurius"): 1.5,
        ("salesgraph", "mercurius-cache"): 2,
    }


def test_update_is_compared_with_both_postgraphile_peers():
    rates = {
        "salesgraph": [100],
        "mercurius": [900],
        "postgraphile": [200],
        "postgraphile-secured": [50],
    }
    assert compute_ratios_by_pair("Update", rates) == {
        ("salesgraph", "postgraphile"): 0.5,
        ("salesgraph", "postgraphile-secured"): 2,
    }


def test_slower_import_has_a_ratio_below_one():
    rows = compute_import_ratios({"salesgraph": 40, "plain Redis": 30})
    assert [(row["peer"], row["ratio"]) for row in rows] == [("plain Redis", 0.75)]


def test_chart_labels_each_ratio_to_a_peer():
    rates = {"salesgraph": [800], "mercurius": [200], "mercurius-cache": [400], "baseline": [1]}
    report = {
        "records": 10,
        "workloads": {"Point": {name: {"rate": rate} for name, (rate,) in rates.items()}},
        "ratios": list(compute_throughput_ratios("Point", rates)),
    }
    labels = ["".join(element.itertext()) for element in ElementTree.XML(render_chart(report))]
    assert [label for label in labels if "×" in label] == [
        "4.00× Mercurius, 200/s",
        "2.00× Mercurius with a cache, 400/s",
    ]


def test_affected_read_contains_the_written_milestone():
    records = {record["id"]: record for record in generate_records(3, seed=1)}
    for write in generate_mix("Update", Random(1), 3).writes:
        project = records[records[write[1]["id"]]["projectId"]]
        assert get_affected_reads("Tree", write) == [("Tree", {"id": project["initiativeId"]})]

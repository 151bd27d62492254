"""Measure `duplicateGroups` and `duplicates` on contacts with planted duplicates, at two sizes.

Each round starts a new worker. Responses are not cached, and must list exactly the planted groups.
Another client sends small requests throughout, to measure how long the worker is blocked.
"""

import json
import random
import statistics
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from benchmarks.harness.client import Client
from benchmarks.harness.deployment import Deployment, open_deployment
from benchmarks.harness.options import add_count_option, add_seed_option
from benchmarks.harness.workloads import VIEWER_QUERY

ADMIN = {"id": "rep:1", "name": "Admin", "email": "admin@example.com", "role": "ADMIN"}
CONTACTS_PER_CUSTOMER = 20
CONTACTS_PER_DUPLICATE = 100
FIRST_NAMES = ("Anna", "David", "Elena", "James", "Karim", "Mei", "Priya", "José", "Zoë", "Søren")
SYLLABLES = [onset + rhyme for onset in "bklmr" for rhyme in ("a", "en", "ito", "ov")] + ["mü"]
REMOVE_ACCENTS = str.maketrans("éëøü", "eeou")
GROUPS_QUERY = """query($after: String) {
  duplicateGroups(type: CONTACT, first: 1000, after: $after) {
    pageInfo { hasNextPage endCursor } nodes { reasons records { id } }
  }
}"""
PAGE_QUERY = "{ contacts(first: 100) { nodes { id duplicates { reasons node { id } } } } }"
UPDATE_PHONE = """mutation($id: ID!, $phone: String) {
  updateContact(id: $id, input: { phone: $phone }) { __typename }
}"""

# The reasons of each group, by its records' ids.
type Groups = dict[tuple[str, ...], list[str]]


def add_options(parser: ArgumentParser) -> None:
    add_count_option(parser, "--contacts", 200_000, "contacts in the larger org")
    add_count_option(parser, "--rounds", 3, "rounds for each size, each with a new worker")
    add_seed_option(parser)


def run_scenario(options: Namespace) -> None:
    max_contacts = len(FIRST_NAMES) * len(SYLLABLES) ** 4
    if options.rounds < 1 or not 1000 <= options.contacts <= max_contacts:
        sys.exit(f"--rounds must be at least 1, and --contacts from 1,000 to {max_contacts:,}.")
    print("| Contacts | Groups | Request | Median, ms | Slowest concurrent request, ms |")
    print("|---|---|---|---|---|")
    for contact_count in options.contacts // 10, options.contacts:
        records, groups = generate_records(contact_count, random.Random(options.seed))
        with open_deployment(initiative_count=1) as deployment:
            path = deployment.environment.directory / "contacts.jsonl"
            path.write_text("\n".join(map(json.dumps, records)), "utf-8")
            # This process's garbage collections would otherwise delay the concurrent requests.
            del records
            deployment.import_org(path=path)
            deployment.environment.wait_until_idle()
            samples = defaultdict(list)
            for _ in range(options.rounds):
                for label, sample in measure_worker(deployment, groups).items():
                    samples[label].append(sample)
        for label, label_samples in samples.items():
            elapsed_ms, blocked_ms = zip(*label_samples)
            print(
                f"| {contact_count:,} | {len(groups):,} | {label} "
                f"| {statistics.median(elapsed_ms):,.0f} | {max(blocked_ms):,.0f} |"
            )


def generate_records(
    contact_count: int, generator: random.Random
) -> tuple[list[dict[str, str]], Groups]:
    """Return an org's records, in which only the returned pairs of contacts have a common key."""
    surnames = ["".join(syllables).title() for syllables in product(SYLLABLES, repeat=4)]
    name_numbers = generator.sample(range(len(FIRST_NAMES) * len(surnames)), contact_count)
    customer_count = contact_count // CONTACTS_PER_CUSTOMER
    phones = map(str, generator.sample(range(2 * 10**9, 10**10), contact_count))
    contacts = []
    for index, (name_number, phone) in enumerate(zip(name_numbers, phones)):
        surname_index, first_name_index = divmod(name_number, len(FIRST_NAMES))
        name = f"{FIRST_NAMES[first_name_index]} {surnames[surname_index]}"
        mailbox = name.lower().translate(REMOVE_ACCENTS).replace(" ", ".")
        contacts.append(
            {
                "id": f"contact:{index}",
                "name": name,
                "email": f"{mailbox}@company{index % customer_count}.example",
                "phone": f"+1 ({phone[:3]}) {phone[3:6]}-{phone[6:]}",
                "customerId": f"customer:{index % customer_count}",
            }
        )
    groups: Groups = {}
    # The first contact has no duplicate, so that a write can change it.
    indexes = generator.sample(range(1, contact_count), contact_count // CONTACTS_PER_DUPLICATE * 2)
    for pair in zip(indexes[::2], indexes[1::2]):
        original, duplicate = (contacts[index] for index in sorted(pair))
        reason = generator.choice(["EMAIL", "PHONE", "NAME"])
        if reason == "EMAIL":
            duplicate["email"] = original["email"].upper()
        elif reason == "PHONE":
            duplicate["phone"] = "".join(filter(str.isdigit, original["phone"]))
        else:
            duplicate["name"] = original["name"].lower().translate(REMOVE_ACCENTS).upper()
            duplicate["customerId"] = original["customerId"]
        groups[original["id"], duplicate["id"]] = [reason]
    customers = [
        {"id": f"customer:{index}", "name": f"Company {index}"} for index in range(customer_count)
    ]
    return [ADMIN, *customers, *contacts], groups


def measure_worker(deployment: Deployment, groups: Groups) -> dict[str, tuple[float, float]]:
    """Return, in ms, each request's duration and that of the slowest concurrent request."""
    port = deployment.start_server(CACHE_ANSWERS="false")
    client = deployment.create_client(port, ADMIN["id"])
    client.wait_until_ready()

    def measure_call(function: Callable[[], None]) -> tuple[float, float]:
        with client.poll_in_background(VIEWER_QUERY) as latencies_ms:
            start_time = time.perf_counter()
            function()
            elapsed_ms = (time.perf_counter() - start_time) * 1000
        return elapsed_ms, max(latencies_ms)

    verify_groups = partial(verify_all_groups, client, groups)
    results = {"All groups, new worker": measure_call(verify_groups)}
    results["All groups, warm"] = measure_call(verify_groups)
    client.execute_query(UPDATE_PHONE, id="contact:0", phone=f"+44 {time.time_ns()}")
    results["All groups, after a write"] = measure_call(verify_groups)
    results["`duplicates` of 100 contacts"] = measure_call(partial(verify_page, client, groups))
    deployment.stop_server(port)
    return results


def verify_all_groups(client: Client, expected_groups: Groups) -> None:
    groups: Groups = {}
    page_info: dict[str, Any] = {"hasNextPage": True, "endCursor": None}
    while page_info["hasNextPage"]:
        page = client.execute_query(GROUPS_QUERY, after=page_info["endCursor"])["duplicateGroups"]
        page_info = page["pageInfo"]
        for node in page["nodes"]:
            groups[tuple(record["id"] for record in node["records"])] = node["reasons"]
    if groups != expected_groups:
        sys.exit(f"The {len(groups):,} groups differ from the {len(expected_groups):,} planted.")


def verify_page(client: Client, groups: Groups) -> None:
    expected_matches = {
        record_id: [{"reasons": reasons, "node": {"id": other_id}}]
        for ids, reasons in groups.items()
        for record_id, other_id in (ids, ids[::-1])
    }
    for node in client.execute_query(PAGE_QUERY)["contacts"]["nodes"]:
        if node["duplicates"] != expected_matches.get(node["id"], []):
            sys.exit(f"{node['id']} has unexpected duplicates: {node['duplicates']}")

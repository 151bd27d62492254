"""Helpers for `mergeCustomers` and `mergeContacts`."""

from tests.support.harness import get_type_name


def build_merge_mutation(type_name):
    return f"""mutation(
      $target: ID!, $sources: [ID!]!, $input: {type_name}Update, $dryRun: Boolean! = false, $key: String
    ) {{
      merge: merge{type_name}s(
        targetId: $target, sourceIds: $sources, input: $input, dryRun: $dryRun, idempotencyKey: $key
      ) {{ node: {type_name.lower()} {{ id version }} movedCount }}
    }}"""


MERGE_CUSTOMERS_MUTATION = build_merge_mutation("Customer")


def merge_into(client, target_id, *source_ids, **variables):
    """Merge `source_ids` into `target_id`, and return `movedCount`."""
    mutation = build_merge_mutation(get_type_name(target_id))
    return client(mutation, target=target_id, sources=source_ids, **variables)["merge"]["movedCount"]


def count_referrers(client, customer_id):
    """Return the number of contacts and initiatives of the customer `customer_id`."""
    query = "query($id: ID!) { customer(id: $id) { id contacts { totalCount } initiatives { totalCount } } }"
    customer = client(query, id=customer_id)["customer"]
    assert customer["id"] == customer_id
    return customer["contacts"]["totalCount"] + customer["initiatives"]["totalCount"]

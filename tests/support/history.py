"""GraphQL documents and query helpers for history, events and the trash."""

import json
import time

EVENT_SELECTION = "eventId at action recordId recordIds via actor { id } node { id } changes { field from to }"
PAGE_INFO_SELECTION = "pageInfo { hasNextPage hasPreviousPage startCursor endCursor }"
HISTORY_QUERY = f"""query($id: ID!, $first: Int, $after: String, $last: Int, $before: String) {{
  node(id: $id) {{
    history(first: $first, after: $after, last: $last, before: $before) {{
      totalCount nodes {{ {EVENT_SELECTION} }} {PAGE_INFO_SELECTION}
    }}
  }}
}}"""
EVENTS_QUERY = f"""query($after: String, $since: DateTime, $types: [RecordType!], $fields: [String!], $first: Int) {{
  events(after: $after, since: $since, types: $types, fields: $fields, first: $first) {{
    nodes {{ {EVENT_SELECTION} }} {PAGE_INFO_SELECTION}
  }}
}}"""
TRASH_QUERY = f"""query($first: Int, $after: String) {{
  trash(first: $first, after: $after) {{
    totalCount nodes {{ recordId name deletedAt deletedBy {{ id }} recordCount }} {PAGE_INFO_SELECTION}
  }}
}}"""
RESTORE_MUTATION = """mutation($id: ID!, $key: String) {
  restore(id: $id, idempotencyKey: $key) { node { id version } restoredIds }
}"""
ERASE_MUTATION = "mutation($id: ID!, $cascade: Boolean! = false) { erase(id: $id, cascade: $cascade) { deletedIds } }"


def get_history(client, id):
    return client(HISTORY_QUERY, id=id)["node"]["history"]["nodes"]


def get_events(client, **arguments):
    """Return all matching events, following pagination."""
    nodes = []
    while True:
        page = client(EVENTS_QUERY, **arguments)["events"]
        nodes += page["nodes"]
        if not page["pageInfo"]["hasNextPage"]:
            return nodes
        arguments["after"] = page["pageInfo"]["endCursor"]


def get_event_cursor(client):
    after = None
    while True:
        page_info = client(EVENTS_QUERY, after=after)["events"]["pageInfo"]
        after = page_info["endCursor"]
        if not page_info["hasNextPage"]:
            return after


def get_actions(event_nodes):
    return [(event["action"], event["recordId"]) for event in event_nodes]


def get_field_changes(event):
    return {change["field"]: (change["from"], change["to"]) for change in event["changes"]}


def get_trashed_ids(client):
    return [entry["recordId"] for entry in client(TRASH_QUERY)["trash"]["nodes"]]


def get_last_event_time(client):
    """Return the timestamp of the latest event. Any write after this call has a later millisecond timestamp."""
    time.sleep(0.002)
    # The concurrent batches of an import can commit in another order than that of their times.
    return max(event["at"] for event in get_events(client))


def downgrade_trash(org, redis):
    """Rewrite the org's trash as release 0.2.0 stored it: no target members, link sets or `externalId` index."""
    for key in list(redis.scan_iter(org.build_key("*:trashed"), count=10_000)):
        for seq, trashed_json in redis.hgetall(key).items():
            trashed = json.loads(trashed_json)
            trashed.pop("references", None)
            links_key = org.build_key(f"{trashed['record']['id']}:trash:{int(seq):x}:links")
            if members := redis.zrange(links_key, 0, -1):
                trashed["record"]["_unlinked"] = [member.decode().rsplit(" ", 2)[0] for member in members]
                redis.delete(links_key)
            redis.hset(key, seq, json.dumps(trashed))
    # An erase makes every worker drop its cache. This one must not count as the org's first.
    org.admin(ERASE_MUTATION, id=org.admin.create("Customer"))
    redis.delete(org.build_key("trash-indexed"))
    for key in list(redis.scan_iter(org.build_key("deleted:*:externalId:*"), count=10_000)):
        redis.delete(key)

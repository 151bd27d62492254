"""An org with records of every built-in type, and of the types in `custom_types.py`."""

from tests.support.harness import Client, Org, get_type_name

APP = "tests.support.custom_types:graph"
CREATE_TOKEN = """mutation($rep: ID!, $types: [RecordType!], $readOnly: Boolean! = false) {
  createToken(repId: $rep, writeTypes: $types, readOnly: $readOnly) { token tokenId }
}"""


def build_create_input(type_key, number):
    """Return the input for `<type_key>:<number>`. It refers to the other records with that number."""
    initiative = {"initiativeId": f"initiative:{number}"}
    project = {"projectId": f"project:{number}"}
    fields_by_type = {
        "rep": {"email": f"rep{number}@example.com"},
        "customer": {"ownerId": "rep:owner"},
        "contact": {"customerId": f"customer:{number}"},
        "pipelineStep": {"stage": "PROSPECT", "position": number},
        "initiative": {"repId": "rep:owner"},
        "project": initiative,
        "team": project,
        "member": {"teamId": f"team:{number}"},
        "milestone": project,
        "deliverable": project,
        "resource": project | {"kind": "PERSON"},
        "activity": initiative | {"kind": "CALL", "contactId": f"contact:{number}"},
        "salesQuota": {
            "repId": "rep:owner",
            "startDate": f"{2030 + number}-01-01",
            "endDate": f"{2030 + number}-12-31",
            "amount": {"amount": "1"},
        },
        "fieldDefinition": {"recordType": "CUSTOMER", "key": f"key{number}", "type": "TEXT"},
        "product": {"code": "x" * number},
        "tip": {"authorId": "rep:owner"},
        "serviceContract": {"repId": "rep:owner"},
        "siteVisit": {"serviceContractId": f"serviceContract:{number}"},
    }
    return {"id": f"{type_key}:{number}", "name": "Initial", "externalId": f"x{number}"} | fields_by_type[type_key]


def create_populated_org(server, model, numbers):
    """Return a new org with `rep:owner`, and one record of each type for each of `numbers`."""
    org = Org(server)
    inputs = [{"id": "rep:owner", "name": "Owner", "email": "owner@example.com"}]
    inputs += [build_create_input(listed.key, number) for number in numbers for listed in model.listable_types]
    operations = [{f"create{get_type_name(fields['id'])}": {"input": fields}} for fields in inputs]
    org.admin(
        "mutation($operations: [Operation!]!) { applyBatch(operations: $operations) { __typename } }",
        operations=operations,
    )
    return org


def create_client(org, rep_id, write_types=None, read_only=False):
    """Return a client with a new token that has `write_types`, a list of `RecordType` values."""
    payload = org.admin(CREATE_TOKEN, rep=rep_id, types=write_types, readOnly=read_only)["createToken"]
    return Client(org.server, payload["token"], rep_id)


def get_error_code(client, query, /, **variables):
    """Return the code of the first error of `query`, or None if it succeeds."""
    errors = client.post(query, variables).json().get("errors")
    return errors and errors[0]["extensions"]["code"]

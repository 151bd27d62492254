"""Validates an import file's field definitions before anything is written."""

from salesgraph.errors import AlreadyExistsError, BadInputError
from salesgraph.storage.model.documents import get_defaults
from salesgraph.storage.model.records import Document
from salesgraph.storage.records import definition_rules
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.field_definitions import load_field_definitions
from salesgraph.storage.transactions.read_transaction import ReadTransaction


async def find_definition_errors(
    snapshot: ReadTransaction, definitions: list[Document]
) -> dict[str, str]:
    """Return the error message, by id, of each of `definitions` that is invalid or a duplicate.

    A definition whose id exists in the org is ignored, because an import does not write it.
    """
    if not definitions:
        return {}
    scan = snapshot.begin_scan()
    definition_type = scan.model.field_definition
    definition_ids = [definition["id"] for definition in definitions]
    stored_records = await loading.load_records(scan, definition_type, definition_ids)
    errors_by_id = {}
    keys_by_type: dict[str, list[str]] = {}
    for definition, stored_record in zip(definitions, stored_records):
        if stored_record:
            continue
        type_name = definition["recordType"]
        if type_name not in keys_by_type:
            others = await load_field_definitions(scan, scan.model.types_by_enum_name[type_name])
            keys_by_type[type_name] = [other.key for other in others]
        try:
            definition_rules.check_definition_fields(get_defaults(definition_type) | definition)
            definition_rules.check_key_is_available(definition, keys_by_type[type_name])
        except (AlreadyExistsError, BadInputError) as error:
            errors_by_id[definition["id"]] = str(error)
        else:
            keys_by_type[type_name].append(definition["key"])
    return errors_by_id

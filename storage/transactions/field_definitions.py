"""Reads an org's field definitions.

The catalog flags each record type that has had a definition. No definition key is read for any
other type. `records/definition_rules.py` sets the flag.
"""

from salesgraph.storage.cache.readers import get_reader
from salesgraph.storage.model import keys
from salesgraph.storage.model.records import ORG, FieldDefinition
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.catalog import get_catalog_reader
from salesgraph.storage.transactions.loading import ValueSource
from salesgraph.storage.transactions.read_transaction import ReadTransaction


async def load_field_definitions(
    source: ValueSource, record_type: RecordType
) -> list[FieldDefinition]:
    """Return the definitions of the attributes of `record_type`, in creation order.

    They enter the read set of `source`, and so does the absence of any other definition.
    """
    if isinstance(source, ReadTransaction):
        (catalog,) = source.get_cached([keys.CATALOG]) or [
            await source.load_resident(get_catalog_reader(source.model), keys.CATALOG)
        ]
        if record_type not in catalog.types_with_definitions:
            return []
    definition_type = source.model.field_definition
    list_key = keys.get_partition_list_key(ORG, definition_type)
    (definition_ids,) = await loading.load_list_ids(source, [list_key])
    return [
        definition
        for definition in await source.load(get_reader(definition_type), definition_ids)
        if definition and definition.record_type == record_type.enum_name
    ]

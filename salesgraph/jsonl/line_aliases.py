"""The `_aliases` of a line: the records that were merged into its record, transitively."""

from collections import defaultdict
from typing import Any

import msgspec

from salesgraph.errors import BadInputError, prefix_error_path
from salesgraph.limits import Limits
from salesgraph.storage.model import keys, validation
from salesgraph.storage.model.records import Document
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions import alias_lookups
from salesgraph.storage.transactions.alias_lookups import Alias
from salesgraph.transfer.org_copy import OrgCopy

# No custom field can have this name.
ALIASES_KEY = "_aliases"
_FIELD_NAMES = ("externalId", *alias_lookups.MATCH_FIELDS)

# The items of `_aliases`, by the id and creation sequence number of their final target.
type SourcesByTarget = dict[tuple[str, int], list[Document]]


async def load_sources(org_copy: OrgCopy) -> SourcesByTarget:
    """Return the aliases in `org_copy`, ordered by id."""
    alias_keys = org_copy.find_keys(keys.get_alias_key(""))
    stored: list[Alias | None] = await org_copy.load(alias_lookups.ALIAS_READER, alias_keys)
    aliases_by_source = {(alias.id, alias.seq): alias for alias in stored if alias}
    final_targets: dict[tuple[str, int], tuple[str, int]] = {}
    sources: SourcesByTarget = defaultdict(list)
    for key, alias in aliases_by_source.items():
        chain = {}
        while key in aliases_by_source and key not in final_targets and key not in chain:
            link = chain[key] = aliases_by_source[key]
            key = link.target_id, link.target_seq
        target_key = final_targets.get(key, key)
        final_targets |= dict.fromkeys(chain, target_key)
        fields = msgspec.to_builtins(alias)
        sources[target_key].append(
            {name: fields[name] for name in ("id", *_FIELD_NAMES) if name in fields}
        )
    return sources


def parse_sources(record_type: RecordType, raw_sources: Any, limits: Limits) -> list[Document]:
    """Validate the `_aliases` of a line of `record_type`."""
    if record_type.key not in alias_lookups.MERGEABLE_TYPE_KEYS:
        raise BadInputError(f"{record_type.plural} cannot be merged.", field=ALIASES_KEY)
    try:
        items = msgspec.convert(raw_sources, list[dict[str, Any]])
    except msgspec.ValidationError as error:
        raise BadInputError(f"Expected a list of objects ({error}).", field=ALIASES_KEY) from None
    fields = {name: field for name, field in record_type.fields.items() if name in _FIELD_NAMES}
    sources = []
    used_identifiers = set()
    for index, item in enumerate(items):
        with prefix_error_path(ALIASES_KEY, index):
            with prefix_error_path("id"):
                source_id = validation.validate_id(record_type, item.pop("id", None))
            source = {"id": source_id} | validation.parse_input(fields, item, limits)
            if not source.get("name"):
                raise BadInputError("A value is required.", field="name")
            for name in "id", "externalId":
                if source.get(name) and (name, source[name]) in used_identifiers:
                    raise BadInputError("An earlier alias has this value.", field=name)
                used_identifiers.add((name, source.get(name)))
        sources.append(source)
    return sources

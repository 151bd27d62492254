"""The overview that `describe_schema` returns: a fixed guide, and a bounded part about the org."""

import re
from pathlib import Path
from typing import Any

from graphql import GraphQLInterfaceType, GraphQLSchema

from salesgraph.web.requests import encode_message

GUIDE = (Path(__file__).with_name("assets") / "guide.md").read_text(encoding="utf-8")
# The guide and the headings are about 1,200 tokens, so the overview is under 4,000.
MAX_ORG_TOKENS = 2_500

_TYPES_SELECTION = '__type(name: "Node") { possibleTypes { name } }'
_STEPS_SELECTION = (
    "pipelineSteps(orderBy: [POSITION_ASC]) { totalCount nodes { id name stage probability } }"
)
_DEFINITIONS_SELECTION = (
    "fieldDefinitions { totalCount nodes { recordType key name type isRequired requiredFromStage "
    "options { value label isRetired } } }"
)
ORG_QUERY = (
    "{ viewer { id name role } org { name currency timeZone fiscalYearStart } "
    f"{_STEPS_SELECTION} {_DEFINITIONS_SELECTION} }}"
)

_MAX_LABEL_LENGTH = 40
_MAX_OPTION_COUNT = 12
_TOKEN_PATTERN = re.compile(rb" ?[A-Za-z]{1,2}|.", re.DOTALL)


def estimate_token_count(text: str) -> int:
    """Overestimate a language model's token count: one per two letters, and one per other byte."""
    return len(_TOKEN_PATTERN.findall(text.encode()))


def render_overview(schema: GraphQLSchema, org_data: dict[str, Any]) -> str:
    """Return the overview, given the response to `ORG_QUERY` in `org_data`."""
    viewer, org = org_data["viewer"], org_data["org"]
    steps, definitions = org_data["pipelineSteps"], org_data["fieldDefinitions"]
    node_type = schema.type_map["Node"]
    assert isinstance(node_type, GraphQLInterfaceType)
    type_names = [record_type.name for record_type in schema.get_possible_types(node_type)]

    text = (
        f"\n## This org\nYou act as {_quote_label(viewer['name'])} (id {viewer['id']}, role "
        f"{viewer['role']}) in {_quote_label(org['name'])}. Currency {org['currency']}, time zone "
        f"{org['timeZone']}, fiscal year from month {org['fiscalYearStart']}.\n"
    )
    text += "\nAll record types:\n" + _join_lines(
        type_names, len(type_names), MAX_ORG_TOKENS // 8, _TYPES_SELECTION
    )
    text += "\nPipeline steps (`stepId`, name, stage, probability):\n" + _join_lines(
        [_format_step(step) for step in steps["nodes"]],
        steps["totalCount"],
        MAX_ORG_TOKENS // 4,
        _STEPS_SELECTION,
    )
    text += "\nField definitions (values are in `attributes`):\n" + _join_lines(
        [_format_definition(definition) for definition in definitions["nodes"]],
        definitions["totalCount"],
        MAX_ORG_TOKENS - estimate_token_count(text),
        _DEFINITIONS_SELECTION,
    )
    return GUIDE + text


def _join_lines(lines: list[str], total_count: int, max_tokens: int, selection: str) -> str:
    """Join the `lines` that fit in `max_tokens`. If any is omitted, add the query for them all."""
    included_lines = []
    for line in lines:
        token_count = estimate_token_count(line) + 1
        if token_count <= max_tokens:
            max_tokens -= token_count
            included_lines.append(line)
    if omitted_count := total_count - len(included_lines):
        included_lines.append(f"{omitted_count:,} more are omitted. Query `{{ {selection} }}`.")
    return "\n".join(included_lines or ["None."]) + "\n"


def _format_step(step: dict[str, Any]) -> str:
    line = f"{step['id']} {_quote_label(step['name'])} {step['stage']}"
    if step["probability"] is not None:
        line += f" {step['probability']}%"
    return line


def _format_definition(definition: dict[str, Any]) -> str:
    label = _quote_label(definition["name"])
    line = f"{definition['recordType']} {definition['key']} {label} {definition['type']}"
    if definition["isRequired"]:
        line += " required"
    elif definition["requiredFromStage"]:
        line += f" required from {definition['requiredFromStage']}"
    options = [option for option in definition["options"] if not option["isRetired"]]
    if options:
        line += ": " + ", ".join(map(_format_option, options[:_MAX_OPTION_COUNT]))
    if len(options) > _MAX_OPTION_COUNT:
        line += f" and {len(options) - _MAX_OPTION_COUNT:,} more in `fieldDefinitions`"
    return line


def _format_option(option: dict[str, Any]) -> str:
    """The value is never truncated, because a write must match it exactly."""
    text = encode_message(option["value"]).decode()
    if option["label"].casefold() != option["value"].casefold():
        text += f" ({_quote_label(option['label'])})"
    return text


def _quote_label(label: str) -> str:
    """Return `label` as a short JSON string, so that users' text cannot add lines or headings."""
    if len(label) > _MAX_LABEL_LENGTH:
        label = label[:_MAX_LABEL_LENGTH] + "..."
    return encode_message(label).decode()

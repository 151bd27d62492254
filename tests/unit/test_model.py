"""A model that could leak or corrupt data is rejected at startup."""

from typing import Annotated

import pytest
from msgspec import defstruct

from salesgraph.storage.model import records
from salesgraph.storage.model.registry import Model
from salesgraph.storage.model.traits import Hierarchy, Link, Nested, ReferenceKind, Refers

PARENT_FIELD = ("project_id", Annotated[str, Refers("Project", ReferenceKind.PARENT)])


def define_reference(name, *arguments, **options):
    return name, Annotated[str | None, Refers(*arguments, **options)], None


@pytest.mark.parametrize(
    ("name", "fields", "expected_message"),
    [
        ("Risk", [define_reference("project_id", "Project")], "could expose private projects"),
        ("Risk", [define_reference("project_id", "Project", ReferenceKind.PARENT)], "may not be null"),
        (
            "Risk",
            [PARENT_FIELD, define_reference("rep_id", "Rep", ReferenceKind.PUBLIC_OWNER)],
            "second parent or owner",
        ),
        (
            "Risk",
            [define_reference("rep_id", "Rep"), define_reference("judge_id", "Rep")],
            "second list named Rep.risks",
        ),
        ("Risk", [define_reference("rep_id", "Rep", listed_as="tokens")], "Rep.tokens cannot have a key"),
        (
            "Risk",
            [define_reference("customer_id", "Customer", listed_as="address")],
            "Customer.address cannot have a key",
        ),
        ("Risk", [("sync", Annotated[Link | None, Nested()], None)], "Risk.sync cannot have a key"),
        ("Risk", [define_reference("risk_id", "Risk")], "needs the Hierarchy trait"),
        ("Receipt", [], "'receipt' is already in use"),
        ("Team", [], "two record types named Team"),
    ],
)
def test_unsafe_model_is_rejected(name, fields, expected_message):
    with pytest.raises(TypeError, match=expected_message):
        Model([defstruct(name, fields, bases=(records.Record,), kw_only=True, frozen=True)])


def test_a_field_added_to_stored_records_needs_a_default():
    with pytest.raises(TypeError, match=r"Team\.size needs a default"):
        Model([defstruct("Team", [("size", int)], bases=(records.Team,), kw_only=True, frozen=True)])


def define_region(fields):
    return defstruct("Region", fields, bases=(records.Record,), kw_only=True, frozen=True)


def define_hierarchy_field(name="parent_id", target="Region"):
    return name, Annotated[str | None, Refers(target, listed_as=name), Hierarchy()], None


def test_any_public_type_can_have_a_hierarchy():
    region_type = Model([define_region([define_hierarchy_field()])]).types_by_name["Region"]
    assert region_type.hierarchy is region_type.references["parent"]
    assert region_type.hierarchy.target is region_type


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ([define_hierarchy_field(target="Rep")], "to its own type"),
        ([("parent_id", Annotated[str, Refers("Region"), Hierarchy()])], "nullable reference"),
        ([("depth", Annotated[int, Hierarchy()])], "only one reference"),
        ([define_hierarchy_field(), define_hierarchy_field("rep_id", "Rep")], "only one reference"),
        ([PARENT_FIELD, define_hierarchy_field()], "could expose private regions"),
    ],
)
def test_an_invalid_hierarchy_is_rejected(fields, expected_message):
    with pytest.raises(TypeError, match=expected_message):
        Model([define_region(fields)])

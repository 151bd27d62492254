"""Custom record types and extensions: the resulting schema, and the errors for invalid declarations."""

from datetime import date, datetime
from decimal import Decimal
from enum import Enum, StrEnum
from typing import Annotated

import pytest
import strawberry
from strawberry.exceptions import DuplicatedTypeName

from salesgraph.schema.api import build_schema, get_graphql_schema, print_sdl
from salesgraph.schema.declarations.decorators import build_model, extend, owner, parent, record, reference
from salesgraph.schema.types.fields import stored
from salesgraph.schema.types.records import Address, Contact, Customer, Initiative, Money, Node, Org, Project, Rep
from salesgraph.storage.model.traits import Between, Indexed, Managed, Matches, Searched, Unique
from tests.support import REPOSITORY_ROOT

COMMITTED_SDL = (REPOSITORY_ROOT / "schema.graphql").read_text(encoding="utf-8")
LowercaseEnum = StrEnum("Lower", ["GOLD"])
IntegerEnum = Enum("Numbered", ["GOLD"])


def build_custom_schema(*types, **roots):
    return build_schema(build_model(types), types=types, **roots)


def declare_class(name="Risk", /, bases=(Node,), **fields):
    """Create a class from `fields`, each passed as `name=(annotation, declaration)`."""
    namespace = {field: declaration for field, (_, declaration) in fields.items() if declaration}
    namespace["__annotations__"] = {field: annotation for field, (annotation, _) in fields.items()}
    return type(name, bases, namespace)


def declare_public_type(name="Risk", /, plural=None, **fields):
    return record(description="A.", plural=plural, public=True)(declare_class(name, **fields))


def declare_private_type(**fields):
    return record(description="A.")(declare_class(**fields))


def declare_extension(target=Customer, indexed=(), searched=(), **fields):
    return extend(target, indexed=indexed, searched=searched)(declare_class("More", bases=(), **fields))


@record(description="An agreement to look after what was sold.")
class ServiceContract(Node):
    signed_at: datetime | None = stored("When it was signed.", Indexed())
    fee: Money | None = stored("What it costs.", Indexed())
    rep: Rep = owner("Whose it is.")
    customer: Customer | None = reference("Who signed.", list_description="What they signed.")


def test_two_word_type_name_follows_builtin_naming():
    types = get_graphql_schema(build_custom_schema(ServiceContract)).type_map
    assert {"serviceContract", "serviceContracts"} <= types["Query"].fields.keys()
    assert (
        types["Query"].fields["serviceContract"].description
        == "Returns a single service contract by `id` or `externalId`. "
        "Null if it does not exist or is not visible to the caller."
    )
    assert "SERVICE_CONTRACT" in types["RecordType"].values
    assert "FEE_AMOUNT_DESC" in types["ServiceContractOrder"].values
    assert "deleteServiceContract" in types["Operation"].fields
    assert {"serviceContracts", "teamServiceContracts"} <= types["Rep"].fields.keys()
    assert types["Customer"].fields["serviceContracts"].description == "What they signed."
    assert "serviceContracts" in types["CustomerFilter"].fields


def test_schemas_share_declarations_but_no_state():
    @strawberry.type
    class Query:
        @strawberry.field
        def first_contract(self) -> ServiceContract | None:
            return None

    extension = declare_extension(fax=(str | None, stored("Its fax number.")))
    first_sdl = print_sdl(build_custom_schema(ServiceContract, extension, query=Query))
    assert "firstContract: ServiceContract" in first_sdl
    assert "fax: String" in first_sdl
    assert print_sdl(build_custom_schema()) == COMMITTED_SDL
    assert print_sdl(build_custom_schema(ServiceContract, extension, query=Query)) == first_sdl


def test_extension_can_index_and_search_existing_fields():
    extension = declare_extension(Project, indexed=["description", "site.postal_code", "status"])
    project = build_model([extension, declare_extension(Project, searched=["description"])]).types_by_name["Project"]
    assert {"description", "site.postalCode", "status"} <= {path.name for path in project.indexed_paths}
    assert [field.name for field in project.searched_fields] == ["name", "externalId", "description"]
    assert not build_model().types_by_name["Project"].field_paths["description"].is_indexed


@pytest.mark.parametrize(("root", "name"), [("query", "projects"), ("mutation", "create_rep")])
def test_custom_root_field_cannot_replace_builtin_field(root, name):
    custom_root = strawberry.type(type("Theirs", (), {name: strawberry.field(lambda: 1, graphql_type=int)}))
    with pytest.raises(TypeError, match=f"{root.title()} would have two fields named"):
        build_custom_schema(**{root: custom_root})


@pytest.mark.parametrize(
    ("annotation", "declaration", "expected_message"),
    [
        (int, None, "Risk.level has no value"),
        (dict, stored("A."), "Risk.level cannot be stored"),
        (int | str, stored("A."), "Risk.level cannot be stored"),
        (IntegerEnum, stored("A."), "Risk.level cannot be stored"),
        (LowercaseEnum, stored("A."), "values must be their names"),
        (list[str] | None, stored("A."), "empty but not null"),
        (Annotated[int, Indexed()], stored("A."), "Pass its traits to stored"),
        (Rep, stored("A."), "Declare it with parent"),
        (int, stored("A.", Indexed), "not a trait"),
        (int, stored("A.", Managed()), "not a trait"),
        (int, stored("A.", Searched()), "cannot be Searched, which is for str"),
        (date, stored("A.", Between(1, 2)), "cannot be Between"),
        (int, stored("A.", Indexed("x")), "has no subfields"),
        (Address, stored("A.", Indexed()), "one of street, city"),
        (Address, stored("A.", Indexed("city"), Indexed("region")), "only once"),
        (Money, stored("A.", default=1), "cannot have a default"),
        (int, stored("A.", default="1"), "invalid default"),
        (int | None, stored("A.", default=1), "its default must be null"),
        (Decimal, stored("A.", Between(1, 2), default=3), "outside 1 to 2"),
        (str, stored("A.", Matches("a+", "some a"), default="b"), "not some a"),
        (str, stored("A.", Unique(), default="a"), "cannot share a default"),
        (str, reference("A."), "must refer to one of"),
        (Org, reference("A."), "must refer to one of"),
        (ServiceContract, reference("A."), "a @record class that is in `types`"),
        (Initiative, reference("A."), "could expose private initiatives to other reps"),
        (Customer, owner("A."), "must refer to Rep"),
        (Project, parent("A."), "remove `public`"),
        (Rep, reference("A.", listed_as="reports"), "second list named Rep.reports"),
        (Rep, reference("A.", listed_as="role"), "two fields named role"),
        (Rep, reference("A.", listed_as="a b"), "Use a name such as"),
    ],
)
def test_invalid_field_is_reported_at_startup(annotation, declaration, expected_message):
    with pytest.raises(TypeError, match=expected_message):
        build_custom_schema(declare_public_type(level=(annotation, declaration)))


def declare_text_field():
    return str | None, stored("A.")


INVALID_TYPES = {
    "decorate it with @record": lambda: strawberry.type(declare_class()),
    "subclass of Node": lambda: declare_public_type(bases=()),
    "collides with the built-in type Project": lambda: declare_public_type("Project"),
    "Group is defined multiple times": lambda: declare_public_type("Group"),
    "plural is 'a b'": lambda: declare_public_type(plural="a b"),
    "two fields named risk": lambda: declare_public_type(plural="risk"),
    "two fields named projects": lambda: declare_public_type(plural="projects"),
    "Risk has no access rule": lambda: declare_private_type(rep=(Rep, reference("A."))),
    "Declare it with owner": lambda: declare_private_type(rep=(Rep, parent("A."))),
    "may not be null": lambda: declare_private_type(project=(Project | None, parent("A."))),
    "second parent or owner": lambda: declare_private_type(project=(Project, parent("A.")), rep=(Rep, owner("A."))),
    "name seq, which is already used": lambda: declare_public_type(seq=declare_text_field()),
    "name name, which is already used": lambda: declare_public_type(name=declare_text_field()),
    "name rep_id, which is already used": lambda: declare_public_type(
        rep=(Rep, owner("A.")), rep_id=declare_text_field()
    ),
    "in lower case": lambda: declare_public_type(dueDate=declare_text_field()),
    "two fields named isNull": lambda: declare_public_type(is_null=declare_text_field()),
    "More.website collides with the built-in field Customer.website": lambda: declare_extension(
        website=declare_text_field()
    ),
    "built-in field Risk.viewerCanUpdate": lambda: declare_public_type(viewer_can_update=declare_text_field()),
    "built-in field Customer.contacts": lambda: declare_extension(contacts=declare_text_field()),
    "built-in field Customer.parent.": lambda: declare_extension(parent=(Rep | None, reference("A."))),
    "built-in field Customer.parentId": lambda: declare_extension(parent_id=declare_text_field()),
    "built-in field Customer.root": lambda: declare_extension(root=declare_text_field()),
    "Customer.subsidiaries, which collides with that of Customer.parent": lambda: declare_public_type(
        customer=(Customer, reference("A.", listed_as="subsidiaries"))
    ),
    "only one reference to itself": lambda: declare_extension(
        referrer=(Customer | None, reference("A.", listed_as="x"))
    ),
    "could expose private projects": lambda: declare_extension(Project, previous=(Project | None, reference("A."))),
    "Customer.buyer refers to Contact and Contact.customer refers to Customer": lambda: declare_extension(
        buyer=(Contact | None, reference("A."))
    ),
    "which Org cannot have": lambda: declare_extension(Org, founder=(Rep | None, reference("A."))),
    "would both be ADDRESS_CITY": lambda: declare_extension(address_city=declare_text_field()),
    "needs a default": lambda: declare_extension(tier=(int, stored("A."))),
    "would change the owner of": lambda: declare_extension(Project, boss=(Rep | None, owner("A."))),
    "extends Money": lambda: declare_extension(Money),
    "Customer.fax is not a field": lambda: declare_extension(indexed=["fax"]),
    "has an index on country": lambda: declare_extension(indexed=["address.city"]),
    "cannot be Searched": lambda: declare_extension(searched=["tags"]),
}


@pytest.mark.parametrize("expected_message", INVALID_TYPES)
def test_invalid_type_is_reported_at_startup(expected_message):
    with pytest.raises((TypeError, DuplicatedTypeName), match=expected_message):
        build_custom_schema(INVALID_TYPES[expected_message]())

"""A FastAPI application that mounts salesgraph, and adds its own types, fields and tracing."""

import sys
from datetime import date, timedelta
from enum import StrEnum

import strawberry
from fastapi import FastAPI
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from strawberry.extensions.tracing import OpenTelemetryExtension

from salesgraph import (
    Between,
    Context,
    Customer,
    Indexed,
    Initiative,
    Money,
    Node,
    Project,
    Rep,
    SalesGraph,
    Unique,
    extend,
    parent,
    record,
    reference,
    stored,
)


@strawberry.enum(description="The costs that a warranty covers.")
class Cover(StrEnum):
    PARTS = "PARTS"
    FULL = "FULL"


@record(description="A warranty on a project's deliverables.", plural="warranties")
class Warranty(Node):
    cover: Cover = stored("The covered costs.", Indexed(), default=Cover.PARTS)
    expires_on: date = stored("The last day of coverage.", Indexed())
    serial: str | None = stored("The certificate's serial number.", Unique())
    price: Money | None = stored("The price that the customer paid.")
    project: Project = parent("The covered project.")
    inspector: Rep | None = reference("The claims inspector.", listed_as="inspectedWarranties")

    @strawberry.field(description="Whether `expiresOn` is in the past.")
    def expired(self) -> bool:
        return self.expires_on < date.today()


@record(description="An item in the org's catalog.", public=True)
class Product(Node):
    sku: str | None = stored("The stock keeping unit.", Unique())
    list_price: Money | None = stored("The price before any discount.")
    bundle: Product | None = reference("The bundle that includes it.", listed_as="components")


@record(description="A quantity of one product in an initiative.")
class LineItem(Node):
    quantity: int = stored("The number of units.", Between(1, 1_000_000), default=1)
    subtotal: Money | None = stored("The price of all units.")
    initiative: Initiative = parent("The initiative that sells the product.")
    product: Product = reference("The product that is sold.")


@extend(Initiative)
class InitiativeAdditions:
    product: Product | None = reference("The initiative's main product.")


@extend(Customer, indexed=["website"])
class CustomerAdditions:
    tier: int = stored("Priority, from 1 (highest) to 3.", Indexed(), Between(1, 3), default=3)


@strawberry.type
class Query:
    @strawberry.field(
        description="The number of the caller's warranties with `expiresOn` < `before`."
    )
    async def warranties_ending(self, info: strawberry.Info[Context], before: date) -> int:
        data = await info.context.execute(
            "query($day: Date) { warranties(filter: {expiresOn: {lt: $day}}) { totalCount } }",
            {"day": before.isoformat()},
        )
        return int(data["warranties"]["totalCount"])


READ_WARRANTY = "query($id: ID!) { warranty(id: $id) { expiresOn version } }"
SET_EXPIRY = """mutation($id: ID!, $day: Date!, $version: Int!) {
  updateWarranty(id: $id, input: {expiresOn: $day}, expectedVersion: $version) { __typename }
}"""


@strawberry.type
class Mutation:
    @strawberry.mutation(
        description="Add days to a warranty. Returns its new expiry date, or null if not found."
    )
    async def renew_warranty(
        self, info: strawberry.Info[Context], id: strawberry.ID, days: int
    ) -> date | None:
        data = await info.context.execute(READ_WARRANTY, {"id": id})
        warranty = data["warranty"]
        if warranty is None:
            return None
        expiry_date = date.fromisoformat(warranty["expiresOn"]) + timedelta(days=days)
        # With `expectedVersion`, a concurrent renewal causes a conflict instead of a lost update.
        variables = {"id": id, "day": expiry_date.isoformat(), "version": warranty["version"]}
        await info.context.execute(SET_EXPIRY, variables)
        return expiry_date


# Spans are written to stderr. Replace the exporter with your collector's.
tracer_provider = TracerProvider()
tracer_provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=sys.stderr)))

graph = SalesGraph(
    types=[Warranty, Product, LineItem, InitiativeAdditions, CustomerAdditions],
    query=Query,
    mutation=Mutation,
    extensions=[lambda: OpenTelemetryExtension(tracer_provider=tracer_provider)],
)

app = FastAPI(lifespan=graph.lifespan)
app.mount("/sales", graph)


@app.get("/")
def get_index() -> dict[str, str]:
    return {"graphql": "/sales/graphql"}

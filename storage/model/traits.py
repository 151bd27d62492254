"""Field traits and value types: the annotations with which `records.py` declares its storage."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, NewType, Self

# The key of a nested object's hash.
Link = NewType("Link", str)
# Microseconds since 1970, in UTC.
Instant = NewType("Instant", int)


class Tags(tuple[str, ...]):
    """A list of strings, stored in one hash field as JSON."""

    __slots__ = ()


class ExchangeRate(NamedTuple):
    """One unit of `currency` is worth `rate` of the org's currency."""

    currency: str
    rate: Decimal


class ExchangeRates(tuple[ExchangeRate, ...]):
    """A list of rates, stored in one hash field as JSON: `[["EUR", "1.08"]]`."""

    __slots__ = ()

    def __new__(cls, pairs: Iterable[Any] = ()) -> Self:
        rates = [ExchangeRate(currency, Decimal(rate)) for currency, rate in pairs]
        return super().__new__(cls, rates)


class FieldOption(NamedTuple):
    """One allowed value of a choice field. A retired one cannot be newly set."""

    value: str
    label: str
    is_retired: bool


class FieldOptions(tuple[FieldOption, ...]):
    """A list of options, stored in one hash field as JSON: `[["web", "Website", false]]`."""

    def __new__(cls, rows: Iterable[Any] = ()) -> Self:
        return super().__new__(cls, [FieldOption(*row) for row in rows])

    @cached_property
    def by_value(self) -> dict[str, FieldOption]:
        return {option.value: option for option in self}


@dataclass(frozen=True)
class Indexed:
    """Index the field for filters and sorting. For a nested object, `part` names its field."""

    part: str | None = None


@dataclass(frozen=True)
class Unique:
    """No two records of the type in an org have the same value. `any_case` ignores case."""

    any_case: bool = False


@dataclass(frozen=True)
class Searched:
    """`search` matches the words in the field, or with `phone`, any suffix of a phone number."""

    phone: bool = False


@dataclass(frozen=True)
class AffectsAuthorization:
    """The field affects authentication or visibility, so a change invalidates cached results."""


@dataclass(frozen=True)
class Managed:
    """The server sets the field. If `hidden`, the API and exports omit it."""

    hidden: bool = False


@dataclass(frozen=True)
class Nested:
    """The field links to a hash of the class `cls`, or to a free-form object if that is None."""

    cls: type | None = None


@dataclass(frozen=True)
class Matches:
    """The entire value must match `pattern`. `expected` describes it in the error message."""

    pattern: str
    expected: str

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern)


@dataclass(frozen=True)
class Between:
    """The number must be between `low` and `high`, inclusive."""

    low: float
    high: float


@dataclass(frozen=True)
class OrgDefault:
    """The default is the value of the org's field of the same name."""


@dataclass(frozen=True)
class DefaultsToNow:
    """The default is the time of the write."""


@dataclass(frozen=True)
class DaysBetween:
    """A computed field: the date field `end` minus the date field `start`."""

    start: str
    end: str

    def __get__(self, record: object, _cls: type) -> Any:
        if record is None:
            return self
        start = getattr(record, self.start)
        end = getattr(record, self.end)
        if start is None or end is None:
            return None
        return (end - start).days


@dataclass(frozen=True)
class LatestChildTime:
    """A computed field: the maximum of the DateTime `field_name` in the list `list_name`."""

    list_name: str
    field_name: str


class ReferenceKind(Enum):
    """The effect of a reference on access and deletion."""

    # It has no effect on access.
    NON_OWNING = auto()
    # The record is a child: it inherits its parent's access, and `cascade` deletes it.
    PARENT = auto()
    # The target rep and their managers can write the record. The whole org can read it.
    PUBLIC_OWNER = auto()
    # Only the target rep and their managers can read or write the record and its children.
    PRIVATE_OWNER = auto()

    @property
    def is_rep_owner(self) -> bool:
        return self in (ReferenceKind.PUBLIC_OWNER, ReferenceKind.PRIVATE_OWNER)


@dataclass(frozen=True)
class Refers:
    """The field stores the id of a `target` record.

    The target gets a list of its referrers, named `listed_as` or else their type's plural.
    """

    target: str
    kind: ReferenceKind = ReferenceKind.NON_OWNING
    listed_as: str | None = None
    # If set, deleting the target clears the field. Otherwise the reference prevents the deletion.
    weak: bool = False
    # If set, the target rep becomes a collaborator on the record's initiative.
    adds_collaborator: bool = False


@dataclass(frozen=True)
class Hierarchy:
    """Marks a nullable reference to the record's own type, by which its records form a forest.

    Writes reject a cycle, and imports and feeds write each record after the one it refers to.
    """

    # Whether the type has the field `root`, which can also be filtered and grouped by.
    has_root: bool = True


class AuthorRights(Enum):
    """The extra rights of the rep who created a record."""

    # The rules of ownership apply to the author as to anyone else.
    NONE = auto()
    # Any rep can create a record and then change it, regardless of its owner.
    CAN_WRITE = auto()
    # Only the author and admins can change the record.
    EXCLUSIVE = auto()

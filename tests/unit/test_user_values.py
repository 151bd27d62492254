"""A user resolver receives a record's timestamps exactly."""

from datetime import UTC, datetime, timedelta
from random import Random

import pytest

from salesgraph.resolvers.user_values import convert_timestamp


@pytest.mark.parametrize("year", [1, 1969, 2026, 2105, 2106, 9998])
def test_timestamp_is_exact_to_the_microsecond(year):
    rng = Random(year)
    for _ in range(1000):
        expected = datetime(year, 1, 1, tzinfo=UTC) + timedelta(microseconds=rng.randrange(365 * 86400 * 10**6))
        timestamp_us = (expected - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)
        assert convert_timestamp(timestamp_us) == expected

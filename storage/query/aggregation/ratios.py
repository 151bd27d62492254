"""Division with one rounding step, for the ratios and shares of reports."""

from decimal import Decimal

from salesgraph.storage.query.expressions import EXACT_CONTEXT

RATIO_DECIMAL_PLACES = 4


def divide_rounded(
    dividend: Decimal | int, divisor: Decimal | int, decimal_places: int = RATIO_DECIMAL_PLACES
) -> Decimal:
    """Return the exact quotient, rounded half to even. `divisor` must be positive."""
    dividend_numerator, dividend_denominator = dividend.as_integer_ratio()
    divisor_numerator, divisor_denominator = divisor.as_integer_ratio()
    numerator = dividend_numerator * divisor_denominator * 10**decimal_places
    denominator = dividend_denominator * divisor_numerator
    units, remainder = divmod(numerator, denominator)
    if 2 * remainder > denominator or (2 * remainder == denominator and units % 2):
        units += 1
    return EXACT_CONTEXT.scaleb(units, -decimal_places)


def compute_ratio(dividend: Decimal | int, divisor: Decimal | int) -> Decimal | None:
    """Return the rounded quotient, or None if `divisor` is not positive."""
    return divide_rounded(dividend, divisor) if divisor > 0 else None

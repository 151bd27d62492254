"""`forecast`: quotas, won and open amounts, and their ratios, for each rep and team."""

from datetime import date, timedelta
from decimal import Decimal
from fractions import Fraction
from random import Random

import pytest

from tests.support.websocket_client import Socket

TOTALS = "{ quota { amount } won { amount } open { amount } weighted { amount } attainment coverage winRate }"
FORECAST = f"query($period: Period!) {{ forecast(period: $period) {{ rep {{ id }} own {TOTALS} team {TOTALS} }} }}"
UPDATE_ORG = "mutation($input: OrgUpdate!) { updateOrg(input: $input) { __typename } }"
JANUARY = {"dates": {"from": "2026-01-01", "to": "2026-01-31"}}
RATES = {"USD": "1", "EUR": "1.0825", "JPY": "0.00671234"}
STAGE_PERCENTS = {"PROSPECT": 10, "QUALIFIED": 25, "PROPOSAL": 50}
MANAGERS = {"vp": None, "lead": "vp", "cy": "vp", "ann": "lead", "bob": "lead", "solo": None}


def get_forecast(client, period=JANUARY):
    """Return (own, team) by rep id, with each amount and ratio as a `Decimal`."""

    def parse_totals(totals):
        texts = {name: value["amount"] if isinstance(value, dict) else value for name, value in totals.items()}
        return {name: text and Decimal(text) for name, text in texts.items()}

    rows = client(FORECAST, period=period)["forecast"]
    return {row["rep"]["id"]: (parse_totals(row["own"]), parse_totals(row["team"])) for row in rows}


def create_quota(org, name, amount, start_date="2026-01-01", end_date="2026-03-31", currency="USD"):
    money = {"amount": amount, "currency": currency}
    return org.admin.create("SalesQuota", repId=f"rep:{name}", startDate=start_date, endDate=end_date, amount=money)


def create_deal(client, stage, amount, currency="USD", **fields):
    dates = {"dueDate": "2026-01-31"} | ({"closeDate": "2026-01-01"} if stage in ("WON", "LOST") else {})
    return client.create("Initiative", stage=stage, value={"amount": amount, "currency": currency}, **dates | fields)


@pytest.fixture
def reps(org):
    clients = {}
    for name, manager in MANAGERS.items():
        clients[name] = org.add_rep(name, "MANAGER" if name in MANAGERS.values() else "REP", clients.get(manager))
    return clients


def test_totals_and_ratios(org, reps):
    ann = reps["ann"]
    create_quota(org, "ann", "1000")
    create_deal(ann, "WON", "100")
    create_deal(ann, "WON", "7", closeDate="2026-02-01")
    create_deal(ann, "LOST", "50")
    create_deal(ann, "LOST", "50")
    create_deal(ann, "PROPOSAL", "400")
    create_deal(ann, "PROSPECT", "100", probability=33)
    (row,) = ann(FORECAST, period=JANUARY)["forecast"]
    assert row["own"] == row["team"]
    assert row["own"] == {
        "quota": {"amount": "344.44"},
        "won": {"amount": "100"},
        "open": {"amount": "500"},
        "weighted": {"amount": "233"},
        "attainment": "0.2903",
        "coverage": "2.0455",
        "winRate": "0.3333",
    }


def test_each_caller_gets_their_team_and_an_admin_gets_every_rep(org, reps):
    empty = dict.fromkeys(["quota", "won", "open", "weighted"], 0) | dict.fromkeys(
        ["attainment", "coverage", "winRate"]
    )
    assert get_forecast(reps["ann"]) == {"rep:ann": (empty, empty)}
    assert list(get_forecast(reps["lead"])) == ["rep:lead", "rep:ann", "rep:bob"]
    expected_ids = [f"rep:{name}" for name in ["admin", "vp", "lead", "ann", "bob", "cy", "solo"]]
    assert list(get_forecast(org.admin)) == expected_ids
    org.admin.update("rep:admin", managerId="rep:lead")
    assert list(get_forecast(org.admin)) == expected_ids


def test_shared_initiative_counts_only_for_its_owner(reps):
    project = {"name": "Survey", "milestones": [{"name": "Start", "assigneeId": "rep:ann"}]}
    create_deal(reps["solo"], "WON", "100", "CHF", projects=[project])
    assert reps["ann"]("{ initiatives { totalCount } }")["initiatives"] == {"totalCount": 1}
    assert get_forecast(reps["ann"])["rep:ann"][1]["won"] == 0


@pytest.mark.parametrize(
    ("source", "expected_null_fields"),
    [
        ("quota", {"quota", "attainment", "coverage"}),
        ("WON", {"won", "attainment", "coverage"}),
        ("PROPOSAL", {"open", "weighted", "coverage"}),
    ],
)
def test_missing_rate_is_an_error_in_each_dependent_field(org, reps, source, expected_null_fields):
    create_quota(org, "lead", "9000")
    create_deal(reps["lead"], "LOST", "1", "GBP")
    if source == "quota":
        create_quota(org, "ann", "10", currency="CHF")
    else:
        create_deal(reps["ann"], source, "10", "CHF")
    response = reps["lead"].post(FORECAST, {"period": JANUARY}).json()
    lead_row = response["data"]["forecast"][0]
    assert None not in lead_row["own"].values()
    assert {name for name, value in lead_row["team"].items() if value is None} == expected_null_fields
    assert {error["path"][-1] for error in response["errors"]} == expected_null_fields
    assert {error["extensions"]["currency"] for error in response["errors"]} == {"CHF"}


def test_reversed_period_is_rejected(org):
    error = org.admin.get_error(FORECAST, period={"dates": {"from": "2026-02-01", "to": "2026-01-31"}})
    assert (error["code"], error["field"]) == ("BAD_USER_INPUT", "period.dates")


def test_cached_response_follows_each_kind_of_write(org, reps):
    def get_team_amounts():
        totals = get_forecast(reps["lead"])["rep:lead"][1]
        assert get_forecast(reps["lead"])["rep:lead"][1] == totals
        return totals["quota"], totals["open"], totals["weighted"]

    assert get_team_amounts() == (0, 0, 0)
    create_quota(org, "ann", "90")
    assert get_team_amounts() == (31, 0, 0)
    step_id = org.admin.create("PipelineStep", stage="PROPOSAL", position=1, probability=80)
    create_deal(reps["ann"], "PROPOSAL", "10", stepId=step_id)
    assert get_team_amounts() == (31, 10, 8)
    org.admin.update(step_id, probability=60)
    assert get_team_amounts() == (31, 10, 6)
    org.admin.update("rep:ann", managerId="rep:vp")
    assert get_team_amounts() == (0, 0, 0)


def test_live_forecast_follows_writes_and_the_date(org, reps, clock):
    clock.set_time("2026-01-31T23:59:59Z")
    query = "subscription { live { forecast(period: {within: {unit: MONTH, from: 0, to: 0}}) { own %s } } }" % TOTALS  # noqa: UP031
    with Socket.from_client(reps["ann"]).subscribe(query) as socket:

        def receive_amounts():
            totals = socket.receive_data()["live"]["forecast"][0]["own"]
            return Decimal(totals["quota"]["amount"]), Decimal(totals["won"]["amount"])

        assert receive_amounts() == (0, 0)
        create_quota(org, "ann", "90")
        assert receive_amounts() == (31, 0)
        create_deal(reps["ann"], "WON", "5")
        assert receive_amounts() == (31, 5)
        clock.advance(seconds=1)
        assert receive_amounts() == (28, 0)


def test_won_converts_at_the_close_date_and_other_amounts_at_the_current_rate(org, reps):
    history = [{"currency": "EUR", "rate": "2"}, {"currency": "EUR", "rate": "3", "validFrom": "2026-02-01"}]
    org.admin(UPDATE_ORG, input={"exchangeRateHistory": history})
    create_quota(org, "ann", "90", currency="EUR")
    create_deal(reps["ann"], "WON", "10", "EUR")
    create_deal(reps["ann"], "PROPOSAL", "10", "EUR")
    own, _ = get_forecast(reps["ann"])["rep:ann"]
    assert [own[name] for name in ("quota", "won", "open", "weighted")] == [93, 20, 30, 15]


def compute_expected_totals(lines, rep_ids, first_date, last_date):
    """Compute the totals of `rep_ids` from import `lines` with fractions."""

    def convert_money(money):
        return Fraction(money["amount"]) * Fraction(RATES[money["currency"]]) if money else 0

    def round_ratio(dividend, divisor):
        return round(Fraction(dividend, divisor), 4) if divisor > 0 else None

    quota = won = open_amount = weighted = 0
    counts = {"WON": 0, "LOST": 0}
    for line in (line for line in lines if line["repId"] in rep_ids):
        if "endDate" in line:
            day_count = (line["endDate"] - line["startDate"]).days + 1
            overlap_count = max(0, (min(line["endDate"], last_date) - max(line["startDate"], first_date)).days + 1)
            share = convert_money(line["amount"]) * overlap_count / day_count
            quota += share if overlap_count == day_count else round(share, 2)
        elif line["stage"] in counts:
            if line["closeDate"] and first_date <= line["closeDate"] <= last_date:
                counts[line["stage"]] += 1
                won += convert_money(line["value"]) * (line["stage"] == "WON")
        elif line["dueDate"] and first_date <= line["dueDate"] <= last_date:
            percent = STAGE_PERCENTS[line["stage"]] if line["probability"] is None else line["probability"]
            open_amount += convert_money(line["value"])
            weighted += convert_money(line["value"]) * Fraction(percent, 100)
    return {"quota": quota, "won": won, "open": open_amount, "weighted": weighted} | {
        "attainment": round_ratio(won, quota),
        "coverage": round_ratio(open_amount, quota - won),
        "winRate": round_ratio(counts["WON"], counts["WON"] + counts["LOST"]),
    }


@pytest.mark.cache_matrix
def test_random_data_matches_plain_python(org, reps):
    random = Random(28)

    def draw_dates(count):
        return [date(2026, 1, 1) + timedelta(offset) for offset in sorted(random.sample(range(60), count))]

    def draw_money():
        amount = random.choice(["0", "-5.5", "0.0000001", "999.99", "12345678901234567890123456789.01", "3000"])
        return {"amount": amount, "currency": random.choice(list(RATES))}

    lines = []
    for name in MANAGERS:
        dates = draw_dates(2 * random.randrange(4))
        lines += [
            {"id": f"salesQuota:{name}-{start}", "repId": f"rep:{name}", "startDate": start, "endDate": end}
            | {"amount": draw_money()}
            for start, end in zip(dates[::2], dates[1::2])
        ]
    for index in range(150):
        line = {"id": f"initiative:{index}", "name": "Deal", "repId": f"rep:{random.choice(list(MANAGERS))}"}
        line |= {"stage": random.choice([*STAGE_PERCENTS, "WON", "LOST"]), "probability": random.choice([None, 0, 37])}
        line |= {name: random.choice([None, *draw_dates(5)]) for name in ("closeDate", "dueDate")}
        lines.append(line | {"value": random.choice([None, draw_money(), draw_money()])})
    rates = [{"currency": currency, "rate": rate} for currency, rate in RATES.items() if currency != "USD"]
    org.admin(UPDATE_ORG, input={"exchangeRates": rates})
    org.import_records(lines)
    reports = {"rep:vp": ["lead", "cy", "ann", "bob"], "rep:lead": ["ann", "bob"]}
    for first_date, last_date in [(date.min, date.max), draw_dates(1) * 2, *(draw_dates(2) for _ in range(5))]:
        period = {"dates": {"from": first_date.isoformat(), "to": last_date.isoformat()}}
        for client in org.admin, reps["lead"]:
            for rep_id, (own, team) in get_forecast(client, period).items():
                team_ids = {rep_id, *(f"rep:{name}" for name in reports.get(rep_id, ()))}
                assert own == compute_expected_totals(lines, {rep_id}, first_date, last_date)
                assert team == compute_expected_totals(lines, team_ids, first_date, last_date)

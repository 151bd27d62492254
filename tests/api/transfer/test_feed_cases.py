"""Irregular cells, headers and rows, as found in real exports."""

import pytest

from tests.support.feed_runner import build_column_csv

INVALID_DATES = ["5/25/7", "25 May", "May 1971", "1971", "26078", "31/02/1971", "--05-25", "soon"]
INVALID_AMOUNTS = ["n/a", "1.2M", "12 kg", "NaN", "about 5", "5-10", "1,23,4", "5%", "5-", "--5", "(-5)"]


@pytest.mark.parametrize(
    "plural, header, valid_cell, cells",
    [("contacts", "Birthdate", "1980-12-25", INVALID_DATES), ("customers", "Revenue", "€5", INVALID_AMOUNTS)],
)
def test_unparsable_cell_keeps_stored_value_with_a_warning(feed, plural, header, valid_cell, cells):
    assert feed(plural, build_column_csv(header, *cells)) == {"created": len(cells)}
    for line, cell in enumerate(cells, 2):
        assert f"Warning, line {line}: {header}:" in feed.stderr and repr(cell) in feed.stderr
    assert feed(plural, build_column_csv(header, *[valid_cell] * len(cells))) == {"updated": len(cells)}
    assert feed(plural, build_column_csv(header, *cells)) == {"unchanged": len(cells)}


def test_spreadsheet_serial_date_is_identified_in_warning(feed):
    feed("contacts", build_column_csv("Birthday", "29580"))
    assert "'29580' looks like a spreadsheet's day number" in feed.stderr


def test_placeholder_does_not_make_numeric_column_text(feed):
    assert feed("customers", build_column_csv("X", "N/A", "5"), "--map", "X=attributes.x") == {"created": 2}
    assert feed.query_records("customers", "attributes") == [None, {"x": 5}]
    assert "line 2: X: 'N/A' stands for no value" in feed.stderr


def test_report_lists_100_warnings_and_counts_the_rest(feed):
    feed("customers", build_column_csv("Revenue", *["n/a"] * 5, *(f"{n} kg" for n in range(120))))
    assert "lines 2, 3, 4 and 2 more" in feed.stderr
    assert feed.stderr.count("Warning, ") == 100 and "And 21 more warnings." in feed.stderr


@pytest.mark.parametrize("name", ["\u200bAlder Tools", "Al\u00adder Tools\u2060", "\u202aAlder Tools\u202c "])
def test_invisible_characters_do_not_create_duplicate_customer(feed, name):
    feed("customers", f"Company Name\n{name}\nZinc Works\n")
    assert feed("customers", "Company Name\nAlder Tools\n") == {"unchanged": 1}
    data = feed.org.admin('{ customers(filter: { name: { startsWith: "Alder" } }) { nodes { name } } }')
    assert data["customers"]["nodes"] == [{"name": "Alder Tools"}]


def test_joiner_inside_a_word_is_preserved(feed):
    feed("customers", "Name\nعلی\u200cرضا\n")
    assert feed.query_records("customers", "name") == ["علی\u200cرضا"]


def test_database_null_marker_is_empty_except_as_a_name(feed):
    feed("customers", "Name,Region\nHarbour Tools,Kent\n")
    feed("customers", "Name,Region,Website,Revenue\nHarbour Tools,NULL,\\N,null\nNULL,,,\n")
    assert feed.query_records("customers") == [{"name": "Harbour Tools"}, {"name": "NULL"}]
    feed("contacts", "Id,First Name,Last Name,AccountId\n1,Jo,Null,NULL\n2,JO,NULL,\n3,Jo,NULL,\n4,NULL,Lee,\n")
    assert feed.query_records("contacts", "name") == ["Jo Null", "JO NULL", "Jo", "Lee"]


def test_first_value_of_google_multi_value_cell_is_used(feed):
    feed(
        "contacts",
        "First Name,Last Name,E-mail 1 - Value,Phone 1 - Value,Address 1 - City,Address 1 - Region\n"
        "Ann,Lee,ann@example.com ::: lee@example.org,+1 555 0101 ::: +1 555 0102,Leeds ::: York, ::: Kent\n",
    )
    assert feed.query_records("contacts") == [
        {"name": "Ann Lee", "email": "ann@example.com", "phone": "+1 555 0101", "address": {"city": "Leeds"}}
    ]
    assert feed.stderr.count("the first is taken") == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_short_row_keeps_trailing_fields_unless_file_is_truncated(feed, encoding):
    header = "Name,Revenue,Currency Code,Website\n"
    feed("customers", header + "Harbour Tools,5,EUR,harbour.example\n")
    assert feed("customers", f"{header}Harbour Tools,600\nAlder Tools,7\n".encode(encoding)) == {
        "updated": 1,
        "created": 1,
    }
    assert "cut off" in feed("customers", f"{header}Harbour Tools,60".encode(encoding))[2]
    assert feed.query_records("customers") == [
        {"name": "Harbour Tools", "revenue": {"amount": "600", "currency": "EUR"}, "website": "harbour.example"},
        {"name": "Alder Tools", "revenue": {"amount": "7", "currency": "USD"}},
    ]


def test_empty_id_with_company_name_does_not_clear_reference(feed):
    feed("customers", "Id,Name\nh,Harbour Tools\n")
    feed("contacts", "Id,Name,AccountId,Company\n1,Ann,,Harbour Tools\n")
    assert feed.query_records("contacts", "customer") == [{"externalId": "h"}]


def test_file_is_read_as_the_specified_record_type(feed):
    feed("customers", "customerID,companyName,contactName,contactTitle,city\nH1,Harbour Tools,Ann Lee,Buyer,Leeds\n")
    assert feed.query_records("customers") == [
        {"externalId": "H1", "name": "Harbour Tools", "address": {"city": "Leeds"}}
    ]


@pytest.mark.parametrize(
    "content",
    [
        "Account: Account Name,Contact: First Name,Contact: Last Name\nHarbour Tools,Ann,Lee",
        "Account: Account ID,Contact: Contact ID,Contact: Full Name\nh,1,Ann Lee",
        "Record ID,First Name,Last Name,Email,Associated Company\n1,Ann,Lee,a@x.example,Harbour Tools",
    ],
)
def test_contact_company_is_matched_under_crm_report_headers(feed, content):
    feed("customers", "Account: Account ID,Account: Account Name\nh,Harbour Tools")
    feed("contacts", content)
    assert feed.query_records("contacts", "customer") == [{"externalId": "h"}]


def test_date_is_assembled_from_three_columns(feed):
    rows = ["1980,12,25", "1980,Feb,1", ",4,12", "1980,13,5", "80,1,2", "1980,4,", ",,", "1980,12,1980-12-24"]
    lines = [f"{index},A,{row}" for index, row in enumerate(rows)]
    feed("contacts", "\n".join(["Id,Name,Birth Year,Birth Month,Birth Day", *lines]))
    expected = ["1980-12-25", "1980-02-01", None, None, "1980-01-02", None, None, "1980-12-24"]
    assert feed.query_records("contacts", "birthDate") == expected
    assert feed.stderr.count("Warning, ") == 3


def test_fallback_column_supplies_missing_email_or_phone(feed):
    content = (
        "Name,Email - Home,Email - Work,Mobile,Phone\nAnn,home@x.example,,0101,\nBo,b@x.example,bo@x.example,0102,0103"
    )
    assert feed("contacts", content) == {"created": 2}
    assert feed("contacts", content) == {"unchanged": 2}
    assert feed.query_records("contacts") == [
        {"name": "Ann", "email": "home@x.example", "phone": "0101"},
        {"name": "Bo", "email": "bo@x.example", "phone": "0103"},
    ]
    feed("contacts", content, "--map", "Phone=phone")
    assert feed.query_records("contacts", "phone") == [None, "0103"]


def test_honorific_is_not_stored_as_job_title(feed):
    assert feed("contacts", build_column_csv("Title", "Buyer", "Sr. Buyer", "Mrs.")) == {"created": 3}
    assert feed("contacts", build_column_csv("title", "Prof. Dr.", "", "Mrs.")) == {"unchanged": 3}
    assert "Not stored: 'title'" in feed.stderr
    assert feed.query_records("contacts", "title") == ["Buyer", "Sr. Buyer", None]


@pytest.mark.parametrize(
    "content, expected",
    [
        ("Name,Email,Phone\nAnn Lee,,555 0101", {"name": "Ann Lee", "phone": "555 0101"}),
        ("First Name,Last Name,Phone\nAnn,Lee,555 0101", {"name": "Ann Lee", "phone": "555 0101"}),
        ("Id,Email\n1,ann@example.com", {"externalId": "1", "name": "ann@example.com", "email": "ann@example.com"}),
        ("Name,Email,Phone\n,,555 0101", {"name": "555 0101", "phone": "555 0101"}),
        ("Name,Email\nAnn,Ann Lee <ann@example.com>", {"name": "Ann", "email": "ann@example.com"}),
    ],
)
def test_contact_is_created_from_partial_row(feed, content, expected):
    assert feed("contacts", content) == {"created": 1}
    assert feed("contacts", content) == {"unchanged": 1}
    assert feed.query_records("contacts") == [expected]


def test_row_without_name_does_not_rename_contact(feed):
    feed("contacts", "Id,Name\n1,Ann Lee")
    assert feed("contacts", "Id,Name,Email\n1,,ann@example.com") == {"updated": 1}
    assert feed.query_records("contacts", "name") == ["Ann Lee"]


def test_row_without_email_does_not_match_same_name_contact_with_email(feed):
    content = "Name,Email,Phone\nAnn Lee,ann@example.com,0101\nAnn Lee,,0102"
    assert feed("contacts", content) == {"created": 2}
    assert feed("contacts", content) == {"unchanged": 2}


def test_invalid_email_is_neither_stored_nor_matched(feed):
    content = "Name,Email\nAnn Lee,ann\xa0@example.com\nBo Reed,bo@harbour tools\nCy,n/a\nDi,n/a"
    assert feed("contacts", content) == {"created": 4}
    assert "line 3: Email: 'bo@harbour tools' is not one email address" in feed.stderr
    assert feed("contacts", content) == {"unchanged": 4}
    assert feed.query_records("contacts", "email") == [None] * 4


def test_contact_with_invalid_stored_email_is_matched_by_name(feed):
    feed.org.admin.create("Contact", name="Bo Reed", email="bo@harbour tools")
    assert feed("contacts", "Name,Email\nBo Reed,bo@harbour tools") == {"unchanged": 1}


def test_markdown_code_fence_is_not_a_record(feed):
    assert feed("customers", "```csv\nName\nAlder\nBirch\n```\n") == {"created": 2}
    assert feed.query_records("customers", "name") == ["Alder", "Birch"]

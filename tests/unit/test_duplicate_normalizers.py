"""The keys by which duplicates match, for one string and for arrays."""

import random

import pyarrow as pa
import pytest

from salesgraph.storage.query.duplicates.bulk_normalization import build_bulk_converter
from salesgraph.storage.query.duplicates.normalizers import COMPANY_NAME, EMAIL, PERSON_NAME, PHONE, WEBSITE

BLANK_VALUES = [None, "", "  ", "-", "...", "?!", "—", "\u00a0", "@", "()"]
VALUES_BY_KEY = {
    EMAIL: {
        "ann@acme.com": ["Ann@ACME.com", " ann@acme.com\n", "mailto:ann@acme.com", "Ann Lée <ann@acme.com>"],
        "a.nn+x@acme.com": ["A.nn+x@acme.com"],
        "zoë@acme.com": ["ZOË@acme.com", "zoe\u0308@acme.com"],
        None: ["n/a", "none", "-@-", "ann@"],
    },
    WEBSITE: {
        "acme.com": [
            *("acme.com", "WWW.Acme.COM", " https://www.acme.com/ ", "http://acme.com:8080/a?b=c@d.org#e"),
            *("acme.com.", "acme.com./a", "//acme.com", "http//acme.com", "http:/acme.com", "https:\\\\acme.com"),
            *("ftp://user:secret@acme.com", "acme.com?next=http://other.com", "acme.com (old)", "acme.com:443"),
        ],
        "shop.acme.com": ["https://shop.acme.com"],
        "wwwacme.com": ["wwwacme.com"],
        "httpbin.org": ["httpbin.org"],
        "münchen.de": ["www.MÜNCHEN.de"],
        None: ["n/a", "http://", "www.", "https://www./", "none"],
    },
    PHONE: {
        "5550100199": ["(555) 010-0199", "555.010.0199", "Tél: 555 010 0199", "５５５-010-0199", "٥٥٥ 010 0199"],
        "1555010019912": ["+1 555 010 0199 x12"],
        None: ["n/a", "000-000-0000", "нет"],
    },
    PERSON_NAME: {
        "zoeoneil": ["Zoë O'Neil", "ZOE O’NEIL", "zoe  oneil.", "Zoe\u0308 O-Neil"],
        "lukaszstrauss": ["Łukasz Strauß"],
        "mariasa": ["Maria Sá"],
        "иван": ["ИВАН"],
    },
    COMPANY_NAME: {
        "acme": [
            *("Acme", "ACME, Inc.", "Acme L.L.C.", "Acme GmbH & Co. KG", "Acmé S.A.", "Acme S. A.", "Acme A/S"),
            *("Acme Pty Ltd", "Acme (Pty) Ltd.", "Acme Co., Ltd.", "Acme Sp. z o.o.", "Acme S.A. de C.V.", "Acme™"),
            *("Acme S.à r.l.", "Acme and Company", "Acme Private Limited", "Acme B.V. ", "株式会社Acme"),
        ],
        "cisco": ["Cisco"],
        "visa": ["Visa", "Visa Inc"],
        "limited": ["Limited"],
        "incmagazine": ["Inc. Magazine"],
        "acmeholdings": ["Acme Holdings Ltd"],
        "华为": ["华为有限公司"],
    },
}
NORMALIZER_NAMES = ["email", "website", "phone", "person name", "company name"]


@pytest.mark.parametrize("normalizer", VALUES_BY_KEY, ids=NORMALIZER_NAMES)
def test_values_have_the_expected_keys(normalizer):
    expected = dict.fromkeys(BLANK_VALUES)
    expected |= {value: key for key, values in VALUES_BY_KEY[normalizer].items() for value in values}
    assert {value: normalizer.normalize_value(value) for value in expected} == expected


@pytest.mark.parametrize("normalizer", VALUES_BY_KEY, ids=NORMALIZER_NAMES)
def test_bulk_conversion_equals_conversion_of_each_value(normalizer):
    generator = random.Random(1)
    examples = [value for values in VALUES_BY_KEY[normalizer].values() for value in values]
    values = [*BLANK_VALUES, *examples, *(f"a{chr(code)}1@b.c" for code in range(0x300))]
    for _ in range(3000):
        left, right = generator.choices(examples, k=2)
        infix = generator.choice(["", " ", chr(generator.randrange(128)), chr(generator.randrange(0x250))])
        values.append(left[: generator.randrange(30)] + infix + right[generator.randrange(15) :])
    converter = build_bulk_converter(normalizer)
    strings = pa.array(values, pa.string())
    accepted = strings.filter(converter.select(strings))
    assert len(accepted) > 1000
    for array in accepted, accepted.slice(7, 100), accepted.slice(0, 0), pa.array(["", ""]):
        assert converter.convert(array).to_pylist() == list(map(normalizer.normalize_value, array.to_pylist()))


def test_accented_latin_names_are_converted_in_bulk():
    assert build_bulk_converter(PERSON_NAME).select(pa.array(["José Núñez", "Łukasz Dvořák", "Søren Ünal"])).all()

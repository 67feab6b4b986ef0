"""Dialects, encodings and number formats of CSV files."""

import re

import pytest

import jaxfqe as fqe
from tests.io.tables.logs import (
    CLINIC_CSV,
    TRANSITIONS,
    join_notes,
    list_transitions,
    make_clinic_frame,
)

HEADER, BODY = CLINIC_CSV.split("\n", 1)
GERMAN_CSV = CLINIC_CSV.replace(",", ";").replace(".", ",")


def replace_flags(true, false):
    return CLINIC_CSV.replace(",1\n", f",{true}\n").replace(",0\n", f",{false}\n")


def replace_times(*times):
    frame = make_clinic_frame()
    return frame.assign(date=[times[step] for step in frame.pop("step")])[::-1].to_csv(index=False)


FORMAT_VARIANTS = {
    "semicolons": CLINIC_CSV.replace(",", ";"),
    "tabs": CLINIC_CSV.replace(",", "\t"),
    "pipes": CLINIC_CSV.replace(",", "|"),
    "decimal commas": GERMAN_CSV,
    "quoted decimal commas": make_clinic_frame().to_csv(index=False, decimal=","),
    "thousands": CLINIC_CSV.replace("1000.5", '"1,000.5"'),
    "German thousands": GERMAN_CSV.replace("1000,5", "1.000,5"),
    "typographic minus": CLINIC_CSV.replace("-", "\u2212"),
    "negatives in brackets": re.sub(r"-([0-9.]+)", r"(\1)", CLINIC_CSV),
    "trailing minus": re.sub(r"-([0-9,]+)", r"\1-", GERMAN_CSV),
    "BOM": CLINIC_CSV.encode("utf-8-sig"),
    "UTF-16": CLINIC_CSV.replace(",", "\t").encode("utf-16"),
    "CRLF": CLINIC_CSV.replace("\n", "\r\n"),
    "CR": CLINIC_CSV.replace("\n", "\r"),
    "no final newline": CLINIC_CSV.strip(),
    "title": "Clinic, spring 2024\n\n" + CLINIC_CSV,
    "padded title": "Clinic;;;;;;\n;;;;;;\n" + GERMAN_CSV,
    "Excel's hint": "sep=;\n" + GERMAN_CSV,
    "blank rows": CLINIC_CSV.replace("\nbob", "\n\n,,,,,,\n  \nbob") + "\n\n",
    "spaces": CLINIC_CSV.replace(",", " , "),
    "headers": " Patient ID,STEP,State,Action ,Reward,Next State,Terminated\n" + BODY,
    "all quoted": make_clinic_frame().to_csv(index=False, quoting=1),
    "index": make_clinic_frame().to_csv(),
    "trailing separators": CLINIC_CSV.replace("\n", ",,\n"),
    "notes": make_clinic_frame().assign(note='said "ow",\nthen left').to_csv(index=False),
    "decomposed accents": CLINIC_CSV.replace("é", "e\u0301", 1),
    "TRUE": replace_flags("TRUE", "FALSE"),
    "yes": replace_flags("Yes", "no"),
    "only true flags": replace_flags("x", ""),
    "ISO dates": replace_times("2023-12-31", "2024-01-02", "2024-02-01"),
    "time zones": replace_times("2024-01-01T12:00+05:00", "2024-01-01T08:00Z", "2024-01-01T09:00Z"),
    "European dates": replace_times("31.12.2023", "2.1.2024", "1.2.2024"),
    "American dates": replace_times("12/31/23 9:00 AM", "12/31/23 1:00 PM", "1/2/24 8:00 AM"),
    "month names": replace_times("5 Mar 2024", "1 Apr 2024", "20 Apr 2024"),
    "numbered visits": replace_times("visit 9", "visit 10", "visit 11"),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", FORMAT_VARIANTS)
def test_format_variant_gives_the_same_transitions(name, read_csv):
    assert list_transitions(read_csv(FORMAT_VARIANTS[name])) == TRANSITIONS


AMBIGUOUS_FILES = {
    "code page": (CLINIC_CSV.encode("cp1252"), "line 2 is not UTF-8", {"encoding": "cp1252"}),
    "day or month": (
        replace_times("01/03/2024", "02/02/2024", "03/02/2024"),
        "whether day or month comes first",
        {"day_first": False},
    ),
    "no header": (BODY, "cannot identify the action column", {"names": HEADER.split(",")}),
}


@pytest.mark.parametrize("name", AMBIGUOUS_FILES)
def test_ambiguity_raises_until_an_option_resolves_it(name, read_csv):
    content, message, layout = AMBIGUOUS_FILES[name]
    with pytest.raises(ValueError, match=message):
        read_csv(content)
    assert list_transitions(read_csv(content, **layout)) == TRANSITIONS


@pytest.mark.parametrize("content", ["a;r\n0;1,250\n1;2\n", "a\tr\n0\t1,250\n1\t2\n"])
def test_ambiguous_thousands_separator_is_not_guessed(content, read_csv):
    with pytest.raises(ValueError, match="row 2, column 'r' is '1,250', whose separator"):
        read_csv(content)
    assert read_csv(content, decimal=",").reward.tolist() == [1.25, 2]
    assert read_csv(content, decimal=".").reward.tolist() == [1250, 2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-1.25", "", "row 3, column 'reward' is empty"),
        ("-1.25", "NA", "row 3, column 'reward' is 'NA', but a value is required"),
        ("-1.25", "#DIV/0!", "row 3, column 'reward' is '#DIV/0!'"),
        ("-1.25", "-1.2.5", "row 3, column 'reward' is '-1.2.5', which is not a number"),
        ("-1.25", "inf", "row 3, column 'reward' is 'inf', which is too large or infinite"),
        ("-1.25", '"-1,25"', "row 3, column 'reward' is '-1,25', but other numbers"),
        ("bob", "", "row 5, column 'patient' is empty"),
        ("ann,1,sévère", "ann,1,#REF!", "row 3, column 'state' is '#REF!', which is an error"),
        ("sévère,treat", "sévère,", "row 3, column 'action' is empty"),
        ("cy,0,mild", "cy,0,Mild", "row 6, column 'state' is 'Mild', and other rows have"),
        ("ann,2", "ann,1", "row 4, column 'step' is '1', as is row 3 of the same episode"),
        ("ann,2", "ann,", "row 4, column 'step' is empty"),
        ("dead,1", "dead,maybe", "row 5, column 'terminated' is 'maybe', which is not a flag"),
        ("dead,1", "dead,", "row 5, column 'terminated' is empty"),
        ("-1.25,mild,0", "-1.25,mild,1", "row 3, column 'terminated' is '1', but its episode"),
        ("dead,1", "dead", "row 5 has 6 columns, but row 1 has 7"),
        ("dead,1", "dead,1,1", "row 5 has 8 columns, but row 1 has 7"),
        ("next_state", "reward", "'reward' and 'reward' could each be the reward"),
        ("cy,1,", "Total,1,", "row 7 is a row of totals"),
    ],
)
def test_invalid_cell_is_reported_by_row_and_column(old, new, message, read_csv):
    with pytest.raises(ValueError, match=re.escape(message)):
        read_csv(CLINIC_CSV.replace(old, new))


def test_row_numbers_match_a_spreadsheet(read_csv):
    content = "Title\n\n" + CLINIC_CSV.replace("\nbob", "\n\nbob")
    data = read_csv(content)
    assert data.labels.rows.tolist() == [4, 5, 6, 8, 9, 10]
    assert "Skipped 2 rows above the table" in join_notes(data)
    with pytest.raises(ValueError, match="row 9, column 'reward'"):
        read_csv(content.replace("0.25", "?"))


def test_unclosed_quote_raises_instead_of_dropping_rows(read_csv):
    with pytest.raises(ValueError, match="row 2, column 3 opens a quote"):
        read_csv('action,reward,note\n0,1,"5 ft\n1,2,x\n0,3,6 in"\n1,4,y\n')


def test_fraction_after_many_integers_is_not_rounded(read_csv):
    data = read_csv("action,reward\n" + "0,1\n" * 5000 + "0,0.5\n")
    assert data.reward[-1] == 0.5


def test_identifiers_are_not_converted_to_numbers(read_csv):
    ids = ["007", "7", "1e3", "1000", "9007199254740993", "9007199254740992"]
    data = read_csv("episode,action,reward\n" + "".join(f"{name},0,1\n" for name in ids))
    assert sorted(data.labels.episodes) == sorted(ids)


def test_byte_order_mark_overrides_encoding(read_csv):
    assert (
        list_transitions(read_csv(CLINIC_CSV.encode("utf-8-sig"), encoding="cp1252")) == TRANSITIONS
    )


def test_group_names_above_a_wide_header_are_skipped(read_csv):
    data = read_csv("Visits,,Scores,\naction_1,action_2,reward_1,reward_2\n0,1,2,3\n")
    assert data.reward.tolist() == [2, 3]


def test_vector_components_are_sorted_numerically(read_csv):
    data = read_csv("obs_10,obs_2,obs_1,action,reward\n10.5,2.5,1.5,0,1\n")
    assert data.observation.tolist() == [[1.5, 2.5, 10.5]]


def test_policy_accepts_two_spellings_of_a_state(read_csv, write_file):
    policy_path = write_file(
        "state,action,p\nMild,wait,0.75\nmild,treat,0.25\nsévère,wait,1\n", "rules.csv"
    )
    data = read_csv(CLINIC_CSV)
    mild_id = data.labels.states.tolist().index("mild")
    assert fqe.io.read_policy(policy_path, data)[mild_id].tolist() == [0.25, 0.75]

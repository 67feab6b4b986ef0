"""Excel workbooks, as people edit them."""

import datetime

import openpyxl
import pytest

import jaxfqe as fqe
from tests.io.tables.logs import TRANSITIONS, join_notes, list_transitions, make_clinic_frame


@pytest.fixture
def sheet():
    frame, sheet = make_clinic_frame(), openpyxl.Workbook().active
    for row in [frame.columns, *frame.itertuples(index=False)]:
        sheet.append(list(row))
    return sheet


@pytest.fixture
def read_sheet(sheet, tmp_path):
    def read(**layout):
        sheet.parent.save(tmp_path / "log.xlsx")
        return fqe.read(tmp_path / "log.xlsx", **layout)

    return read


def test_title_margins_and_blank_rows_are_skipped(sheet, read_sheet):
    sheet.insert_rows(5)
    sheet.insert_rows(1, 2)
    sheet.insert_cols(1)
    sheet["A1"] = "Clinic log"
    data = read_sheet()
    assert list_transitions(data) == TRANSITIONS
    assert data.labels.rows.tolist() == [4, 5, 6, 8, 9, 10]


def test_merged_cell_applies_to_each_of_its_rows(sheet, read_sheet):
    sheet.merge_cells("A2:A4")
    assert list_transitions(read_sheet()) == TRANSITIONS


def test_cell_types_do_not_affect_the_result(sheet, read_sheet):
    for row in range(2, 8):
        sheet[f"B{row}"] = datetime.date(2024, 1, 9 + sheet[f"B{row}"].value)
        sheet[f"G{row}"] = bool(sheet[f"G{row}"].value)
    sheet["E3"] = "-1,25"
    assert list_transitions(read_sheet()) == TRANSITIONS


def test_sheet_is_selected_by_its_header_or_name(sheet, read_sheet):
    sheet.parent.create_sheet("Notes", 0).append(["Exported on Monday"])
    assert "Read the sheet 'Sheet'" in join_notes(read_sheet())
    sheet.parent.copy_worksheet(sheet)["E2"] = 7
    with pytest.raises(ValueError, match="'Sheet' and 'Sheet Copy' could each be the table"):
        read_sheet()
    assert read_sheet(sheet="Sheet Copy").reward[0] == 7
    with pytest.raises(ValueError, match="`sheet` is 'Log', but must be 'Notes'"):
        read_sheet(sheet="Log")


@pytest.mark.parametrize("error", ["#DIV/0!", "#N/A"])
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_formula_error_in_a_policy_is_not_zero(error, suffix, tmp_path):
    rows = [["state", "p_wait", "p_treat"], ["mild", "1", error], ["sévère", "0", "1"]]
    path, workbook = tmp_path / f"policy.{suffix}", openpyxl.Workbook()
    if suffix == "csv":
        path.write_text("\n".join(map(",".join, rows)), "utf-8")
    else:
        for row in rows:
            workbook.active.append(row)
        workbook.save(path)
    with pytest.raises(ValueError, match=f"row 2, column 'p_treat' is '{error}'"):
        fqe.io.read_policy(path, fqe.read(make_clinic_frame()))

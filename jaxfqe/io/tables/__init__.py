"""Conversion of tables to episodes and policies.

    files, frames, json_rows              a file or data frame -> a `RawTable` of unparsed cells
    delimited, workbooks, grids           the same for a grid of text with a header somewhere
    roles, wide                           the role of each column
    parsing, variables, dates             cells -> numbers, flags, ids and times
    grouping, steps, ends                 rows -> episodes -> transitions and termination flags
    log                                   the pipeline of the above
    policy_columns, policy_tables         target policies for such a log

Arrow imports pandas when it first converts a Python value, which takes as long as reading a million
rows. The code path of a regular CSV file therefore passes it only options, and reads its results
through DLPack.
"""

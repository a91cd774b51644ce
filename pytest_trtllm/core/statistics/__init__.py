"""Typed records of the statistics that a verdict keeps in `Verdict.data` and in results.json.

A task builds a record and puts `record.to_data()` into a finding. The data of a verdict is the
union of the keys of its records. Reports, `compare` and judging again get a record back with
`SomeRecord.from_data(data)`, or with `SomeRecord.find(data)` where the verdict may have none.
"""

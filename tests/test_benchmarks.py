"""The speed suite is complete and runs. No test looks at how long anything takes."""

import inspect
import re

import jaxdelay as jd
from benchmarks import suite


def test_the_suite_has_a_case_for_every_public_function():
    titles = " ".join(case.function for module in suite.MODULES for case in suite.listed(module))
    functions = {name for name in jd.__all__ if inspect.isfunction(getattr(jd, name))}
    assert len(functions) > 25 and functions - set(re.findall(r"\w+", titles)) == set()


def test_a_case_gives_a_row_for_each_call_beside_its_alternative():
    index = next(k for k, case in enumerate(suite.listed("files")) if case.function == "read_log")
    ours, *others = suite.rows("files", index, skipped=set())
    assert (
        ours["call"] == "plain" and ours["ratio"] == min(row["warm ms"] for row in others) / ours["warm ms"]
    )

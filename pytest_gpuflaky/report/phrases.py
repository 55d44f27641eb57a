"""Sentences and figures that every format of the report words the same way."""

from pytest_gpuflaky.report.findings import counted, duration
from pytest_gpuflaky.report.model import QuarantineRow, Report, TestSummary


def percent(share: float) -> str:
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}"


def interval(test: TestSummary) -> str:
    return " to ".join(map(percent, test.interval))


def span(first: str, last: str) -> str:
    return f"on {first[:10]}" if first[:10] == last[:10] else f"from {first[:10]} to {last[:10]}"


def coverage(report: Report) -> str:
    errors = sum(incident.count for incident in report.incidents)
    found = (
        f"{counted(errors, 'incident')} in {counted(len(report.tests), 'test')}"
        if errors
        else "no GPU errors"
    )
    return (
        f"{counted(report.runs, 'run')} {span(report.first_run or '', report.last_run or '')}, with {found}."
    )


def quarantine_size(report: Report) -> str:
    if not report.quarantine:
        return "The quarantine is empty. To add a test: gpuflaky add TEST --issue REF --reason TEXT"
    entries = counted(len(report.quarantine), "entry", "entries")
    if report.quarantined_share is None:
        return f"{entries}. Their share of the suite will show after a recorded run."
    return (
        f"{entries}, covering {report.quarantined_tests:,} of {counted(report.suite_size, 'test')} "
        f"({percent(report.quarantined_share)} of the suite)."
    )


def retry_cost(report: Report) -> str:
    if not report.retried_tests:
        return "No test was retried."
    cost = f"Retrying {counted(report.retried_tests, 'failure')} took {duration(report.retry_seconds)}"
    return cost + (
        f", in runs that took {duration(report.run_seconds)} in all." if report.run_seconds else "."
    )


def reason(row: QuarantineRow) -> str:
    remarks = ["marker"] * (row.source == "marker") + [f"only with {row.when}"] * bool(row.when)
    return f"{row.reason} ({', '.join(remarks)})".strip() if remarks else row.reason


def age(row: QuarantineRow) -> str:
    return "unknown" if row.age_days is None else counted(row.age_days, "day")


def expiry(row: QuarantineRow) -> str:
    return f"{row.expires} (expired)" if row.expired else row.expires or "never"

"""A run in which every text that users control tries to be something else."""

from dataclasses import replace

from report.histories import attempt, error, incident, machine, quarantined, run

from pytest_gpuflaky.records.model import Notice, SourceLine

TEXT = (
    '</noscript></pre></script><script>window.ran=1</script><img src=x onerror="window.ran=1">'
    " `` ``` [go](javascript:ran=1)"
    " | **bold** ![i](https://x.example/i.png)\x1b[2J\x07\x00\x9b\u202e\r\n::error::a\n  ::stop-commands::b\n"
    "```\n# heading\n##[error]c ]]> %0A"
)
LINK = "javascript:window.ran=1"
NODEID = f"t.py::a[{TEXT}]"


def hostile_run(days_ago=1):
    met = replace(error(700), name=TEXT, message=TEXT, signature=TEXT)
    line = SourceLine(TEXT, 1, TEXT)
    failure = replace(
        attempt("blocking", 700), error=met, message=TEXT, traceback=TEXT, blamed=line, health=(TEXT,)
    )
    tests = [
        incident(NODEID, "broken", attempts=(failure, failure), cause=TEXT, issue=LINK, worker=TEXT),
        incident(f"::error::{TEXT}"),
        incident("t.py::h", "hardware", 214),
        quarantined(f"t.py::q[{TEXT}]", 1, 1, "marker", reason=TEXT, issue=LINK),
        quarantined("t.py::r", source="marker", issue='https://x.example/"onmouseover="ran=1)[a](b'),
    ]
    return run(days_ago, tests, environment=machine(TEXT, ci_job_url=LINK), notices=[Notice(TEXT, "error")])


def assert_harmless_in_a_log(text):
    assert all(line.isprintable() and not line.lstrip().startswith("::") for line in text.split("\n"))
    assert "##[" not in text

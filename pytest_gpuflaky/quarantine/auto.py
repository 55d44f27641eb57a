"""`--gpuflaky-auto-quarantine`: add a run's flaky tests to the registry."""

from dataclasses import replace
from datetime import timedelta

from pytest_gpuflaky.errors.model import GpuError
from pytest_gpuflaky.errors.selectors import normalise_selector, selects
from pytest_gpuflaky.problems import InputError
from pytest_gpuflaky.quarantine.entry import Entry
from pytest_gpuflaky.quarantine.links import Links
from pytest_gpuflaky.quarantine.matching import literal_test
from pytest_gpuflaky.quarantine.values import read_text, utc_today
from pytest_gpuflaky.records.model import Notice, RunRecord, TestRecord
from pytest_gpuflaky.settings import Settings

MAX_FLAKES = 10
LIFETIME = timedelta(days=30)


def auto_quarantine(record: RunRecord, settings: Settings) -> list[Notice]:
    """Never raises: a registry that cannot be written must not change the run's result."""
    if not settings.auto_quarantine:
        return []
    flaky = {test.nodeid: test for test in record.tests if test.verdict == "flaky"}
    if len(flaky) > MAX_FLAKES:
        text = (
            f"Nothing was added to the quarantine: {len(flaky)} tests flaked, and more than {MAX_FLAKES} "
            "in one run points to the machine or to a shared cause. `gpuflaky doctor` checks the machine."
        )
        return [Notice(text)]
    entries = [_entry_for(test) for test in flaky.values() if test.quarantine is None]
    try:
        return _add(entries, settings) if entries else []
    except InputError as error:
        return [Notice(f"Nothing was added to the quarantine. {error}")]


def _entry_for(test: TestRecord) -> Entry:
    errors = [attempt.error for attempt in test.attempts if attempt.error]
    return Entry(
        test=literal_test(test.nodeid),
        reason="flaky: failed, then passed in a fresh process",
        error=tuple(dict.fromkeys(map(_selector_for, errors))),
        expires=utc_today() + LIFETIME,
        signature=read_text(errors[0].signature) if errors else "",
    )


def _selector_for(error: GpuError) -> str:
    """The narrowest selector that the registry accepts for this error."""
    try:
        selector = normalise_selector(error.name if error.code is None else str(error.code))
    except ValueError:
        return error.category
    return selector if selects((selector,), error) else error.category


def _add(entries: list[Entry], settings: Settings) -> list[Notice]:
    from pytest_gpuflaky.quarantine.editing import edit_registry

    added = []
    with edit_registry(settings.registry) as editor:
        issues = {entry.signature: entry.issue for entry in editor.entries if entry.signature and entry.issue}
        for entry in entries:
            old = editor.find(entry)
            if old is None:
                added.append(editor.put(replace(entry, issue=issues.get(entry.signature))))
            elif old.expired(utc_today()):
                errors = tuple(sorted({*old.error, *entry.error})) if old.error or old.max_miss else ()
                added.append(editor.update(old, expires=entry.expires, error=errors))
    links = Links(settings.root, editor.registry.issue_url)
    return [Notice(_announce(entry, links, settings), "info") for entry in added]


def _announce(entry: Entry, links: Links, settings: Settings) -> str:
    text = f"Quarantined {entry.test} in {settings.registry.name} until {entry.expires}"
    if entry.issue:
        return f"{text}, under {links.resolve(entry.issue)}"
    form = links.new_issue(entry)
    return f"{text}. It has no issue yet" + (f": file one at {form}" if form else ".")

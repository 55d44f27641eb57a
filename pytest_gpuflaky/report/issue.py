"""The title and Markdown of the issue that `gpuflaky sync` files for one cause."""

import shlex
from collections.abc import Mapping

from pytest_gpuflaky.quarantine.entry import Entry
from pytest_gpuflaky.quarantine.trackers.causes import Cause, Sighting
from pytest_gpuflaky.records.redaction import Redactor
from pytest_gpuflaky.report.phrases import span
from pytest_gpuflaky.text import (
    markdown_block,
    markdown_code,
    markdown_link,
    markdown_text,
    printable,
    shorten,
)

# GitHub takes 256 characters in a title and 65,536 in a body; escaping can make a text five times as long.
_TITLE_CHARACTERS = 200
_LINE_CHARACTERS = 200
_BLOCK_CHARACTERS = 3000
_LISTED_TESTS = 15
_STAMPS = 200


def draft_issue(cause: Cause, environ: Mapping[str, str]) -> tuple[str, str]:
    return _Draft(cause, Redactor(environ)).title_and_text()


class _Draft:
    def __init__(self, cause: Cause, redactor: Redactor) -> None:
        self.cause, self.redactor = cause, redactor
        self.latest = max(cause.sightings, key=lambda seen: seen.started_at, default=None)

    def title_and_text(self) -> tuple[str, str]:
        first, *others = self.cause.entries
        error = self.latest and self.latest.attempt.error
        label = error.label if error else first.error_label
        title = f"Quarantined GPU test: {first.test.partition('[')[0]}"
        title += (f" and {len(others)} more" if others else "") + (f" ({label})" if label else "")
        parts = [
            "In GPU quarantine:",
            self.tests(),
            "### Evidence",
            *(self.evidence(self.latest) if self.latest else ["The run history holds no record of it."]),
            "### Reproduce",
            self.block(self.command(), "sh"),
            "After a fix, run pytest with `--gpuflaky-quarantined=only` until `gpuflaky release` lists it.",
            "\n".join(self.cause.stamps[:_STAMPS]),
        ]
        # GitLab notifies whoever a title mentions.
        return shorten(
            printable(self.redactor.text(title)).replace("@", " "), _TITLE_CHARACTERS
        ), "\n\n".join(parts)

    def tests(self) -> str:
        entries = self.cause.entries
        more = [f"- and {len(entries) - _LISTED_TESTS} more"] if len(entries) > _LISTED_TESTS else []
        return "\n".join([*map(self.describe, entries[:_LISTED_TESTS]), *more])

    def describe(self, entry: Entry) -> str:
        when = f"with {entry.when}" if str(entry.when) else ""
        until = f"until {entry.expires}" if entry.expires else ""
        facts = "; ".join(filter(None, (entry.reason, entry.error_label, when, until)))
        return f"- {markdown_code(self.line(entry.test))} {markdown_text(self.line(facts))}".rstrip()

    def evidence(self, latest: Sighting) -> list[str]:
        runs = sorted({seen.started_at for seen in self.cause.sightings})
        machine, attempts = latest.environment, latest.test.attempts
        facts = {
            "Runs with this error": f"{len(runs)}, {span(runs[0], runs[-1])}",
            # The traceback lacks it if a child process printed it.
            "Message": latest.attempt.error and latest.attempt.error.message,
            "Latest verdict": latest.test.verdict,
            "Attempts": ", ".join(a.outcome + (" (blocking)" if a.launch_blocking else "") for a in attempts),
            "GPU": ", ".join(sorted({card.name for card in machine.gpus})),
            "Driver": machine.driver,
            "CUDA": machine.cuda,
            "Commit": machine.commit,
        }
        lines = [f"- {name}: {markdown_text(self.line(value))}" for name, value in facts.items() if value]
        if machine.ci_job_url:
            lines.append(f"- {markdown_link('CI job', self.redactor.text(machine.ci_job_url)[:1000])}")
        attempt = latest.attempt
        shown = attempt.traceback or attempt.message or (attempt.error.message if attempt.error else "")
        return ["\n".join(lines), *([self.block(shown)] if shown else [])]

    def command(self) -> str:
        """A test in quarantine is skipped unless the command says otherwise."""
        if self.latest and self.latest.test.reproduce:
            command = self.latest.test.reproduce
        else:
            test = self.latest.test.nodeid if self.latest else self.cause.entries[0].test
            if "*" in test.replace(r"\*", "") and not self.latest:
                return "python -m pytest -p pytest_gpuflaky --gpuflaky-quarantined=only"
            command = "CUDA_LAUNCH_BLOCKING=1 python -m pytest " + shlex.quote(test.replace(r"\*", "*"))
        return command if "--gpuflaky-quarantined" in command else f"{command} --gpuflaky-quarantined=ignore"

    def line(self, text: str) -> str:
        return shorten(self.redactor.text(text), _LINE_CHARACTERS)

    def block(self, text: str, language: str = "text") -> str:
        return markdown_block(shorten(self.redactor.text(text), _BLOCK_CHARACTERS), language)

"""What a maintainer should do next, and the command that does it."""

import math
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple, get_args

from pytest_gpuflaky.history.standing import EVERY_RUN, UNLIKELY
from pytest_gpuflaky.quarantine.entry import Conditions, Entry, literal_test
from pytest_gpuflaky.quarantine.registry import Links
from pytest_gpuflaky.quarantine.status import EntryStatus
from pytest_gpuflaky.records.model import Failure
from pytest_gpuflaky.records.reproduce import diagnose_line, reproduce_line
from pytest_gpuflaky.report.digest import ABSENT, Digest
from pytest_gpuflaky.report.findings import Finding, describe_change, place
from pytest_gpuflaky.report.model import (
    Action,
    ActionKind,
    Label,
    LeakingTest,
    QuarantineRow,
    RunNotice,
    Suspect,
    Victim,
)
from pytest_gpuflaky.report.rates import Track
from pytest_gpuflaky.support.nodeids import is_pytest_test
from pytest_gpuflaky.support.text import counted, shorten
from pytest_gpuflaky.values.mismatch import summarise_misses

MOST_SHARES = 3
MOST_BRANCHES = 3
MESSAGE_CHARACTERS = 240
FLAKE_TITLES = {"flaky": "Flaky GPU error", "mismatch": "Flaky values", "other": "Flaky failure"}
UNCONFIRMED_TITLES = {"broken": "Probably broken", "race": "Probably a race", "victim": "Probably a victim"}
PROOFS = {
    "rerun": "Another plugin's rerun made it pass.",
    "commit": "It has both passed and failed on one commit.",
    "flips": "It keeps flipping on the default branch.",
    "retry": "It has both passed and failed in one run.",
}
_URGENCY = get_args(ActionKind)


@dataclass(frozen=True)
class Commands:
    """They are for the project's root, and work on the files that the report was made from."""

    registry: tuple[str, ...] = ()
    history: tuple[str, ...] | None = ()
    """The flags that name those. None if no one folder holds the records."""


class Step(NamedTuple):
    """The end of an action: the words that lead to its command."""

    words: str = ""
    command: str | None = None


def reproduce(
    digest: Digest, nodeids: Sequence[str], recorded: str | None, in_quarantine: bool
) -> str | None:
    """The command that runs the last of these tests after the others. None where no command is known."""
    recorded = recorded or digest.commands.get(nodeids[-1])
    if nodeids[-1] in digest.imported:
        return recorded
    return reproduce_line(nodeids, recorded, in_quarantine)


def in_order(actions: Iterable[Action]) -> list[Action]:
    """The default branch's first, and the most urgent of those first."""
    return sorted(actions, key=lambda action: (bool(action.side_branches), _URGENCY.index(action.kind)))


@dataclass(frozen=True)
class TestAdvice:
    """Chooses the one thing to do about a test, from its runs and its quarantine."""

    __test__ = False

    track: Track
    entries: Sequence[Entry]
    """Those that cover the test, and have not expired."""
    victim: Victim | None
    commands: Commands

    def action(self, now: datetime) -> Action | None:
        """The most urgent of the test's findings that still stands."""
        track = self.track
        kinds: list[Label] = [
            kind
            for kind in track.history.examples
            if kind not in ("hardware", "excused", "noted")
            and track.runs_with(kind)
            and not self.is_held(kind)
        ]
        kinds.sort(key=lambda kind: (kind != "victim", -len(track.runs_with(kind))))
        standing = {kind: track.standing_runs(kind, now) for kind in kinds}
        actions = [self._dated(self._for_kind(kind), kind, runs) for kind, runs in standing.items() if runs]
        if failing := self._failing():
            actions.append(failing)
        return next(iter(in_order(actions)), None)

    def cause_shared_by(self, action: Action) -> object:
        """Equal for the tests that one action can stand for: a family, or all that one commit broke alike."""
        if action.kind == "failing":
            return action.first_seen, self._latest_failure().signature
        if action.verdict == "broken":
            return self.family() or self.track.nodeid, tuple(action.side_branches)
        return self.track.nodeid

    def family(self) -> str | None:
        found = self.track.history.examples.get("broken")
        if not isinstance(found, Finding):
            return None
        return found.test.family

    def reproduce(self, found: Finding | Failure) -> str | None:
        digest = self.track.digest
        if isinstance(found, Finding):
            nodeids = [*found.culprits, self.track.nodeid]
            return reproduce(digest, nodeids, found.test.reproduce, bool(self.entries))
        return reproduce(digest, [self.track.nodeid], None, bool(self.entries))

    def diagnose(self) -> str | None:
        """None for a test that ran as ranks, or under a runner that is not ours."""
        nodeid = self.track.nodeid
        recorded = self.track.digest.commands.get(nodeid)
        if not is_pytest_test(nodeid):
            return diagnose_line(nodeid, recorded=recorded)
        if recorded or nodeid in self.track.digest.imported:
            return None
        return diagnose_line(nodeid, self.commands.history or ())

    def _reproducing(self, found: Finding | Failure) -> Step:
        command = self.reproduce(found)
        if command:
            return Step("To reproduce it:", command)
        return Step()

    def _diagnosing(self, found: Finding | Failure) -> Step:
        command = self.diagnose()
        if command:
            return Step("To look for the cause:", command)
        return self._reproducing(found)

    def is_held(self, kind: Label) -> bool:
        """An entry with a bound excuses only the misses within it."""
        last = self.track.runs_with(kind)[-1]
        miss = self.track.digest.misses.get(self.track.nodeid, {}).get(last) or math.inf
        return kind in (*FLAKE_TITLES, "polluter") and any(
            entry.max_miss is None or miss <= entry.max_miss for entry in self._entries_here()
        )

    def _entries_here(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.when.hold_on(self.track.history.environment)]

    def _action(self, kind: ActionKind, title: str, text: str, step: Step) -> Action:
        return Action(kind, title, self.track.nodeid, " ".join(f"{text} {step.words}".split()), step.command)

    def _dated(self, action: Action, kind: Label | None, numbers: list[int]) -> Action:
        """With when and where it failed."""
        runs = [self.track.digest.runs[number] for number in numbers]
        first = runs[0]
        last = runs[-1]
        branches = list(dict.fromkeys(run.branch or "" for run in reversed(runs)))
        # A flake on several side branches has surely come from their base.
        is_general = action.kind in ("flaky", "likely_bug") and len(branches) > 1
        if is_general or not all(run.on_side_branch for run in runs):
            branches = []
        where = ""
        if branches:
            where = f"On the branch {last.branch}"
            if last.commit:
                where += f", at commit {last.commit[:8]}"
            if others := branches[1:]:
                if len(others) < MOST_BRANCHES:
                    named = ", ".join(others)
                else:
                    named = counted(len(others), "other")
                where += f", and on {named}"
        elif action.kind in ("broken", "failing") and first.branch and first.commit:
            where = f"On {first.branch}, since commit {first.commit[:8]}"
        return replace(
            action,
            detail=f"{where}. {action.detail}" if where else action.detail,
            verdict=kind,
            first_seen=first.time,
            last_seen=last.time,
            url=last.ci_job_url,
            side_branches=branches,
        )

    def _failing(self) -> Action | None:
        """A test that is red on the default branch with no GPU error is no flake, but no all-clear either."""
        track = self.track
        red = []
        if track.nodeid in track.digest.failures:
            red = track.failing_runs()
        if not red or any(entry.max_miss is None for entry in self.entries):
            return None
        branch = track.digest.runs[red[-1]].branch
        # With no branch recorded, one failure may be somebody's work in progress.
        if (branch is None and len(red) < 2) or self._could_be_its_flake(len(red)):
            return None
        failure = self._latest_failure()
        if len(red) == 1:
            runs = "run"
        else:
            runs = f"{len(red):,} runs"
        text = f"It failed in its last {runs}. {_error(failure)}"
        title = "Default branch is red" if branch else "Keeps failing"
        return self._dated(self._action("failing", title, text, self._reproducing(failure)), None, red)

    def _could_be_its_flake(self, streak: int) -> bool:
        if self.track.flake is None:
            return False
        failures, runs = (max(0, count - streak) for count in self.track.flake.rate)
        return ((failures + 1) / (runs + 2)) ** (streak - 1) > UNLIKELY

    def _latest_failure(self) -> Failure:
        failure, _ = next(reversed(self.track.digest.failures[self.track.nodeid].values()))
        return failure

    def _for_kind(self, kind: Label) -> Action:
        found = self.track.history.examples[kind]
        if isinstance(found, Failure):
            return self._for_flake(kind, found)
        found = self._with_earlier_flakes(found)
        error = _error(found)
        rate = self._rate(kind)
        look = self._diagnosing(found)
        if found.is_unconfirmed:
            flakes = ""
            if found.test.earlier_flakes:
                flakes = f"In other runs, {self._flake_count()}."
            text = f"{found.meaning}. {rate} {flakes} {error}"
            return self._action("unconfirmed", UNCONFIRMED_TITLES[kind], text, look)
        if self.victim and kind == ("victim" if "victim" in self.track.history.examples else "flaky"):
            return self._for_victim(self.victim, found)
        match kind:
            case "broken" if found.test.earlier_flakes:
                text = f"{found.explanation} In other runs, {self._flake_count()}. {error}"
                return self._action(kind, "Now fails every retry", text, self._reproducing(found))
            case "broken":
                return self._action(kind, "Real bug", f"Fails every retry. {error}", self._reproducing(found))
            case "race":
                return self._action(kind, "Race", f"{found.meaning}. {rate} {error}", look)
            case "flaky" if found.is_likely_bug:
                return self._action("likely_bug", "Likely bug", f"{found.meaning}. {rate} {error}", look)
            case "flaky" if (streak := self._failed_first_attempts()) >= EVERY_RUN:
                text = (
                    f"Its first attempt failed in each of its last {streak:,} runs, so it is no flake. "
                    f"That attempt may leave behind what a retry needs, such as a kernel cache. {error}"
                )
                return self._action("likely_bug", "First attempt always fails", text, look)
            case "flaky":
                return self._for_flake(kind, found)
            case "crashed":
                text = f"{found.meaning}. {rate}"
                return self._action(kind, "Crash or time-out", text, self._reproducing(found))
            case "polluter":
                return self._action(kind, "Polluter", f"{found.meaning}.", Step(f"{found.next_step}."))
        step = look
        if not found.next_step:
            step = Step()  # Its cause names the cure.
        elif found.error and found.error.permanent:
            step = Step(found.next_step)  # No experiment would add to that.
        return self._action("inconclusive", "Inconclusive", f"{error} {found.explanation}", step)

    def _with_earlier_flakes(self, found: Finding) -> Finding:
        """The report knows more runs than the one that gave the verdict."""
        if found.error is None or found.error.code not in self.track.history.codes:
            return found
        flakes, runs = self.track.total("flaky")
        return replace(found, test=replace(found.test, earlier_flakes=flakes, earlier_runs=runs))

    def _flake_count(self) -> str:
        return f"it passed on retry {counted(len(self.track.runs_with('flaky')), 'time')}"

    def _failed_first_attempts(self) -> int:
        """In how many of its latest runs in a row. A quarantined test's repeats may have passed."""
        track = self.track
        flaked = set(track.runs_with("flaky"))
        ran = [number for number, mark in enumerate(track.marks) if mark != ABSENT]
        return next((count for count, number in enumerate(reversed(ran)) if number not in flaked), len(ran))

    def _for_victim(self, victim: Victim, found: Finding) -> Action:
        title = "Victim" if found.kind == "victim" else "Likely victim"
        text = f"{victim.evidence} {_error(found)} Mend what ran before it, not this test."
        if victim.culprits:
            step = self._reproducing(found)
        else:
            step = self._diagnosing(found)
        return replace(self._action("victim", title, text, step), tests=victim.culprits)

    def _for_flake(self, kind: Label, found: Finding | Failure) -> Action:
        track = self.track
        proofs = track.flake.proofs if track.flake and kind != "flaky" else ()
        why = next((text for proof, text in PROOFS.items() if proof in proofs), "It passed on retry.")
        red_runs = sum(track.history.sightings[number].red for number in track.runs_with(kind))
        if kind == "flaky" and red_runs:
            why = f"It fails some attempts and passes others, and has turned {counted(red_runs, 'run')} red."
        advice, command = self._quarantine(kind, found)
        if command:
            step = Step(command=command)
        else:
            step = self._diagnosing(found)
        text = f"{_error(found)} {why} {self._rate(kind)} {advice}"
        return self._action("flaky", FLAKE_TITLES[kind], text, step)

    def _rate(self, kind: Label) -> str:
        failures, runs = self.track.total(kind)
        text = f"Failed {failures:,} of {counted(runs, 'run')}"
        if failures > 1 and (direction := self.track.direction()):
            text += f", getting {direction}"
        if host := self.track.only_host(kind):
            # A split by driver would accuse that host's driver.
            return f"{text}: {host.failures:,} of {host.runs:,} on host {host.value}, and none elsewhere."
        shares = self.track.shares(kind)
        splits = [
            ", ".join(
                f"{share.failures:,} of {share.runs:,} on {prefix}{share.value}"
                for share in shares[name][:MOST_SHARES]
            )
            for name, prefix in (("model", ""), ("driver", "driver "))
            if len(shares[name]) > 1 and kind in FLAKE_TITLES
        ]
        if splits:
            return f"{text}: {'; '.join(splits)}."
        return f"{text}."

    def _quarantine(self, kind: Label, found: Finding | Failure) -> tuple[str, str | None]:
        """The advice on a flake, and the command that quarantines it, unless that would be unwise."""
        track = self.track
        history = track.history
        if kind == "mismatch":
            advice, words = self._bound()
        else:
            advice, words = ("", [])
        if self._entries_here():
            return f"{advice} The bound of its entry does not excuse that.", None
        if track.total(kind)[0] < 2:
            return f"{advice} One flake is too little to go on.", None
        if track.only_host(kind):
            return f"{advice} Check that machine before you quarantine the test.", None
        model = track.flake and track.flake.model
        # With no condition, `add` would only update the entry that holds on other machines.
        if not model and self.entries:
            model = next((card.name for card in history.environment.gpus), None)
        if words is None or (self.entries and not model):
            return advice, None
        if model:
            for name in model.split(" + "):
                words += ["--when", f"gpu={name.removeprefix('NVIDIA ')}"]
        reason = "flaky: wrong values" if kind == "mismatch" else "flaky"
        issue = None
        if isinstance(found, Finding):
            codes = () if None in history.codes else sorted(map(str, history.codes))
            words += [word for code in codes for word in ("--error", code)]
            issue = found.test.issue
            if found.error:
                reason = f"flaky: {found.error.name}"
        words += ["--reason", reason, *self.commands.registry]
        words += ["--issue", issue] if issue else ["--no-issue"]
        advice += " To excuse such misses" if kind == "mismatch" else " To quarantine it"
        if model:
            advice += f" on {model}"
        advice += ":" if issue else ", and file its issue later:"
        return advice, shlex.join(["gpuflaky", "add", literal_test(track.nodeid), *words])

    def _bound(self) -> tuple[str, list[str] | None]:
        """What the misses show, and the words that bound them, if a bound is safe."""
        sizes = [self.track.digest.misses[self.track.nodeid][n] for n in self.track.runs_with("mismatch")]
        misses = summarise_misses([size for size in sizes if size])
        if misses is None or not all(sizes):
            return "A miss could not be measured, as with a NaN.", None
        text = f"It missed by up to {misses.largest:.3g} times its tolerance"
        if misses.growing or misses.suggested_bound is None:
            return (
                f"{text}, {'and the misses are growing' if misses.growing else 'which is no mere noise'}.",
                None,
            )
        return f"{text}.", ["--max-miss", f"{misses.suggested_bound:g}"]


def for_tests(advised: Iterable[tuple[TestAdvice, Action]]) -> list[Action]:
    """One action for each cause: the most urgent of its tests', which lists the others."""
    by_cause: dict[object, list[Action]] = {}
    for advice, action in advised:
        group = by_cause.setdefault(advice.cause_shared_by(action), [])
        # A family's first case is the one that was retried.
        is_first_case = action.verdict == "broken" and not advice.family()
        group.insert(0 if is_first_case else len(group), action)
    actions = []
    for first, *others in map(in_order, by_cause.values()):
        actions.append(replace(first, tests=[*first.tests, *(other.subject for other in others)]))
    return actions


def for_suspect(suspect: Suspect) -> Action:
    action = Action(
        kind="machine",
        title="Suspect machine",
        subject=suspect.name,
        detail=f"{suspect.detail} To check it, run on that machine:",
        command="gpuflaky doctor",
        first_seen=suspect.first_seen,
        last_seen=suspect.last_seen,
        tests=suspect.tests,
        url=suspect.ci_job_url,
    )
    match suspect.kind:
        case "hardware":
            return replace(action, verdict="hardware")
        case "environment":
            return replace(action, kind="environment", title="No GPU to use", verdict="environment")
        case "set-up":
            return replace(action, title="Suspect set-up", detail=suspect.detail, command=None)
    return action


def for_notice(notice: RunNotice) -> Action:
    seen = notice.first_seen, notice.last_seen
    return Action("run", "Run went wrong", notice.text, notice.summary, None, *seen, url=notice.ci_job_url)


def for_leak(leak: LeakingTest) -> Action:
    detail = (
        f"It left about {leak.kept_bytes / 2**20:,.0f} MiB of GPU memory behind, "
        f"in {leak.leaks} of its latest {leak.runs} runs. Free that before a later test runs out."
    )
    return Action("leak", "Memory leak", leak.nodeid, detail, None, leak.first_seen, leak.last_seen)


def for_entries(
    quarantine: Sequence[tuple[EntryStatus, QuarantineRow]],
    still_flaking: Mapping[Entry, list[Action]],
    digest: Digest,
    commands: Commands,
    links: Links,
) -> Iterator[Action]:
    """`still_flaking` has, for an expired entry, the actions of the flakes that it would hold."""
    namesakes = Counter(row.test for _, row in quarantine if row.source == "registry")
    for status, row in quarantine:
        scope = ""
        if row.when:
            scope = f"With {row.when}: "
        flakes = still_flaking.get(status.entry, [])
        for kind, title, detail, words in _entry_steps(
            status, row, flakes, namesakes[row.test] == 1, commands
        ):
            if row.source == "marker":
                action = Action(kind, title, row.test, f"{scope}{detail}, edit its gpu_quarantine marker.")
            elif words is None or row.test != status.entry.test:  # A command would give away its secret.
                action = Action(kind, title, row.test, f"{scope}{detail}, edit the registry.")
            else:
                command = shlex.join(["gpuflaky", *words, *commands.registry])
                action = Action(kind, title, row.test, f"{scope}{detail}:", command)
            if kind == "no_issue":
                action = replace(action, url=links.new_issue(status.entry))
            elif flakes:
                latest = max(flakes, key=lambda flake: flake.last_seen or "")
                action = replace(action, verdict=latest.verdict, last_seen=latest.last_seen, url=latest.url)
            yield action
        if not row.expired and status.state != "gone":
            yield from _entry_warnings(status, row, digest)


def _entry_steps(
    status: EntryStatus, row: QuarantineRow, flakes: list[Action], is_unique: bool, commands: Commands
) -> Iterator[tuple[ActionKind, str, str, list[str] | None]]:
    """A step has no words where a command would touch other entries too, or needs what only a user knows."""
    when = _when_words(status.entry.when)
    alone = None
    if when or is_unique:
        alone = [row.test, *when]
    # Removing an entry and adding it again would lose its issue and its reason.
    renew = ["renew", row.test, *when]
    if flakes:
        flaking = "its test still flakes"
        if len(flakes) != 1:
            flaking = f"{len(flakes):,} of its tests still flake"
        detail = f"It expired on {row.expires}, and {flaking}. To renew it for 30 days"
        yield "expired", "Expired entry", detail, renew
        return
    if row.expired:
        detail = f"It expired on {row.expires}, so it holds nothing now. To remove it"
        yield "expired", "Expired entry", detail, alone and ["remove", *alone]
        return
    if status.state == "gone":
        detail = "Its test has been deleted or renamed. To remove the entry"
        yield "gone", "Entry with no test", detail, alone and ["remove", *alone]
        return
    if row.ready:
        words = None
        if alone and commands.history is not None:
            words = ["release", "--write", "--only", *alone, *commands.history]
        yield "release", "Ready for release", f"{row.evidence}. To release it", words
    elif status.expires_soon:
        yield "expiring", "Expires soon", f"It ends on {row.expires}. To give it 30 days from now", renew
    if not row.issue:
        yield "no_issue", "Entry with no issue", "Nobody is tracking it. File an issue. To link it", None


def _entry_warnings(status: EntryStatus, row: QuarantineRow, digest: Digest) -> Iterator[Action]:
    last_failures = {test.nodeid: test.last_failure for test in status.tests}
    for nodeid in status.always_failing:
        detail = "It is in quarantine as a flake, but now fails every time."
        if command := reproduce(digest, [nodeid], None, in_quarantine=True):
            detail += " To reproduce it:"
        yield Action(
            "rotting", "Rots in quarantine", nodeid, detail, command, last_seen=last_failures.get(nodeid)
        )
    if status.misses and status.misses.growing:
        if status.entry.max_miss:
            bound = f", against a bound of {status.entry.max_miss:g}"
        else:
            bound = ""
        detail = (
            f"Its misses are growing, up to {status.misses.largest:.3g} times the tolerance{bound}. "
            "Look for a change that lost precision before you allow more."
        )
        last_seen = max(filter(None, last_failures.values()), default=None)
        yield Action("growing", "Growing misses", row.test, detail, last_seen=last_seen)


def message_of(failure: Failure) -> str:
    """On one line. The signature, which has no numbers, stands in where the record kept no message."""
    return shorten(" ".join(failure.message.split()), MESSAGE_CHARACTERS) or failure.signature.strip()


def _error(found: Finding | Failure) -> str:
    if isinstance(found, Failure):
        sentences = [message_of(found).rstrip(".!:") or "No cause was recorded"]
        sentences += [f"Left changed: {describe_change(setting)}" for setting in found.changed]
        return " ".join(f"{sentence}." for sentence in sentences)
    parts = [found.label]
    if found.kernel:
        parts.append(f"in the kernel {found.kernel}")
    if found.test.first_failed_rank is not None:
        parts.append(f"first on rank {found.test.first_failed_rank}")
    if found.blamed and found.is_exact:
        parts.append(f"at {place(found.blamed)}")
    return f"{', '.join(parts)}."


def _when_words(when: Conditions) -> list[str]:
    flat: dict[str, str | list[str]] = {}
    for key, value in when.as_table().items():
        if isinstance(value, dict):
            flat |= {f"{key}.{name}": values for name, values in value.items()}
        else:
            flat[key] = value
    pairs = (
        f"{key}={text}"
        for key, value in flat.items()
        for text in ([value] if isinstance(value, str) else value)
    )
    # `key===1` would be read as a comparison of its own.
    return [word for pair in pairs for word in ("--when", pair.replace("===", "==", 1))]

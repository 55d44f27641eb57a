import json

import pytest

from pytest_gpuflaky.sync.tracker import Response, throttled_for

only_github = pytest.mark.parametrize("tracker", ["github"], indirect=True)
only_gitlab = pytest.mark.parametrize("tracker", ["gitlab"], indirect=True)


def states(result):
    return [row["state"] for row in json.loads(result.output)["entries"]]


def test_open_issues_are_fine_and_each_is_asked_for_once(tracker, registry, sync):
    tracker.add()
    registry({"issue": 1}, {"issue": tracker.link(1)}, {"issue": f"{tracker.project}#1"})
    result = sync(token=None)
    assert (result.exit_code, result.output) == (0, "Entries: 3 open.\n")
    assert len(tracker.requests) == 1


def test_closed_and_gone_issues_are_findings_but_their_entries_stay(tracker, registry, sync):
    path = registry({"issue": tracker.add("closed")}, {"issue": 77}, {"issue": "other/repo#1"})
    before = path.read_bytes()
    result = sync("--write", "--format=json")
    assert (result.exit_code, states(result)) == (1, ["closed", "gone", "gone"])
    assert path.read_bytes() == before
    assert f"test_it.py::test_1: gone {tracker.link(77)}: not found" in sync().output


@only_github
def test_githubs_ways_to_close_with_no_fix(tracker, registry, sync):
    tracker.add("closed", state_reason="not_planned")
    tracker.add("closed", state_reason="duplicate")
    tracker.add("closed", pull_request={"merged_at": None})
    tracker.add("closed", pull_request={"merged_at": "2026-01-01T00:00:00Z"})
    tracker.intercept = lambda request: request.path.endswith("/5") and (410, {}, {})
    registry(*({"issue": number} for number in range(1, 6)))
    assert states(sync("--format=json")) == ["not_planned", "duplicate", "not_planned", "closed", "gone"]


@only_gitlab
def test_gitlabs_ways_to_close_with_no_fix(tracker, registry, sync):
    tracker.add("closed", moved_to_id=9100)
    tracker.add("closed", moved_to_id=None, _links={"closed_as_duplicate_of": f"{tracker.api}/x"})
    tracker.add("closed", moved_to_id=None, _links={"closed_as_duplicate_of": None})
    registry({"issue": 1}, {"issue": 2}, {"issue": tracker.link(3).replace("issues", "work_items")})
    assert states(sync("--format=json")) == ["moved", "duplicate", "closed"]


def test_a_moved_issue_is_followed_and_its_link_stored_on_request(tracker, registry, sync):
    new = tracker.add()
    tracker.intercept = lambda request: (
        request.path.endswith("/50") and (301, {}, {"Location": request.path.replace("/50", f"/{new}")})
    )
    path = registry({"issue": 50})
    assert f"now {tracker.link(new)}, which is open" in sync().output
    assert "issue = 50" in path.read_text()
    assert sync("--write").exit_code == 0
    assert f'issue = "{tracker.link(new)}"' in path.read_text()


def test_no_request_goes_to_a_host_that_an_entry_or_a_redirect_names(tracker, stranger, registry, sync):
    tracker.intercept = lambda request: (301, {}, {"Location": f"{stranger.api}/repos/org/repo/issues/1"})
    registry({"issue": stranger.link(stranger.add())}, {"issue": "OPS-12"}, {"issue": 1})
    assert states(sync("--write", "--format=json")) == ["unchecked", "unchecked", "moved"]
    assert stranger.requests == []
    assert [request.authorization for request in tracker.requests] == [f"Bearer {tracker.token}"]


def test_rate_limits_and_hiccups_are_waited_out(tracker, registry, sync, waits):
    registry({"issue": tracker.add()})
    answers = iter([(429, "Retry later", {"Retry-After": 7}), (502, "", {}), "hang up"])
    tracker.intercept = lambda request: next(answers, None)
    result = sync()
    assert result.exit_code == 0
    assert "Waiting 7 s" in result.output
    assert (waits[0], len(waits)) == (7, 3)


@pytest.mark.parametrize(
    ("status", "headers", "text", "seconds"),
    [
        (403, {"retry-after": "3", "x-ratelimit-remaining": "0", "x-ratelimit-reset": "90"}, "", 3),
        (403, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": "90"}, "", 81),
        (
            429,
            {"ratelimit-remaining": "0", "ratelimit-reset": "14", "date": "1 Jan 1970 00:00:05 GMT"},
            "",
            10,
        ),
        (429, {"retry-after": "Thu, 01 Jan 1970 00:00:30 GMT"}, "", 21),
        (403, {"x-ratelimit-remaining": "9", "x-ratelimit-reset": "900"}, "a secondary rate limit", 60),
        (403, {"x-ratelimit-remaining": "9"}, "Resource not accessible", None),
        (200, {"x-ratelimit-remaining": "0"}, "", None),
    ],
)
def test_how_long_to_wait(status, headers, text, seconds):
    assert throttled_for(Response(status, headers=headers, text=text), now=10) == seconds


@only_github
@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((429, "", {"Retry-After": 3600}), "Try again in 3600 s"),
        ((429, "", {"Retry-After": 1}), "rate limit"),
        ((500, "", {}), "answered with 500"),
        ((200, "<html>Sign in</html>", {}), "Check --api-url"),
        ((200, {"state": ["odd"]}, {}), "Check --api-url"),
        ((302, "", {"Location": "/again"}), "in a circle"),
        ("hang up", "did not answer"),
    ],
)
def test_a_tracker_that_cannot_be_used_exits_2(tracker, registry, sync, waits, answer, message):
    registry({"issue": 1})
    tracker.intercept = lambda request: answer
    result = sync()
    assert result.exit_code == 2
    assert message in result.output
    assert sum(waits) < 10


def test_a_rejected_token_is_not_shown(tracker, registry, sync):
    registry({"issue": tracker.add()})
    result = sync(token="wrong-t0ken")
    assert result.exit_code == 2
    assert "401 (Bad credentials" in result.output
    assert "wrong-t0ken" not in result.output


@only_github
def test_an_empty_registry_needs_no_tracker(tracker, sync):
    assert (sync("--write").exit_code, tracker.requests) == (0, [])

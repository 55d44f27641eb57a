import json
import shlex
import time
from dataclasses import replace

import pytest
from report.histories import attempt, error, incident, machine, quarantined, run

from pytest_gpuflaky.quarantine.entry import Entry, Matcher, literal_test
from pytest_gpuflaky.records.files import load_records, store_record
from pytest_gpuflaky.records.model import Failure, Leak, Notice, SourceLine
from pytest_gpuflaky.records.signatures import text_signature
from pytest_gpuflaky.support.redaction import Redactor, Spellings, redactor

ENVIRON = {
    "HF_TOKEN": "s3cr3t-value",
    "DEPLOY_KEY": "first line of key\nsecond line of key",
    "DB_PASSWORD": "back\\slash",
    "TOKEN_COUNT": "1",
    "TOKENIZERS_PARALLELISM": "disabled",
    "SSH_AUTH_SOCK": "",
    "MODEL_KEY": "llama-3-8b",
    "DATABASE_URL": "postgresql://ci:in-a-url-0@db/t",
    "SIGNING_KEY": "sl/ash+plus==",
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("login with s3cr3t-value failed", "login with *** failed"),
        ("E  second line of key", "E  ***"),
        (repr("back\\slash"), "'***'"),
        ("GET https://me:hunter2@example.org/a", "GET https://***@example.org/a"),
        ("got ghp_" + "a1" * 18, "got ***"),
        ("Authorization: Bearer abcdef0123456789abc", "Authorization: Bearer ***"),
        ("{'WANDB_API_KEY': 'from-another-host'}", "{'WANDB_API_KEY': '***'}"),
        ('password = "correct-horse"', 'password = "***"'),
        ("token      = 'shown-as-a-local'", "token      = '***'"),
        ("NCCL_AUTH=0123456789 pytest --api-key=0123456789", "NCCL_AUTH=*** pytest --api-key=***"),
        ("https://example.org/?a=1&token=0123456789&b=2", "https://example.org/?a=1&token=***&b=2"),
        ("cut short at s3cr3t-v", "cut short at ***"),
        ("t-value was cut at its start", "*** was cut at its start"),
        ("assert 'a s3cr3t-...3t-value' == ''", "assert 'a ***...***' == ''"),
        ("first line o [...] line of key", "*** [...] ***"),
        ("assert 'db://ci:ab/c...d@db/t' == ''", "assert 'db://***@db/t' == ''"),
        ("assert 'db://ci:abc...b/t' == 'db:...abc@db/t'", "assert 'db://ci:***...b/t' == 'db:***@db/t'"),
        ("dial ci:abcd@tcp(db:3306)/t", "dial ci:***@tcp(db:3306)/t"),
        ("db_pass=hunter22 -password x", "db_pass=*** -password ***"),
        ("token=swordfish auth=31415926", "token=*** auth=***"),
        (
            "sessionid=swordfish; JSESSIONID=0A1B2C3D4E; PHPSESSID=k2j4h5g6f7d8",
            "sessionid=***; JSESSIONID=***; PHPSESSID=***",
        ),
        ("password=SecretStr('abc')", "password=SecretStr('***')"),
        ("Incorrect API key provided: Zx9Qw2Lk7", "Incorrect API key provided: ***"),
        ("wrong login in-a-url-0", "wrong login ***"),
        ("GET /a?b=sl%2Fash%2Bplus%3D%3D", "GET /a?b=***"),
        ("https://ci:a/b@c@example.org/x failed", "https://***@example.org/x failed"),
        ("https://ci:12/ab@example.org/x", "https://***@example.org/x"),
        ("redis://:pw@a,redis://:pw@b", "redis://***@a,redis://***@b"),
        ("host=db password=x user=ci", "host=db password=*** user=ci"),
        ("password='two words' user=ci", "password='***' user=ci"),
        ("Uid=ci;Pwd=a;b&c;Database=t", "Uid=ci;Pwd=***;Database=t"),
        ("password: swordfish\nport: 1", "password: ***\nport: 1"),
        ("aws_secret_access_key = abc/def", "aws_secret_access_key = ***"),
        (r"{\"apiKey\": \"abc\"}", r"{\"apiKey\": \"***\"}"),
        ("<password>abc</password>", "<password>***</password>"),
        ("assert password == 'abc'", "assert password == '***'"),
        ("['tool', '--password', 'x y', '-v']", "['tool', '--password', '***', '-v']"),
        ("tool --password x --token abc -v", "tool --password *** --token *** -v"),
        ("curl -u ci:abc example.org", "curl -u ci:*** example.org"),
        ("docker login -u ci -p abc example.org", "docker login -u ci -p *** example.org"),
        ("get(url, auth=('ci', 'abc'))", "get(url, auth=('ci', '***'))"),
        ("{b'authorization': b'Basic YTpi'}", "{b'authorization': b'Basic ***'}"),
        ("[('X-Api-Key', 'abc')]", "[('X-Api-Key', '***')]"),
        ("-H 'PRIVATE-TOKEN: abc' -H 'Cookie: a=1; b=2'", "-H 'PRIVATE-TOKEN: ***' -H 'Cookie: ***'"),
        ("/f?X-Amz-Signature=0a1b&X-Amz-Expires=60", "/f?X-Amz-Signature=***&X-Amz-Expires=60"),
        ("/f?sv=1&amp;sig=a%2Fb", "/f?sv=1&amp;sig=***"),
        ("token=Zx9Qw2Lk7: Zx9Qw2Lk7 has expired", "token=***: *** has expired"),
        ("-----BEGIN RSA PRIVATE KEY-----\nMIIB\n-----END", "-----BEGIN RSA PRIVATE KEY-----***-----END"),
    ],
)
def test_secrets_are_masked(text, expected):
    assert Redactor(ENVIRON).text(text) == expected
    assert Redactor(ENVIRON).text(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error 1: parallelism is disabled",
        "out = attend(query=queries, key=cached_keys, token=next_token)",
        "KeyError: 'attention_mask'",
        "token=the pad_token=endoftext session_id=conversation Unexpected token: semicolon",
        "the first line of the file...",
        "pytest 'tests/test_a.py::test_b[pad_token=left_padded]'",
        "could not load llama-3-8b with MODEL_KEY=llama-3-8b --max-tokens 131072",
        "key_dtype=bfloat16, num_key_value_heads=8, eos_token='<|endoftext|>', max_new_tokens=4096",
        "past_key_values=tensor([[0.1234, 0.5678]]) key_cache: torch.Size([2, 8])",
        "connect(password=password, api_key=os.environ['A'], secret=None)",
        "argument --password: expected one argument; --password is required",
        "missing fields: ['password', 'email']",
        "Unexpected token 'attention' in Basic auth",
        "http://localhost:8000/@me https://example.org:8443/a@b docker://image:1.2@sha256:0a1b",
        "bench --key-dtype bfloat16 --no-auth tests/test_a.py 'http://localhost:80...v1'",
        "PWD=/home/ci/work",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert Redactor(ENVIRON).text(text) == text


def test_no_part_of_a_record_keeps_a_secret():
    secret = ENVIRON["HF_TOKEN"]
    line = SourceLine("t.py", 1, secret)
    met = replace(error(700), message=secret, signature=secret, kernel=secret)
    failure = replace(
        attempt("first", 700), error=met, message=secret, traceback=secret, blamed=line, health=(secret,)
    )
    failure = replace(failure, speaker=secret, quotation=secret, other_ranks=secret)
    nodeid = f"t.py::a[{secret}]"
    tests = [
        incident(nodeid, attempts=(failure,), cause=secret, location=line, culprits=(nodeid,)),
        quarantined(
            f"t.py::b[{secret}]", reason=secret, issue=f"https://x.example/1?t={secret}", when=secret
        ),
    ]
    environment = machine(variables={"NCCL_A": secret, "NCCL_SECRET": "unknown"}, facts={"a": secret})
    record = run(
        1, tests, environment=environment, worker_environments={"gw0": environment}, notices=[Notice(secret)]
    )
    failed = [Failure(nodeid, secret, message=secret, traceback=secret, grounds=secret)]
    record = replace(record, failures=failed, rescued=failed, leaks=[Leak(nodeid, 1)])
    text = json.dumps(Redactor(ENVIRON).record(record), default=vars)
    assert secret not in text
    assert "NCCL_SECRET" not in text


def test_a_weak_password_does_not_rename_tests():
    record = run(1, [incident("test_postgres.py::test_a[postgres-131072]")])
    [test] = Redactor({"PGPASSWORD": "postgres", "MAX_TOKENS": "131072"}).record(record).tests
    assert (test.nodeid, test.reproduce) == (record.tests[0].nodeid, record.tests[0].reproduce)


@pytest.mark.parametrize(
    "piece", ["a=://", "://a:", "password=", "--token ", "key-", "'", "login -", "eyJ-", "a...", "a:a@"]
)
def test_a_long_text_costs_no_more_than_its_length(piece):
    def seconds(copies):
        start = time.process_time()
        Redactor(ENVIRON).text("key -p " + piece * copies)
        return time.process_time() - start

    assert seconds(16_000) < 24 * seconds(2_000) + 0.2


SECRET_IDS = [
    "t.py::a[s3cr3t-value]",
    "t.py::C::a[fp16-postgresql://ci:a/b@db/t-1]",
    "t.py::a[password=abc]@group",
    "exec::./bench --password abc --size 1",
    "exec::s3cr3t-value",
    "ctest::Db/Connect.Works/https://ci:abc@db",
    "org.example.Db::connects with password=abc",
]


@pytest.mark.parametrize("nodeid", SECRET_IDS)
def test_a_masked_id_names_the_same_test_on_any_machine(nodeid):
    masked = Redactor(ENVIRON).test_id(nodeid)
    assert not any(secret in masked for secret in ("s3cr3t", "a/b", "=abc", " abc", ":abc"))
    assert Redactor(ENVIRON).test_id(masked) == Redactor().test_id(masked) == masked
    sibling = nodeid.replace("abc", "abd").replace("a/b", "a/c").replace("value", "value2")
    masked_sibling = Redactor(ENVIRON).test_id(sibling)
    for name in (literal_test(masked), masked, nodeid):
        matcher = Matcher([Entry(name)])
        assert len(matcher.covering(nodeid)) == len(matcher.covering(masked)) == 1
        assert matcher.covering(sibling) == matcher.covering(masked_sibling) == ()


@pytest.mark.parametrize("name", ["t.py", "t.py::a", "t.py::a[*-fp16]", "t.py::a[redis://*@db-*"])
def test_wider_entries_cover_a_masked_id(name):
    assert Matcher([Entry(name)]).covering(Redactor().test_id("t.py::a[redis://:abc@db-fp16]"))


@pytest.mark.parametrize("masked_first", [True, False])
def test_a_test_that_only_one_machine_masks_has_one_id(masked_first):
    plain = run(1, [incident("t.py::a[s3cr3t-value]"), incident("t.py::a[other]")])
    records = [Redactor(ENVIRON).record(plain), plain][:: 1 if masked_first else -1]
    spellings = Spellings()
    first, second = (spellings.unify(each, each.processes[0].nodeids) for each in records)
    assert first == records[0]
    assert [test.nodeid for test in second.tests] == [test.nodeid for test in first.tests]
    assert second.processes == first.processes


def test_a_secret_in_the_order_is_masked_however_many_clean_runs_came_before(tmp_path):
    clean = ["t.py::a", "t.py::b"]
    leaky = [*clean, "t.py::c[redis://:hunter22@db]"]
    for number, order in enumerate([clean, clean, clean, leaky, leaky, leaky, clean]):
        store_record(run(10 - number, [], order), tmp_path)
    orders = [record.processes[0].nodeids for record in load_records([tmp_path], pytest.fail)]
    masked = [*clean, Redactor().test_id(leaky[-1])]
    assert "hunter22" not in masked[-1]
    assert orders == [clean, clean, clean, masked, masked, masked, clean]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("A='1 2' pytest 't.py::a[x y]' --size 1", "A='1 2' pytest 't.py::a[x y]' --size 1"),
        ("A='1 2' pytest 't.py::a[s3cr3t-value]'", "A='1 2' pytest t.py::a"),
        ("pytest --header 'Authorization: Basic abc'", "pytest --header 'Authorization: Basic ***'"),
        (shlex.join(["tool", "--password", "it's mine", "-v"]), "tool --password '***' -v"),
        ("API_KEY='a b' tool '--secret=a b'", "API_KEY='***' tool '--secret=***'"),
        ("sshpass -p abc ssh host", "sshpass -p *** ssh host"),
    ],
)
def test_a_masked_command_can_still_be_pasted(line, expected):
    assert Redactor(ENVIRON).command(line) == expected


def test_what_the_command_line_was_given_is_masked_where_it_stands_alone(monkeypatch):
    monkeypatch.setattr("pytest_gpuflaky.support.redaction._OF_THIS_PROCESS", Redactor())
    arguments = ["--password", "hunter22", "--header=X-Api-Key: Zx9Qw2Lk7", "--no-auth", "tests/test_a.py"]
    monkeypatch.setattr("sys.argv", ["pytest", *arguments])
    assert redactor().text("hunter22, Zx9Qw2Lk7, tests/test_a.py") == "***, ***, tests/test_a.py"


def test_a_login_in_a_stored_signature_is_masked():
    message = "cannot reach https://ci:ab@swordfish@example.org/x"
    stored = Failure("t.py::a", text_signature(message))
    assert "swordfish" in stored.signature
    assert Redactor().record(stored).signature == text_signature(Redactor().text(message))


def test_a_secret_that_is_one_of_our_words_leaves_the_record_readable():
    record = run(1, [incident("t.py::a", "broken")])
    assert Redactor({"A_TOKEN": "broken", "B_TOKEN": "failed", "AUTH": "restart"}).record(record) == record

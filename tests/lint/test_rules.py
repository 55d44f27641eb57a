import textwrap

import pytest

from pytest_gpuflaky.lint import Task, check_file
from pytest_gpuflaky.lint.rules import Rule


@pytest.fixture
def lint(tmp_path):
    def run(code, strict=False, name="test_it.py"):
        path = tmp_path / name
        path.write_text(textwrap.dedent(code), encoding="utf-8")
        return sorted(check_file(Task(path, frozenset(Rule) - (set() if strict else {Rule.STRICT}))))

    return run


def codes(findings):
    return [finding.rule for finding in findings]


HARD_WIRED = {
    "GPU101": ["x.cuda()", "f(x)[0].cuda(1, non_blocking=True)", "assert x.cuda() == y", 'f"{x.cuda()}"'],
    "GPU102": [
        "torch.cuda.synchronize()",
        "with torch.cuda.amp.autocast(): pass",
        "import torch as th\nth.cuda.empty_cache()",
        "import torch.cuda as tc\ntc.empty_cache()",
        "from torch import cuda\ncuda.empty_cache()",
        "from torch.cuda import synchronize as wait\nwait()",
        "from torch.cuda import *",
        "def f():\n    from torch import cuda as c\n    return c.Stream()",
        "th = pytest.importorskip('torch')\nth.cuda.synchronize()",
        "from .compat import torch\ntorch.cuda.synchronize()",
        "@torch.cuda.amp.custom_fwd\ndef f(): pass",
        "module = torch.cuda",
    ],
    "GPU103": [
        "x.to('cuda')",
        'x.to(\n    "cuda:0"\n)',
        'x.to(f"cuda:{rank}")',
        'x.to("cuda:%d" % rank)',
        'x.to("cuda:{}".format(rank))',
        'x.to("cuda:" + str(rank))',
        'torch.device("cuda", 1)',
        'torch.zeros(1, device="cuda")',
        'torch.load(path, "cuda")',
        'torch.load(path, map_location="cuda")',
        'torch.autocast("cuda")',
        'torch.set_default_device("cuda")',
        'run(model, "cuda:1")',
        'self.device = "cuda"',
        'DEVICE: str = "cuda"',
        'where = "cuda"\nx.to(where)',
        'def f(a, device="cuda", b=1): pass',
        'def f(*, device_type="cuda"): pass',
        'f(**{"device": "cuda"})',
        'f(device_map={"": "cuda:0"})',
        'f(devices=[f"cuda:{i}" for i in cards])',
        'x.to(given or "cuda")',
        'x.to("cuda" if fast else "cpu")',
        'options.get("device", "cuda")',
        'parser.add_argument("--device", default="cuda")',
        'device: str = field(default="cuda")',
    ],
    "GPU104": [
        'dist.init_process_group("nccl")',
        "dist.init_process_group(backend='nccl')",
        'dist.init_process_group("cpu:gloo,cuda:nccl")',
        "dist.new_group(backend=dist.Backend.NCCL)",
        'backend = "NCCL"',
    ],
}


@pytest.mark.parametrize(("rule", "code"), [(r, code) for r, cases in HARD_WIRED.items() for code in cases])
def test_a_hard_wired_device_is_found_once_in_either_mode(lint, rule, code):
    assert codes(lint(code)) == [rule]
    assert [found for found in codes(lint(code, strict=True)) if found != "GPU105"] == [rule]


@pytest.mark.parametrize(
    "code",
    [
        "torch.cuda.is_available()",
        "from torch.cuda import is_available",
        "import torch.cuda",
        "torch.cuda.device_count() > 1",
        "torch.cuda.get_device_properties(0).major >= 8",
        "hasattr(torch.cuda, 'nvtx')",
        "@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')\ndef test(): pass",
        "@unittest.skipIf(torch.cuda.mem_get_info()[0] < 9, 'CUDA OOM')\ndef test(): pass",
        "if torch.cuda.mem_get_info()[0] < 9:\n    pytest.skip('CUDA out of memory')",
        "x.device.type == 'cuda'",
        "x.device == torch.device('cuda:0')",
        "kind in ('cuda', 'npu')",
        "self.assertEqual(str(x.device), 'cuda:0')",
        "device.startswith('cuda:')",
        "match kind:\n    case 'cuda': pass",
        "dist.get_backend() == 'nccl'",
        "device = torch.device('cuda' if torch.cuda.is_available() else 'cpu')",
        "backend = 'nccl' if kind == 'cuda' else 'hccl'",
        "torch.version.cuda",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "try: pass\nexcept torch.cuda.OutOfMemoryError: pass",
        "pytest.raises(torch.cuda.CudaError)",
        "LANGUAGES = ['go', 'cuda']",
        "def f(device: Literal['cuda']): pass",
        "print('cuda:0')",
        "compile_it(language='cuda')",
        "patch('torch.cuda.synchronize')",
        "import cupy.cuda.nccl",
    ],
)
def test_only_strict_mode_minds_these(lint, code):
    assert lint(code) == []
    assert set(codes(lint(code, strict=True))) == {"GPU105"}


@pytest.mark.parametrize(
    "code",
    [
        '# x.cuda() on "cuda" with "nccl"',
        'def f():\n    """cuda"""',
        '"""Call x.cuda() or torch.cuda.synchronize()."""',
        "config.cudagraph_sizes, x.is_cuda, x.cuda_stream",
        "log('moving to cuda:0 now')",
        "x.to(b'cuda')",
    ],
)
def test_no_mode_minds_these(lint, code):
    assert lint(code, strict=True) == []


@pytest.mark.parametrize(
    "code",
    [
        "from numba import cuda\ncuda.synchronize()",
        "from torch import cuda\ndef f(cuda):\n    return cuda",
        "import mytorch\nmytorch.cuda.synchronize()",
    ],
)
def test_other_things_called_cuda_are_not_torch(lint, code):
    assert lint(code) == []


GUARDED = [
    "if CHECK:\n    CALL",
    "if CHECK and fast:\n    for n in cards:\n        CALL",
    "if not CHECK:\n    pass\nelse:\n    CALL",
    "if torch.xpu.is_available():\n    pass\nelif CHECK:\n    CALL",
    "def f():\n    if slow or not CHECK:\n        return\n    CALL",
    "def test():\n    if not CHECK:\n        pytest.skip('no GPU')\n    with a:\n        CALL",
    "@pytest.mark.skipif(not CHECK, reason='no GPU')\ndef test():\n    CALL",
    "needs = unittest.skipUnless(CHECK, 'no GPU')\n@needs\nclass T:\n    def test(self):\n        CALL",
    "pytestmark = [pytest.mark.skipif(not CHECK, reason='no GPU')]\ndef test():\n    CALL",
    "CHECK and CALL",
    "not CHECK or CALL",
    "CALL if CHECK else None",
    "found = CHECK\ndef f():\n    if found:\n        CALL",
    "try:\n    self.found = CHECK\nexcept OSError:\n    self.found = False\nif self.found:\n    CALL",
    "from torch.cuda import is_available as there\nif there():\n    CALL",
    "from .devices import HAS_CUDA\nif HAS_CUDA:\n    CALL",
    "if torch.cuda.device_count() > 1:\n    CALL",
    "def f():\n    if torch.cuda.device_count() == 0:\n        return\n    CALL",
]
UNGUARDED = [
    "if CHECK:\n    pass\nelse:\n    CALL",
    "if CHECK:\n    pass\nCALL",
    "if not CHECK:\n    CALL",
    "if CHECK or fast:\n    CALL",
    "if torch.xpu.is_available():\n    CALL",
    "if torch.accelerator.is_available():\n    CALL",
    "if torch.cuda.is_available:\n    CALL",
    "if not CHECK:\n    warn('slow')\nCALL",
    "def f():\n    CALL\n    if not CHECK:\n        return",
    "def f():\n    if slow and not CHECK:\n        return\n    CALL",
    "def f():\n    if not CHECK:\n        return\ndef g():\n    CALL",
    "@pytest.mark.skipif(CHECK, reason='CPU only')\ndef test():\n    CALL",
    "@pytest.mark.skipif(not CHECK, reason='no GPU')\n@mark(CALL)\ndef test(): pass",
    "CALL and CHECK",
    "CHECK or CALL",
    "None if CHECK else CALL",
    "found = CHECK\nfound = True\nif found:\n    CALL",
    "if torch.cuda.device_count() < 2:\n    CALL",
]


@pytest.mark.parametrize("shape", GUARDED + UNGUARDED)
def test_a_call_behind_cudas_own_check_is_left_to_strict_mode(lint, shape):
    for call, rule in (("torch.cuda.synchronize()", "GPU102"), ("x.cuda()", "GPU101")):
        code = shape.replace("CHECK", "torch.cuda.is_available()").replace("CALL", call)
        assert codes(lint(code)) == ([] if shape in GUARDED else [rule])
        assert any(call.strip("x()") in finding.message for finding in lint(code, strict=True))


def test_the_place_counts_characters_and_follows_a_chain(lint):
    found = lint('é = "\u2028\f"; y = x.cuda()\nz = (\n    x.float()\n    .cuda()\n)\n')
    assert [(finding.line, finding.column) for finding in found] == [(1, 15), (4, 6)]


@pytest.mark.parametrize(
    "code",
    [
        "@pytest.mark.skip(reason='CUDA error 709')\ndef test(): pass",
        "@unittest.skip('Skip until solving cuda error 709 in jit.save')\nclass T: pass",
        "@pytest.mark.xfail(reason='flaky on CI', strict=False)\nasync def test(): pass",
        "@pytest.mark.skipif(True, reason='illegal memory access')\ndef test(): pass",
        "@unittest.skipUnless(False, 'NCCL timeout')\ndef test(): pass",
        "from unittest import skip as off\nclass T:\n    @off('fails intermittently')\n    def test(s): pass",
        "from pytest import mark\n@mark.skip('OOM on A100')\ndef test(): pass",
        "pytestmark = [pytest.mark.slow, pytest.mark.skip('cublas error')]",
        "WHY = 'flaky'\n@pytest.mark.skip(reason=f'{WHY} on {card}')\ndef test(): pass",
        "off = pytest.mark.skip('flaky')\n@off\ndef test(): pass",
        "@pytest.mark.parametrize('n', [pytest.param(1, marks=pytest.mark.skip('flaky'))])\ndef t(n): pass",
        "def test():\n    pytest.skip('device-side assert')",
        "def test():\n    pytest.skip('illegal\xa0memory\xa0access')",
        "class T:\n    def setUp(self):\n        self.skipTest('hangs on GPU')",
        "raise unittest.SkipTest('CUDA_ERROR_ILLEGAL_ADDRESS')",
        "@pytest.mark.skip('no kernel image is available')\ndef test(): pass",
        "@pytest.mark.skip('CUDA error #709')\ndef test(): pass",
        "@pytest.mark.skip('flaky with GPT-2 on CUDA-12, https://example.org/manual')\ndef test(): pass",
    ],
)
def test_an_untracked_skip_is_found(lint, code):
    assert codes(lint(code)) == ["GPU201"]


@pytest.mark.parametrize(
    "code",
    [
        "@pytest.mark.skip\ndef test(): pass",
        "@pytest.mark.skip('requires CUDA')\ndef test(): pass",
        "@pytest.mark.skip('No CUDA GPUs are available')\ndef test(): pass",
        "@pytest.mark.skip('no snowflake account')\ndef test(): pass",
        "@pytest.mark.skipif(on_a30, reason='CUDA error 709')\ndef test(): pass",
        "@pytest.mark.skipif('sys.platform == 1', reason='flaky')\ndef test(): pass",
        "@pytest.mark.xfail(condition=old, reason='flaky')\ndef test(): pass",
        "@pytest.mark.gpu_quarantine('#1', reason='flaky')\ndef test(): pass",
        "if old:\n    pytestmark = pytest.mark.skip('flaky')",
        "def test():\n    try: run()\n    except Oom: pytest.skip('CUDA out of memory')",
        "def test():\n    if fine: return\n    pytest.skip('flaky')",
        "def give_up():\n    pytest.skip('flaky')",
        "def pytest_collection_modifyitems(items):\n    off = pytest.mark.skip('flaky')",
        "from elsewhere import skip\n@skip('flaky')\ndef test(): pass",
        "A = B\nB = A + A\n@pytest.mark.skip(A)\ndef test(): pass",
        "# See #12.\n@pytest.mark.skip('flaky')\ndef test(): pass",
        "@pytest.mark.skip(f'flaky, {known.ISSUE_URL}')\ndef test(): pass",
        *(
            f"@pytest.mark.skip('CUDA error 709, {issue}')\ndef test(): pass"
            for issue in (
                "#12",
                "o/r#12",
                "(https://example.org/o/r/issues/12).",
                "GH-12",
                "OPS-123",
                "b/12345",
            )
        ),
    ],
)
def test_other_skips_are_left_alone(lint, code):
    assert lint(code) == []


def test_the_suggested_marker_works(lint, suite):
    [finding] = lint('@unittest.skip("cuda error 709 in \\"save\\"")\ndef test(): pass')
    marker = finding.message.split("`")[1].replace("NUMBER", "12")
    suite.write_tests(f"{marker}\ndef test_save(): assert False")
    result = suite.plain_pytest("-p", "gpuflaky", "-rs")
    assert result.counts == {"skipped": 1}
    assert 'cuda error 709 in "save" (CUDA error 709' in result.stdout


@pytest.mark.parametrize(
    "code",
    [
        "os.environ['CUDA_LAUNCH_BLOCKING'] = '1'",
        "from os import environ as env\nenv.setdefault('CUDA_LAUNCH_BLOCKING', '1')",
        "os.environ.update(CUDA_LAUNCH_BLOCKING='1')",
        "os.environ.update(\n    {'A': '1',\n     'CUDA_LAUNCH_BLOCKING': '1'})",
        "os.environ |= dict(CUDA_LAUNCH_BLOCKING='1')",
        "os.putenv('CUDA_LAUNCH_BLOCKING', '1')",
        "def f(monkeypatch):\n    monkeypatch.setenv('CUDA_LAUNCH_BLOCKING', '1')",
        "@mock.patch.dict('os.environ', {'CUDA_LAUNCH_BLOCKING': '1'})\ndef f(): pass",
    ],
)
def test_blocking_set_from_the_suite_is_found(lint, code):
    assert codes(lint(code)) == codes(lint(code, name="conftest.py")) == ["GPU202"]
    assert codes(lint(f"{code}\ndef test_a(): pass", name="check_a.py")) == ["GPU202"]
    assert lint(code, name="train.py") == []


@pytest.mark.parametrize(
    "code",
    [
        "blocking = os.environ['CUDA_LAUNCH_BLOCKING']",
        "os.environ['OTHER'] = os.environ.get('CUDA_LAUNCH_BLOCKING')",
        "os.environ.pop('CUDA_LAUNCH_BLOCKING', None)",
        "env = os.environ.copy()\nenv['CUDA_LAUNCH_BLOCKING'] = '1'",
        "subprocess.run(command, env={**os.environ, 'CUDA_LAUNCH_BLOCKING': '1'})",
        "subprocess.run(command, env=dict(os.environ, CUDA_LAUNCH_BLOCKING='1'))",
    ],
)
def test_reading_blocking_or_giving_it_to_a_child_is_fine(lint, code):
    assert lint(code) == []


@pytest.mark.parametrize(
    ("comment", "left"),
    [
        ("# gpuflaky: ignore", []),
        ("# noqa: E501  #GPUFLAKY:ignore, the kernel is CUDA only", []),
        ("# gpuflaky: ignore[GPU101]", ["GPU103"]),
        ("# gpuflaky: ignore[gpu101, GPU103]", []),
        ("# gpuflaky: ignore[GPU2]", ["GPU101", "GPU103"]),
        ("# noqa", ["GPU101", "GPU103"]),
        ("; s = '# gpuflaky: ignore'", ["GPU101", "GPU103"]),
    ],
)
def test_a_comment_exempts_its_own_line(lint, comment, left):
    found = lint(f"x.cuda(); y.to('cuda')  {comment}\ntorch.cuda.init()")
    assert codes(found) == [*left, "GPU102"]

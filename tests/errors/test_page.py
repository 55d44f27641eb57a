import runpy
from pathlib import Path


def test_the_page_of_cuda_errors_is_current():
    generator = runpy.run_path(str(Path(__file__).with_name("cuda_errors_page.py")))
    written = generator["PAGE"].read_text(encoding="utf-8")
    assert written == generator["page"](), "Run `python tests/errors/cuda_errors_page.py`."

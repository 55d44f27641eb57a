"""The folder of one diagnosis: scratch files while it runs, and the logs that it keeps."""

import os
import re
import shutil
import tempfile
import time
from pathlib import Path

from pytest_gpuflaky.records.redaction import Redactor

TAIL_BYTES = 1 << 20
DIAGNOSES_KEPT = 20


class Workspace:
    """It is inside the project where possible, since ranks on other machines seldom share /tmp."""

    def __init__(self, history: Path | None, redactor: Redactor) -> None:
        self.redactor = redactor
        self.folder = _new_folder(history)
        self._scratch = self.folder / "scratch"
        self.output = self._scratch / "output"

    def clean_scratch(self) -> Path:
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir(parents=True, exist_ok=True)
        return self._scratch

    def new_file(self, name: str) -> Path:
        """A path that outlives the diagnosis."""
        return self.folder / f"{len(list(self.folder.iterdir())):02}-{name}"

    def keep(self, name: str, text: str) -> str:
        path = self.new_file(name)
        path.write_text(self.redactor.text(text), encoding="utf-8")
        return short_path(path)

    def output_tail(self) -> str:
        with self.output.open("rb") as file:
            file.seek(max(0, self.output.stat().st_size - TAIL_BYTES))
            return file.read().decode(errors="replace")

    def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        if not any(self.folder.iterdir()):
            self.folder.rmdir()


def short_path(path: Path | str) -> str:
    return str(path).removeprefix(os.getcwd() + os.sep)


def _new_folder(history: Path | None) -> Path:
    if history is None:
        return Path(tempfile.mkdtemp(prefix="gpuflaky-"))
    parent = history / "diagnoses"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        (parent / ".gitignore").write_text("*\n", encoding="utf-8")
        ours = [path for path in parent.iterdir() if re.fullmatch(r"\d{8}-\d{6}-\w+", path.name)]
        for old in sorted(ours, reverse=True)[DIAGNOSES_KEPT - 1 :]:
            if not (old / "scratch").exists():
                shutil.rmtree(old, ignore_errors=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-", time.gmtime()), dir=parent))
    except OSError:
        return _new_folder(None)

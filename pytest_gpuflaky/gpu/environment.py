"""Where a run happened: machine, commit, packages and GPU settings. Never secrets."""

import json
import os
import platform
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import quote

from pytest_gpuflaky.records.model import Environment
from pytest_gpuflaky.support.git import GitError, run_git
from pytest_gpuflaky.support.nodeids import MASK
from pytest_gpuflaky.support.redaction import looks_secret, mask_patterns

_PREFIXES = (
    *("CUDA_", "NVIDIA_", "CUBLAS", "CUDNN_", "CUFFT_", "CUSOLVER", "CUSPARSE", "CUTENSOR_"),
    *("NVRTC_", "NVTE_"),
    *("NCCL_", "RCCL_", "HCCL_", "FLAGCX_", "NVSHMEM_", "GLOO_", "UCX_", "UCC_", "FI_"),
    *("OMPI_MCA_", "MPI_", "MPICH_", "MPIR_CVAR_", "MV2_", "I_MPI_", "MPI4PY_", "TPETRA_", "KOKKOS_"),
    *("PYTORCH_", "TORCH_", "TORCHINDUCTOR_", "TORCHDYNAMO_", "TRITON_", "FLAGS_", "PADDLE_", "JAX_", "XLA_"),
    *("TF_", "CUPY_", "NUMBA_", "PYCUDA_", "RAPIDS_", "RMM_", "CUDF_", "LIBCUDF_", "WARP_", "TI_", "ORT_"),
    *("HIP_", "HSA_", "ROCM_", "ROCR_", "AMD_", "MIOPEN_", "ASCEND_", "ZE_", "SYCL_", "ONEAPI_"),
)
_NAMES = ("LD_LIBRARY_PATH", "LD_PRELOAD", "OMP_NUM_THREADS", "GPU_DEVICE_ORDINAL")
# Terraform shares TensorFlow's prefix, and Open MPI's launcher passes its session keys as parameters.
_NOT_SETTINGS = ("TF_VAR_", "TF_CLI_", "TF_HTTP_", "OMPI_MCA_ORTE_", "OMPI_MCA_ESS", "OMPI_MCA_PMIX")
_LONGEST_VALUE = 4096


def describe_environment(
    root: Path,
    environ: Mapping[str, str],
    extra_variables: Iterable[str] = (),
    search_path: Iterable[str] | None = None,
) -> Environment:
    from pytest_gpuflaky.gpu.cards import inventory

    cards, driver, cuda, _ = inventory(environ, wait=False)
    commit, branch = commit_and_branch(root, environ)
    job = ci_job_url(environ)
    return Environment(
        host=platform.node(),
        platform=sys.platform,
        machine=platform.machine(),
        python="{}.{}.{}".format(*sys.version_info),
        commit=commit,
        branch=branch,
        ci_job_url=job and _without_credentials(job),
        gpus=cards,
        driver=driver,
        cuda=cuda,
        packages=installed_packages(search_path),
        variables=gpu_variables(environ, extra_variables),
        edited=is_edited(root, environ),
        default_branch=default_branch(root, environ),
    )


def gpu_variables(environ: Mapping[str, str], extra_variables: Iterable[str] = ()) -> dict[str, str]:
    """`extra_variables` are names, or patterns with `*`."""
    patterns = [pattern.upper() for pattern in extra_variables]

    def wanted(name: str) -> bool:
        built_in = name in _NAMES or (name.startswith(_PREFIXES) and not name.startswith(_NOT_SETTINGS))
        return built_in or any(fnmatchcase(name, pattern) for pattern in patterns)

    return {
        name: _without_credentials(environ[name])
        for name in sorted(environ)
        if wanted(name.upper()) and not looks_secret(name)
    }


def installed_packages(search_path: Iterable[str] | None = None) -> dict[str, str]:
    """Versions by normalised name. Folder names hold both, and are far quicker to read than metadata."""
    versions: dict[str, str] = {}
    for folder in sys.path if search_path is None else search_path:
        try:
            entries = os.listdir(folder or ".")
        except OSError:
            continue
        for entry in entries:
            # pip renames a package to "~ame" while it removes it, and sometimes leaves that behind.
            if entry.endswith((".dist-info", ".egg-info")) and not entry.startswith("~"):
                name, _, rest = entry.rpartition(".")[0].partition("-")
                version = rest.partition("-")[0]
                if not version[:1].isdigit():
                    name, version = _read_metadata(Path(folder, entry))
                if name and version:
                    versions.setdefault(re.sub(r"[-_.]+", "-", name).lower(), version)
    return dict(sorted(versions.items()))


def _read_metadata(path: Path) -> tuple[str, str]:
    from importlib.metadata import Distribution

    try:
        metadata = Distribution.at(path).metadata
        names = metadata.get_all("Name") or [""]
        versions = metadata.get_all("Version") or [""]
    # A folder with no metadata fails differently in each Python.
    except (OSError, UnicodeError, TypeError, AttributeError):
        return "", ""
    return names[0], versions[0]


def _without_credentials(value: str) -> str:
    # A login is dropped whole, so that having one is not taken for a change of the setting.
    return mask_patterns(value).replace(f"://{MASK}@", "://")[:_LONGEST_VALUE]


# The commit, branch and CI job of a run. Every run pays for this, so git is asked as little as may be.

USUAL_DEFAULT_BRANCHES = ("main", "master", "trunk")
_COMMIT_VARIABLES = ("GITHUB_SHA", "CI_COMMIT_SHA", "BUILDKITE_COMMIT", "CIRCLE_SHA1", "GIT_COMMIT")
_BRANCH_VARIABLES = (
    *("GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME"),
    *("BUILDKITE_BRANCH", "CIRCLE_BRANCH", "BRANCH_NAME", "GIT_BRANCH"),
)
# Each holds the number of the pull request that the job tests.
_PULL_REQUEST_VARIABLES = (
    *("CI_MERGE_REQUEST_IID", "CI_EXTERNAL_PULL_REQUEST_IID"),  # GitLab
    *("BUILDKITE_PULL_REQUEST", "CIRCLE_PR_NUMBER", "SYSTEM_PULLREQUEST_PULLREQUESTID"),
    *("CHANGE_ID", "ghprbPullId", "gitlabMergeRequestIid", "GERRIT_CHANGE_NUMBER"),  # Jenkins
)
# After these, GitHub's variables describe what is tested. After others, the job may check out anything.
_GITHUB_BRANCH_EVENTS = ("push", "schedule")
_GITHUB_RUN = "{GITHUB_SERVER_URL}/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}"
_AZURE_RUN = "{SYSTEM_COLLECTIONURI}{SYSTEM_TEAMPROJECTID}/_build/results?buildId={BUILD_BUILDID}"
# The first whose variables are all set is used. Where shards share its page, the others name the shard.
_JOB_URLS: tuple[tuple[str, ...], ...] = (
    ("{CI_JOB_URL}",),  # GitLab's. On any other service, a job may set it.
    (_GITHUB_RUN + "/attempts/{GITHUB_RUN_ATTEMPT}", "GITHUB_JOB", "RUNNER_NAME"),
    (_GITHUB_RUN, "GITHUB_JOB", "RUNNER_NAME"),
    ("{BUILDKITE_BUILD_URL}", "BUILDKITE_JOB_ID"),
    ("{CIRCLE_BUILD_URL}", "CIRCLE_NODE_INDEX"),
    (_AZURE_RUN + "&view=logs&j={SYSTEM_JOBID}", "SYSTEM_JOBATTEMPT"),
    (_AZURE_RUN,),
    ("{BUILD_URL}", "STAGE_NAME", "NODE_NAME", "EXECUTOR_NUMBER"),
)
_DEFAULT_BRANCH_VARIABLES = ("CI_DEFAULT_BRANCH", "BUILDKITE_PIPELINE_DEFAULT_BRANCH")
# What runs leave behind, and the registry, which changes no test's code.
_NO_EDIT = r"(^|/)(__pycache__/|\.\w+_cache/|\.gpuflaky/|\.hypothesis/|\.coverage[^/r]*$|gpuflaky\.toml$)"
_GIT_SECONDS = 2


def commit_and_branch(root: Path, environ: Mapping[str, str]) -> tuple[str | None, str | None]:
    """CI checks out a detached head, or copies the sources without `.git`; its variables fill the gaps.

    The default branch's failures excuse everybody's, so a run that may test other code is never called that.
    """
    try:
        head, checked_out = _read_head(root)
    except (OSError, UnicodeError):
        head = checked_out = None
    if not _is_commit(head):
        head = None
    announced = next(filter(_is_commit, map(environ.get, _COMMIT_VARIABLES)), None)
    commit = head or announced
    branch = checked_out or next(filter(None, map(environ.get, _BRANCH_VARIABLES)), None)
    if branch is None:
        return commit, None

    if pull_request := _pull_request(environ, head):
        if head is None and environ.get("GITHUB_EVENT_NAME") in ("issue_comment", "pull_request_target"):
            commit = None  # GITHUB_SHA is the default branch's.
        is_target = branch == environ.get("GITHUB_BASE_REF")
        if is_target or _is_default(branch, root, environ):  # A fork's `main` is not the project's.
            return commit, pull_request
    elif head and announced and not head.startswith(announced):
        may_be_other_code = checked_out is None or _may_check_out_anything(environ)
        if may_be_other_code and _is_default(branch, root, environ):
            return commit, _pushed_branch(environ, head) or f"commit/{head[:12]}"
    return commit, branch


def _is_commit(text: str | None) -> bool:
    return re.fullmatch(r"[0-9a-f]{7,64}", text or "") is not None


def _is_default(branch: str, root: Path, environ: Mapping[str, str]) -> bool:
    """Or could be taken for it by a reader that does not know the default branch."""
    name = branch.removeprefix("origin/")  # As Jenkins spells it.
    return name in USUAL_DEFAULT_BRANCHES or name == default_branch(root, environ)


def _may_check_out_anything(environ: Mapping[str, str]) -> bool:
    return "GITHUB_EVENT_NAME" in environ and environ["GITHUB_EVENT_NAME"] not in _GITHUB_BRANCH_EVENTS


def _pull_request(environ: Mapping[str, str], head: str | None) -> str | None:
    """A name for the pull request that this job tests, if it is known to test one."""
    for number in filter(None, map(environ.get, _PULL_REQUEST_VARIABLES)):
        if number.isdigit():  # Buildkite says "false".
            return f"pull/{number}"
    if environ.get("GITHUB_HEAD_REF") or environ.get("GITHUB_EVENT_NAME", "").startswith("pull_request"):
        if environ.get("GITHUB_REF_NAME", "").endswith("/merge"):
            return environ["GITHUB_REF_NAME"]
        return f"pull/{_from_event(environ, 'pull_request', 'number') or 'unknown'}"
    if not _may_check_out_anything(environ) or head == environ.get("GITHUB_SHA"):
        return None
    if _from_event(environ, "issue", "pull_request"):
        return f"pull/{_from_event(environ, 'issue', 'number')}"
    if str(_from_event(environ, "workflow_run", "event")).startswith("pull_request"):
        return "pull/unknown"
    return None


def _pushed_branch(environ: Mapping[str, str], head: str) -> str | None:
    """A workflow that follows a push's build checks out that commit, though the branch may have moved on."""
    match _from_event(environ, "workflow_run"):
        case {"event": "push", "head_sha": commit, "head_branch": str(branch)} if commit == head:
            return branch
    return None


def _from_event(environ: Mapping[str, str], *keys: str) -> object:
    """A value from the event that started a GitHub job, or None."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        value = json.loads(_text(Path(environ["GITHUB_EVENT_PATH"])))
        for key in keys:
            value = value[key]
        return value
    return None


def default_branch(root: Path, environ: Mapping[str, str]) -> str | None:
    if named := next(filter(None, map(environ.get, _DEFAULT_BRANCH_VARIABLES)), None):
        return named
    if of_event := _from_event(environ, "repository", "default_branch"):
        return str(of_event)
    with suppress(OSError, UnicodeError):
        if top := top_of_checkout(root):
            head = _text(_git_folders(top)[1] / "refs/remotes/origin/HEAD")
            return head.partition("ref: refs/remotes/origin/")[2] or None
    return None


def default_branch_names(root: Path, environ: Mapping[str, str]) -> tuple[str, ...]:
    """Its name, or the usual ones where that is not known."""
    known = default_branch(root, environ)
    return (known,) if known else USUAL_DEFAULT_BRANCHES


def is_edited(root: Path, environ: Mapping[str, str]) -> bool | None:
    """Whether the code differs from the commit. CI is not asked: a job changes it the same way each time."""
    top = top_of_checkout(root)
    if top is None or ci_job_url(environ):
        return None
    status = _git(top, "status", "--porcelain", "-z", "--no-renames", "-unormal", "--ignore-submodules=dirty")
    if status is None:
        return None
    return any(_is_edit(top, entry[:2], entry[3:]) for entry in status.split("\0") if entry)


def _is_edit(top: Path, state: str, path: str) -> bool:
    if re.search(_NO_EDIT, path):
        return False
    if state != "??":
        return True
    # Of the files that git does not know, only code counts: the rest are logs and results.
    if path.endswith("/"):
        return not (top / path / ".git").exists() and any((top / path).glob("*.py"))
    return path.endswith(".py")


def ci_job_url(environ: Mapping[str, str]) -> str | None:
    values = {"GITHUB_SERVER_URL": "https://github.com"}
    values |= {name: value for name, value in environ.items() if value}
    for template, *shard_variables in _JOB_URLS:
        try:
            url = template.format_map(values)
        except KeyError:
            continue
        if url.startswith(("https://", "http://")):
            shard = "/".join(quote(values[name], safe="") for name in shard_variables if name in values)
            if shard:
                return f"{url}#{shard}"
            return url
    return None


def top_of_checkout(root: Path) -> Path | None:
    return next((folder for folder in (root, *root.parents) if os.path.exists(folder / ".git")), None)


def _git_folders(top: Path) -> tuple[Path, Path]:
    """The checkout's own, and the one that it shares with other worktrees."""
    git = top / ".git"
    if git.is_file():  # A worktree or submodule.
        git = top / _text(git).removeprefix("gitdir: ")
    return git, git / _text(git / "commondir") if (git / "commondir").exists() else git


def _read_head(root: Path) -> tuple[str | None, str | None]:
    top = top_of_checkout(root)
    if top is None:
        return None, None
    own, shared = _git_folders(top)
    head = _text(own / "HEAD")
    if not head.startswith("ref: "):
        return head, None
    if (shared / "reftable").exists():
        answer = _git(top, "rev-parse", "HEAD", "--abbrev-ref", "HEAD") or ""
        commit, _, branch = answer.strip().partition("\n")
        return commit, None if branch in ("", "HEAD") else branch
    reference = head.removeprefix("ref: ")
    return _resolve(shared, reference), reference.removeprefix("refs/heads/")


def _resolve(git: Path, reference: str) -> str | None:
    if (git / reference).exists():
        return _text(git / reference)
    if not (git / "packed-refs").exists():
        return None
    before, found, _ = f"{_text(git / 'packed-refs')}\n".partition(f" {reference}\n")
    if not found:
        return None
    return before.rpartition("\n")[2]


def _git(folder: Path, *arguments: str) -> str | None:
    try:
        # Without the lock, so that the user's own git commands never fail beside a run.
        return run_git("--no-optional-locks", *arguments, folder=folder, timeout=_GIT_SECONDS)
    except GitError:
        return None


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8").strip()

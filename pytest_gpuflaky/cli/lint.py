"""`gpuflaky lint`."""

import click

from pytest_gpuflaky.cli import format_option
from pytest_gpuflaky.lint import check_files, plan
from pytest_gpuflaky.lint.rules import Flags, LintViolation, Rule, rules_named
from pytest_gpuflaky.support.text import annotation, counted, json_text, plain_line


def _rules(context: click.Context, parameter: click.Parameter, words: tuple[str, ...]) -> frozenset[Rule]:
    try:
        return rules_named(list(words))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command("lint")
@click.argument("paths", metavar="PATH...", nargs=-1)
@click.option("-d", "--directory", "folders", metavar="PATH", multiple=True, help="The same as a PATH.")
@click.option("--select", metavar="CODES", multiple=True, callback=_rules, help="Apply only these rules.")
@click.option("--ignore", metavar="CODES", multiple=True, callback=_rules, help="Leave these rules out.")
@click.option("--strict/--no-strict", default=None, help="Also flag every .cuda and every device string.")
@format_option("json", "github")
def lint_command(
    paths: tuple[str, ...],
    folders: tuple[str, ...],
    select: frozenset[Rule],
    ignore: frozenset[Rule],
    strict: bool | None,
    output_format: str,
) -> None:
    """Find hard-wired devices, and GPU skips with no issue.

    Reads Python files and folders without running them. Settings go under [tool.gpuflaky.lint] in
    pyproject.toml. Exits 1 if it finds anything. --format github prints annotations.

    \b
    To exempt a line: `# gpuflaky: ignore`, or `# gpuflaky: ignore[GPU101]`.

    \b
    GPU001  a file that Python cannot read
    GPU101  x.cuda()
    GPU102  torch.cuda.*
    GPU103  "cuda" as a device
    GPU104  "nccl" as a backend
    GPU105  any other .cuda or device string (with --strict)
    GPU201  a skip or xfail for a GPU error or flakiness, with no issue
    GPU202  CUDA_LAUNCH_BLOCKING set in a test module or conftest.py
    """
    if not paths and not folders:
        raise click.UsageError("Name the files or folders to check, as in `gpuflaky lint .`")
    tasks = plan([*paths, *folders], Flags(select or None, ignore, strict))
    findings = check_files(tasks)
    if output_format == "json":
        click.echo(json_text({"files": len(tasks), "findings": findings}))
    else:
        if findings:
            click.echo("\n".join(map(_as_annotation if output_format == "github" else _as_text, findings)))
        click.echo(f"{counted(len(findings), 'finding')} in {counted(len(tasks), 'file')}.", err=True)
    raise SystemExit(1 if findings else 0)


def _as_text(finding: LintViolation) -> str:
    return plain_line(f"{finding.path}:{finding.line}:{finding.column}: {finding.rule} {finding.message}")


def _as_annotation(finding: LintViolation) -> str:
    # The job's log shows only the message, so the place is repeated there.
    return annotation(
        "error",
        _as_text(finding),
        file=finding.path,
        line=finding.line,
        col=finding.column,
        title=finding.rule,
    )

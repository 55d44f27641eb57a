"""`gpuflaky diff`."""

from pathlib import Path

import click

from pytest_gpuflaky.cli.output import format_option


@click.command("diff")
@click.argument("good", type=click.Path(path_type=Path))
@click.argument("bad", type=click.Path(path_type=Path))
@format_option("markdown", "json")
def diff_command(good: Path, bad: Path, output_format: str) -> None:
    """Show what changed in the environment between two runs.

    GOOD and BAD are run records, from the history or --gpuflaky-json. Changes to the driver, CUDA, cards,
    packages, variables, the project's own facts and commit are listed, GPU-related ones first. Exits 1 if
    there are any.
    """
    from pytest_gpuflaky.diagnose.drift import compare
    from pytest_gpuflaky.diagnose.rendering import change_blocks
    from pytest_gpuflaky.records.history import read_record
    from pytest_gpuflaky.report.document import as_markdown, as_text
    from pytest_gpuflaky.text import json_text

    before, after = read_record(good), read_record(bad)
    changes = compare(before.environment, after.environment)
    if output_format == "json":
        click.echo(json_text({"version": 1, "good": before.run_id, "bad": after.run_id, "changes": changes}))
    else:
        click.echo((as_text if output_format == "text" else as_markdown)(change_blocks(changes)), nl=False)
    raise SystemExit(1 if changes else 0)

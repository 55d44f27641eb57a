"""`gpuflaky demo`."""

from pathlib import Path

import click

from pytest_gpuflaky.demo import FRAMEWORKS, STAND_IN, DemoProject, Tally
from pytest_gpuflaky.support import InputError

_BRIEF = ("-q", "--tb=no", "--no-header")


@click.command("demo")
@click.argument("folder", default="gpuflaky-demo", type=click.Path(file_okay=False, path_type=Path))
@click.option("--stand-in", is_flag=True, help="Use the stand-in even where there is a GPU.")
def demo_command(folder: Path, stand_in: bool) -> None:
    """Run a small faulty suite without the plugin, then with it.

    It uses a GPU through PyTorch or CuPy where it can, and otherwise a stand-in. The suite and an HTML report
    stay in FOLDER (default: gpuflaky-demo).
    """
    project = DemoProject(folder.absolute())
    try:
        project.write()
    except OSError as error:
        raise InputError(
            f"{folder} cannot be written ({error.strerror}). Name another folder: gpuflaky demo FOLDER"
        ) from None
    _choose_device(project, stand_in)
    click.echo(
        "Among its healthy tests, the suite has a flaky one, a real bug, a race, a victim of an earlier "
        "test, and a quarantined one."
    )

    before = _run(project, "1. Without the plugin", "-rN")
    after = _run(project, "2. With the plugin", "-p", "pytest_gpuflaky", "-rs")
    click.secho("\n3. The difference", bold=True)
    for label, tally in (("Without the plugin:", before), ("With the plugin:   ", after)):
        click.echo(
            f"{label} {tally.healthy_passed} of {tally.healthy} healthy tests passed; "
            f"{tally.failed} failures to look into."
        )
    click.echo(f"\nReport: {project.write_report()}")
    click.echo(f"The commands above work in {project.folder}")
    click.echo("On your own suite: pytest -p pytest_gpuflaky")


def _choose_device(project: DemoProject, stand_in: bool) -> None:
    real = None
    if not stand_in:
        real = project.find_real_device()
    if real:
        framework, card = real
        click.secho(f"Using a real GPU, {card}, through {FRAMEWORKS[framework]}.", bold=True)
        return
    project.use(STAND_IN)
    reason = "No GPU is usable through PyTorch or CuPy here. "
    if stand_in:
        reason = ""
    click.secho(f"{reason}Using a stand-in: plain Python that fails as CUDA does.", bold=True)


def _run(project: DemoProject, heading: str, *arguments: str) -> Tally:
    click.secho(f"\n{heading}", bold=True)
    click.echo(" ".join(("$ pytest", *arguments, *_BRIEF)))
    tally = project.run_pytest(*arguments, *_BRIEF)
    if tally is None:
        raise click.ClickException("pytest did not finish; its output above says why.")
    return tally

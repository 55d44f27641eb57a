"""The `gpuflaky` command. Each subcommand is imported only when it is used."""

import importlib
import io
import sys
from collections.abc import Callable
from typing import Any

import click

from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.text import plain_block, plain_line

# Heading -> command -> the module in this package that defines it, as `<command>_command`.
SECTIONS = {
    "Get started": {"demo": "demo", "doctor": "doctor"},
    "Run tests as ranks, or without pytest": {"run": "run", "exec": "programs", "ctest": "programs"},
    "Understand a failure": {
        "explain": "explain",
        "diagnose": "diagnose",
        "diff": "diagnose",
        "report": "history",
    },
    "Keep the quarantine": {
        "add": "registry",
        "renew": "registry",
        "remove": "registry",
        "list": "listing",
        "import": "registry",
        "release": "listing",
        "sync": "sync",
    },
    "Share with the team": {"history": "history"},
    "Gate a pull request": {"check": "listing", "lint": "lint"},
}
MODULES = {name: module for commands in SECTIONS.values() for name, module in commands.items()}


class Commands(click.Group):
    """The subcommands: loaded on demand, listed by section, and with bad input turned into exit status 2."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in MODULES:
            return None
        return _load(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, names in SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(8), _load(name).get_short_help_str(68)) for name in names])

    def invoke(self, ctx: click.Context) -> object:
        # A test's name or reason may not fit the output's encoding, as in a redirect on Windows.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except InputError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2)


def _load(name: str) -> click.Command:
    module = importlib.import_module(f"{__name__}.{MODULES[name]}")
    command: click.Command = getattr(module, f"{name}_command")
    return command


@click.group(
    cls=Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 fine, 1 findings, 2 bad usage or input.",
)
@click.version_option(package_name="pytest-gpuflaky", prog_name="gpuflaky")
def main() -> None:
    """Understand, quarantine and report on GPU test failures.

    To contain and retry them, run pytest with `-p pytest_gpuflaky`.
    """


# How every command chooses its format, and prints.


def format_option(*others: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option(
        "--format",
        "output_format",
        type=click.Choice(["text", *others], case_sensitive=False),
        default="text",
        help="The form of the output. Default: text.",
    )


def say(line: str = "") -> None:
    click.echo(plain_line(line))


def warn(text: str) -> None:
    click.echo(f"Warning: {plain_block(text)}", err=True)

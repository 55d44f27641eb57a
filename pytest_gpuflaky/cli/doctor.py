"""`gpuflaky doctor`: whether each card is fit to run tests now."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass

import click

from pytest_gpuflaky.cli import format_option
from pytest_gpuflaky.gpu.cards import Device, list_devices, versions, visible_devices
from pytest_gpuflaky.gpu.nvml import (
    EXCLUSIVE,
    PATIENT_SECONDS,
    PROHIBITED,
    Damage,
    Holder,
    Nvml,
    NvmlUnavailable,
    consult,
    gibibytes,
    is_taken,
    read_damage,
    read_holders,
)
from pytest_gpuflaky.support.text import counted, plain_line

# An idle card holds a little for its driver and display.
_BUSY_SHARE = 0.1


@dataclass(frozen=True)
class CardState:
    index: int
    """NVML's number, as in nvidia-smi."""
    uuid: str | None
    name: str | None
    visible: bool
    """Whether CUDA_VISIBLE_DEVICES lets a test use it."""
    fit: bool
    problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    memory_bytes: int | None = None
    memory_used_bytes: int | None = None
    uncorrectable_ecc_errors: int | None = None
    remapped_rows: int | None = None


@dataclass(frozen=True)
class MachineState:
    fit: bool
    problems: tuple[str, ...] = ()
    """Those that are not one card's."""
    driver: str | None = None
    cuda: str | None = None
    gpus: tuple[CardState, ...] = ()


def examine_machine(environ: Mapping[str, str], deadline_seconds: float = PATIENT_SECONDS) -> MachineState:
    try:
        return consult(lambda nvml: _examine(nvml, environ), deadline_seconds)
    except NvmlUnavailable as problem:
        return MachineState(False, (f"No GPU can be examined: {problem}.",))


def _examine(nvml: Nvml, environ: Mapping[str, str]) -> MachineState:
    devices = list_devices(nvml)
    visible = {device.index for device in visible_devices(devices, environ)}
    cards = tuple(_examine_card(nvml, device, device.index in visible) for device in devices)
    problems: tuple[str, ...] = ()
    if not devices:
        problems = ("The driver lists no GPU.",)
    elif not visible:
        problems = (f"CUDA_VISIBLE_DEVICES={environ.get('CUDA_VISIBLE_DEVICES')!r} hides every GPU.",)
    fit = not problems and all(card.fit for card in cards if card.visible)
    return MachineState(fit, problems, *versions(nvml), cards)


def _examine_card(nvml: Nvml, device: Device, visible: bool) -> CardState:
    identity = (device.index, device.card.uuid or None, device.card.name or None, visible)
    if device.lost:
        return CardState(*identity, False, ("It is lost (Xid 79, off the bus). Reboot the machine.",))
    if device.handle is None:
        problem = "NVML counts it but cannot reach it. Check the permissions of /dev/nvidia*, and `dmesg`."
        return CardState(*identity, False, (problem,))
    damage = read_damage(nvml, device.handle)
    memory = nvml.ask("nvmlDeviceGetMemoryInfo", device.handle)
    mode = nvml.ask("nvmlDeviceGetComputeMode", device.handle)
    holders = read_holders(nvml, device.handle) or []
    problems = _damage_problems(damage, device.index) + _access_problems(mode, holders, device.index)
    warnings = []
    if holders:
        warnings.append(f"In use by {', '.join(map(str, holders))}.")
    elif memory and memory.used > _BUSY_SHARE * memory.total:
        warnings.append(f"{gibibytes(memory.used)} is held by processes that are not visible from here.")
    if mode == EXCLUSIVE:
        warnings.append("Exclusive mode: one process at a time, so at most one xdist worker for this card.")
    return CardState(
        *identity,
        fit=not problems,
        problems=tuple(problems),
        warnings=tuple(warnings),
        memory_bytes=device.card.memory_bytes,
        memory_used_bytes=memory.used if memory else None,
        uncorrectable_ecc_errors=damage.ecc_errors,
        remapped_rows=damage.remapped_rows,
    )


def _damage_problems(damage: Damage, index: int) -> list[str]:
    reset = f"Reset it with `nvidia-smi --gpu-reset -i {index}`"
    problems = []
    if count := damage.ecc_errors:
        problems.append(
            f"{counted(count, 'uncorrectable ECC error')} since the driver was loaded. "
            f"{reset}; replace it if they return."
        )
    if damage.repair_failed:
        problems.append("A damaged memory row could not be remapped. Replace the card.")
    if damage.repair_pending:
        problems.append(f"Damaged memory stays in use until the next reset. {reset}.")
    return problems


def _access_problems(mode: int | None, holders: list[Holder], index: int) -> list[str]:
    if mode == PROHIBITED:
        return [f"Its compute mode is prohibited. Allow it with `nvidia-smi -c DEFAULT -i {index}`."]
    if is_taken(mode, holders):
        return [f"It is in exclusive mode and taken by pid {holders[0].pid}, so tests would get error 46."]
    return []


# The command


@click.command("doctor")
@format_option("json")
@click.pass_context
def doctor_command(context: click.Context, output_format: str) -> None:
    """Say whether this machine's GPUs are fit to run tests.

    Exits 1 if a card that CUDA_VISIBLE_DEVICES shows is unfit, or if there is none. It only reads NVML, so
    it is safe beside running tests.
    """
    machine = examine_machine(os.environ)
    if output_format == "json":
        click.echo(json.dumps(asdict(machine), indent=2))
    else:
        click.echo("\n".join(_lines(machine)))
    context.exit(0 if machine.fit else 1)


def _lines(machine: MachineState) -> Iterator[str]:
    if machine.driver:
        yield f"NVIDIA driver {machine.driver}" + (f", CUDA up to {machine.cuda}" if machine.cuda else "")
    for card in machine.gpus:
        yield ""
        yield from _card_lines(card)
    if machine.gpus:
        yield ""
    yield from machine.problems
    if visible := [card for card in machine.gpus if card.visible]:
        fit = sum(card.fit for card in visible)
        yield f"Fit to run tests: {fit} of {counted(len(visible), 'visible GPU')}."


def _card_lines(card: CardState) -> Iterator[str]:
    if card.fit:
        state = click.style("fit", fg="green")
    else:
        state = click.style("UNFIT", fg="red", bold=True)
    hidden = "" if card.visible else ", hidden by CUDA_VISIBLE_DEVICES"
    yield f"GPU {card.index}: {state}{hidden}"
    if card.uuid:
        yield f"  {card.name}, {card.uuid}"
    if card.memory_bytes and card.memory_used_bytes is not None:
        yield f"  Memory: {gibibytes(card.memory_used_bytes)} of {gibibytes(card.memory_bytes)} in use"
        errors, rows = (
            "not reported" if count is None else count
            for count in (card.uncorrectable_ecc_errors, card.remapped_rows)
        )
        yield f"  Uncorrectable ECC errors: {errors}; remapped rows: {rows}"
    yield from (f"  Problem: {plain_line(text)}" for text in card.problems)
    yield from (f"  Note: {plain_line(text)}" for text in card.warnings)

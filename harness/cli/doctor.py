"""`doctor`: check the driver, the compilers and torch against each other."""

from harness.cli import options


def main(argv: list[str]) -> int:
    description = "Check the driver, nvcc, the C++ compiler, ninja and torch against each other. Exits 1 on a fault."
    args = options.parser("doctor", description).parse_args(argv)

    from rich.table import Table
    from rich.text import Text

    from harness.report import wording
    from harness.report.as_json import emit
    from harness.report.doctor.checks import FAULT, OK, WARNING, checks
    from harness.report.doctor.machine import survey
    from harness.report.screen import Screen

    found = checks(survey())
    faults = sum(check.status == FAULT for check in found)
    if args.json:
        emit("doctor", {"healthy": not faults, "checks": found})
        return int(faults > 0)
    grid = Table.grid(padding=(0, 2))
    for wraps in (False, False, True):
        grid.add_column(no_wrap=not wraps, overflow="fold")
    for check in found:
        colour = {OK: "green", WARNING: "yellow", FAULT: "red"}[check.status]
        grid.add_row(Text(check.status, colour), Text(check.name, "bold"), Text(wording.one_line(check.found)))
        if check.fix:
            grid.add_row("", "", Text(wording.one_line(check.fix), colour))
    screen = Screen()
    screen.draw(grid)
    screen.heading(f"{wording.count(faults, 'fault')} to fix." if faults else "No faults.")
    return int(faults > 0)

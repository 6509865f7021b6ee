"""Where a tensor's wrong elements lie, as a picture."""

from math import ceil

from harness.record import Footprint

SHADES = "·░▒▓█"


def picture(footprint: Footprint) -> list[str]:
    """The last two dimensions in a frame, with the first and last index of each. One wrong element shades its cell."""
    if not (footprint.axes and footprint.grid):
        return []
    rows = ["".join(SHADES[min(ceil(share * 4), 4)] for share in row) for row in footprint.grid]
    stretch = max(1, 32 // max(len(rows[0]), 1))
    rows = ["".join(cell * stretch for cell in row) for row in rows]
    width = len(rows[0])
    labels = [""] * len(rows)
    if len(footprint.axes) > 1:
        labels[-1], labels[0] = str(footprint.axes[-2].size - 1), "0"
    margin = max(map(len, labels))
    return [
        f"{'':{margin}}  0{footprint.axes[-1].size - 1 or '':>{max(width - 1, 0)}}",
        f"{'':{margin}} ┌{'─' * width}┐",
        *(f"{label:>{margin}} │{row}│" for label, row in zip(labels, rows, strict=True)),
        f"{'':{margin}} └{'─' * width}┘",
    ]

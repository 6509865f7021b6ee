"""What the plots share: matplotlib's set-up, their look, and SVG that is the same for the same data."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from harness.system.paths import cache_dir

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WIDTH_IN = 8.75  # 840 CSS pixels
MUTED, EAGER, COMPILE = "#5d6877", "#3d4653", "#e07b1a"
_INK, _GRID = "#18202b", "#e4e8ee"
_HEADER_IN = 0.6
_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # a `$` in a user's name is a dollar sign
    "svg.fonttype": "none",  # text, not outlines
    "svg.hashsalt": "harness",  # or the ids are random
    "font.sans-serif": ["DejaVu Sans"],  # matplotlib's own, so the layout is the same on every machine
    "font.size": 8.5,
    "text.color": _INK,
    "axes.labelcolor": MUTED,
    "axes.titlelocation": "left",
    "axes.titlesize": "medium",
    "axes.titleweight": "bold",
    "axes.axisbelow": True,
    "grid.color": _GRID,
    "legend.frameon": False,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **{f"{axis}tick.labelcolor": MUTED for axis in "xy"},
    **{"xtick.bottom": False, "ytick.left": False},
}


@contextmanager
def styled() -> Iterator[None]:
    """Wrap all drawing in this. It ignores the user's matplotlibrc, which could send names through LaTeX."""
    os.environ.setdefault("MPLCONFIGDIR", str(cache_dir() / "matplotlib"))
    os.environ["MPLBACKEND"] = "svg"  # a notebook's shell names a back end that this environment may lack
    import matplotlib.style

    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the viewer's fonts draw the text
        yield


def new_figure(title: str, subtitle: str, height_in: float) -> "Figure":
    """`height_in` is the room below the titles."""
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    total_in = height_in + _HEADER_IN
    layout = ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.06, hspace=0, rect=(0, 0, 1, height_in / total_in))
    figure = Figure((WIDTH_IN, total_in), layout=layout)
    figure.set_label(title)
    figure.text(0.015, 1 - 0.28 / total_in, title, size=11, weight="bold")
    figure.text(0.015, 1 - 0.5 / total_in, subtitle, color=MUTED)
    return figure


def as_svg(figure: "Figure") -> str:
    from matplotlib.transforms import Bbox

    text = io.StringIO()
    with styled():
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
        for axes in figure.axes:  # the layout's last digits vary from run to run, and the ids are hashed from them
            axes.set_position(Bbox(axes.get_position().get_points().round(4)))
        metadata = {"Title": figure.get_label(), **dict.fromkeys(("Creator", "Date", "Format", "Type"))}
        figure.savefig(text, format="svg", metadata=metadata)
    return text.getvalue()

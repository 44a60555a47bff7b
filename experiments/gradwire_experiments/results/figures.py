"""Figures that fit a paper, are safe for colour-blind readers, and give a method one colour everywhere."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from gradwire import ConfigError
from gradwire.storage import files

FORMATS = ("png", "pdf", "svg")
TEXT_INCHES, COLUMN_INCHES = 6.75, 3.25  # the widths of a two-column page and of one column
_LETTER_EMS = 0.56  # on average

# Okabe and Ito's colours, and Tol's muted ones for the methods that have none of their own.
BLUE, SKY, GREEN, YELLOW = "#0072B2", "#56B4E9", "#009E73", "#F0E442"
ORANGE, VERMILION, PURPLE, GREY = "#E69F00", "#D55E00", "#CC79A7", "#DDDDDD"
_OTHERS = ("#332288", "#44AA99", "#882255", "#999933", "#CC6677", "#117733", "#AA4499")
_COLOURS = {
    "dense": "black",
    "fedavg": "black",
    "powersgd": BLUE,
    "topk": VERMILION,
    "qsgd": GREEN,
    "maxnorm_qsgd": PURPLE,
    "sign": ORANGE,
    "randk": SKY,
    "multiscale_qsgd": _OTHERS[0],
    "global_randk": _OTHERS[1],
    "global_topk": _OTHERS[2],
    "kels": _OTHERS[0],
    "wels": _OTHERS[1],
    # Methods that tend to be compared with each other must not share a colour by chance.
    **dict(
        zip(
            ("fedadam", "fedavgm", "fedbuff", "scaffold", "fedprox", "diloco", "fedyogi"),
            _OTHERS,
            strict=True,
        )
    ),
    **dict(zip(("median", "trimmed_mean", "multi_krum", "geometric_median", "krum"), _OTHERS, strict=False)),
    **dict(
        zip(("terngrad", "dgc", "float16", "natural", "nuqsgd", "centered_clipping"), _OTHERS, strict=False)
    ),
}
_MARKERS = "osD^vPX*"
_DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))
_STYLE: dict[Any, Any] = {
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,  # `drawing` asks for it, and a figure may drop it once laid out
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.titley": 1.0,  # finding it would measure every tick once more
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#EAEAEA",
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.usetex": False,
    "text.parse_math": True,  # for the ticks of logarithmic axes; see `literal`
}


def colour(family: str) -> str:
    """Return the colour of a method's `labels.family`, which is the same in every figure."""
    return _COLOURS.get(family) or _OTHERS[zlib.crc32(family.encode(errors="replace")) % len(_OTHERS)]


def line_styles(families: Sequence[str]) -> list[dict[str, Any]]:
    """Return the arguments of `plot` for each line. Lines of one colour differ in their dashes."""
    seen: Counter[str] = Counter()
    styles = []
    for n, own in enumerate(map(colour, families)):
        dashes = _DASHES[seen[own] % len(_DASHES)]
        styles.append({"color": own, "linestyle": dashes, "marker": _MARKERS[n % len(_MARKERS)]})
        seen[own] += 1
    return styles


def literal(text: str) -> str:
    """Escape a user's text, so that matplotlib neither reads it as mathematics nor omits it from a legend."""
    return "\N{ZERO WIDTH SPACE}" * text.startswith("_") + text.replace("$", r"\$")


def legend(figure: Figure, handles: Sequence[Artist], texts: Sequence[str], handle_ems: float = 2.2) -> None:
    """Add a legend above the axes, where it hides nothing, in as many columns as fit."""
    points = 8 if figure.get_figwidth() > COLUMN_INCHES else 7
    ems = [_LETTER_EMS * max(map(len, text.split("\n"))) + handle_ems + 1.2 for text in texts]
    for rows in range(1, len(texts) + 1):
        columns = np.array_split(ems, -(-len(texts) // rows))  # as matplotlib fills them
        if sum(map(max, columns)) * points / 72 <= figure.get_figwidth():
            break
    lines = rows + sum(text.count("\n") for text in texts) / len(columns)
    figure.set_figheight(figure.get_figheight() + 1.35 * points / 72 * lines)
    figure.legend(
        handles,
        list(map(literal, texts)),
        loc="outside upper center",
        ncols=len(columns),
        fontsize=points,
        handlelength=handle_ems,
        handletextpad=0.5,
        columnspacing=1,
        labelspacing=0.3,
        borderpad=0,
    )


def colour_legend(figure: Figure, colours: Mapping[str, str], handle_ems: float = 2.2) -> None:
    """Add a legend with a patch of colour for each name."""
    legend(figure, [Patch(color=colour) for colour in colours.values()], list(colours), handle_ems)


@contextmanager
def drawing(path: Path, width: float = TEXT_INCHES, height: float = 2.6) -> Iterator[Figure]:
    """Yield a figure of so many inches, and then save it in the format that the path's suffix names."""
    if path.suffix.lower()[1:] not in FORMATS:
        raise ConfigError(f"{path}: a picture's name must end in .png, .pdf or .svg.")
    with mpl.rc_context(_STYLE):
        figure = Figure((width, height), layout="constrained")
        yield figure
        with files.creating(path):
            figure.savefig(path)

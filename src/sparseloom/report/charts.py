"""Charts as inline SVG. pygal draws one in some milliseconds, so a report can be made at every checkpoint."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from sparseloom.arrays import ceil_div

Series = Sequence[tuple[float, float]]
"""The (x, y) points of one line."""

_SERIES_COLORS = ("#3b82f6", "#ea580c", "#16a34a", "#a855f7", "#0891b2", "#ca8a04")
_REFERENCE_COLOR = "#94a3b8"
_TEXT_COLOR = "#334155"
_GRID_COLOR = "#e2e8f0"
_FONT_SIZE = 15
_MAX_DOTS = 60
_MAX_X_NAMES = 4
_ROOM_FOR_HALF_A_DATE = 52
_LONGEST_NAME = 20


def lines(
    series: Mapping[str, Series],
    x_title: str,
    y_title: str,
    *,
    reference: Series = (),
    x_names: Sequence[str] = (),
    keeps_colors: bool = False,
) -> Markup:
    """Draw a line for each series that has points. `reference` is dashed and grey. With `x_names`, x counts them.

    With `keeps_colors`, a series without points stays in the legend, so that each has one colour in several charts.
    """
    drawn = {name: points for name, points in series.items() if points or keeps_colors}
    chart = _new_chart(
        "XY",
        (_REFERENCE_COLOR, *_SERIES_COLORS) if reference else _SERIES_COLORS,
        x_title=x_title,
        y_title=y_title,
        show_legend=len(drawn) > 1,
        margin_right=_ROOM_FOR_HALF_A_DATE if x_names else None,
        value_formatter=format_number,
        x_value_formatter=lambda value: f"{value:,.10g}",
    )
    if x_names:
        stride = ceil_div(len(x_names), _MAX_X_NAMES)
        chart.x_labels = [{"label": x_names[x], "value": x} for x in range(0, len(x_names), stride)]
    if reference:
        chart.add(None, reference, show_dots=False, stroke_style={"dasharray": "4, 4"})
    for name, points in drawn.items():
        chart.add(name, points, show_dots=len(points) <= _MAX_DOTS, dots_size=2.5)
    return Markup(chart.render(is_unicode=True))


def bars(values: Mapping[str, float], unit: str) -> Markup:
    """Draw a horizontal bar for each value, the first at the top."""
    chart = _new_chart(
        "HorizontalBar", _SERIES_COLORS[:1], x_title=unit, show_legend=False, value_formatter="{:,.3g}".format
    )
    chart.x_labels = list(values)[::-1]
    chart.add(unit, list(values.values())[::-1])
    return Markup(chart.render(is_unicode=True))


def format_number(value: float) -> str:
    """Return four significant digits, or of a large number all that are before its point."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def as_data_uri(chart: Markup) -> str:
    """Return a chart as the `src` of an image."""
    return "data:image/svg+xml;base64," + base64.b64encode(chart.encode(errors="replace")).decode()


def _new_chart(kind: str, colors: Sequence[str], **options: Any) -> Any:
    """Return an empty chart of the pygal class `kind`, in the report's style."""
    import pygal.style  # Not before it is needed, as it is slow to load.

    style = pygal.style.Style(
        background="transparent",
        plot_background="transparent",
        foreground=_TEXT_COLOR,
        foreground_strong=_TEXT_COLOR,
        foreground_subtle=_GRID_COLOR,
        guide_stroke_color=_GRID_COLOR,
        major_guide_stroke_color=_GRID_COLOR,
        font_family="system-ui, sans-serif",
        label_font_size=_FONT_SIZE,
        major_label_font_size=_FONT_SIZE,
        legend_font_size=_FONT_SIZE,
        title_font_size=_FONT_SIZE,
        opacity=1,
        stroke_width=2,
        colors=tuple(colors),
    )
    chart = getattr(pygal, kind)(
        style=style,
        width=520,
        height=330,
        margin=12,
        max_scale=7,
        legend_at_bottom=True,
        truncate_legend=_LONGEST_NAME,
        truncate_label=-1,
        js=[],
        disable_xml_declaration=True,
        **options,
    )
    chart.add_xml_filter(_without_scripts)
    return chart


def _without_scripts(root: Any) -> Any:
    for definitions in root.iter("defs"):
        definitions[:] = [element for element in definitions if element.tag != "script"]
    return root

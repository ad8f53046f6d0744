"""Charts as inline SVG. pygal draws one in some milliseconds, so a report can be made at every checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

Series = Sequence[tuple[float, float]]

_BLUE, _ORANGE, _GREY, _INK = "#2563eb", "#ea580c", "#94a3b8", "#334155"
_MOST_DOTS = 60


def _chart(kind: str, colors: Sequence[str], **options: Any) -> Any:
    import pygal.style  # Not before it is needed, as it is slow to load.

    sizes = dict.fromkeys(("label", "major_label", "legend", "title"), 15)
    style = pygal.style.Style(
        background="transparent",
        plot_background="transparent",
        foreground=_INK,
        foreground_strong=_INK,
        foreground_subtle="#e2e8f0",
        guide_stroke_color="#e2e8f0",
        major_guide_stroke_color="#e2e8f0",
        font_family="system-ui, sans-serif",
        opacity=1,
        stroke_width=2,
        colors=tuple(colors),
        **{f"{name}_font_size": size for name, size in sizes.items()},
    )
    plain = {"js": [], "disable_xml_declaration": True, "legend_at_bottom": True, "truncate_label": -1, "margin": 12}
    chart = getattr(pygal, kind)(
        style=style, width=520, height=330, max_scale=7, truncate_legend=-1, **plain, **options
    )
    chart.add_xml_filter(_without_scripts)
    return chart


def _without_scripts(root: Any) -> Any:
    for definitions in root.iter("defs"):
        definitions[:] = [each for each in definitions if each.tag != "script"]
    return root


def lines(series: Mapping[str, Series], x: str, y: str, reference: Series = (), names: Sequence[str] = ()) -> Markup:
    """`reference` is drawn in grey. With `names`, x counts them."""
    drawn = {name: points for name, points in series.items() if points}
    colors = [_GREY] * bool(reference) + [_BLUE, _ORANGE, "#16a34a", "#9333ea", "#0891b2", "#ca8a04"]
    numbers = {"value_formatter": "{:,.4g}".format, "x_value_formatter": lambda value: f"{value:,.6g}"}
    chart = _chart("XY", colors, x_title=x, y_title=y, show_legend=len(drawn) > 1, **numbers)
    if names:
        every = -(-len(names) // 5)
        chart.x_labels = [{"label": name, "value": n} for n, name in enumerate(names) if n % every == 0]
    if reference:
        chart.add(None, reference, show_dots=False, stroke_style={"dasharray": "4, 4"})
    for name, points in drawn.items():
        chart.add(name, points, show_dots=len(points) <= _MOST_DOTS, dots_size=2.5)
    return Markup(chart.render(is_unicode=True))


def bars(values: Mapping[str, float], unit: str) -> Markup:
    chart = _chart("HorizontalBar", [_BLUE], x_title=unit, show_legend=False, value_formatter="{:,.3g}".format)
    chart.x_labels = list(values)[::-1]
    chart.add(unit, list(values.values())[::-1])
    return Markup(chart.render(is_unicode=True))

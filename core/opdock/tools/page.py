"""A profile as one HTML page. It is built as a tree of elements, so names stay text, and it has no script."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from typing import Any
from xml.etree.ElementTree import Element, tostring

from opdock.runtime.explanation import grouped
from opdock.runtime.text import counted, format_bytes, format_count, format_seconds, printable, some
from opdock.tools.probes import Ceilings
from opdock.tools.profile import Profile, Span, TimedStep

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_COLOURS = ("#3b6fb6", "#e08a1e", "#2e9e73", "#c8504f", "#8667b5", "#3aa6b9", "#b5679a", "#8a8f98")
_TRACK_WIDTH = 20_000  # in drawing units, enough for the closest zoom
_ZOOMS = (1, 4, 16)
_PLOT_WIDTH, _PLOT_HEIGHT, _MARGIN = 520, 320, 56


def tag(name: str, *children: Element | str, **attributes: Any) -> Element:
    element = Element(name, {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()})
    element.text = printable("".join(child for child in children if isinstance(child, str)))
    element.extend(child for child in children if isinstance(child, Element))
    return element


def render_page(title: str, profile: Profile, ceilings: Mapping[str, Ceilings | None]) -> str:
    by_op = sorted(grouped(profile.steps, lambda timed: timed.step.op), key=_seconds, reverse=True)
    colours = {steps[0].step.op: _COLOURS[min(rank, len(_COLOURS) - 1)] for rank, steps in enumerate(by_op)}
    legend = [
        tag("li", tag("i", style=f"background: {colours[steps[0].step.op]}"), tag("span", _caption(steps, profile)))
        for steps in by_op
    ]
    by_backend = grouped(profile.steps, lambda timed: timed.step.backend)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        Element("meta", name="viewport", content="width=device-width"),
        tag("title", f"{title}: opdock profile"),
        tag("style", resources.files(__package__).joinpath("page.css").read_text("utf-8")),
    )
    body = tag(
        "body",
        tag("h1", title),
        tag("p", profile.summary()),
        tag("ul", *legend, class_="legend"),
        tag("h2", "Timeline"),
        _timeline(profile, by_backend, colours),
        tag("h2", "Roofline"),
        *(_roofline(steps, ceilings.get(steps[0].step.backend), colours) for steps in by_backend),
        tag("h2", "Steps, slowest first"),
        _table(profile),
    )
    return "<!doctype html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", method="html")


def _seconds(steps: Iterable[TimedStep]) -> float:
    return sum(timed.seconds for timed in steps)


def _caption(steps: Sequence[TimedStep], profile: Profile) -> str:
    return f"{steps[0].step.op} {profile.share(_seconds(steps)):.1%} in {counted(len(steps), 'step')}"


def _tooltip(timed: TimedStep) -> Element:
    step = timed.step
    return tag("title", f"{timed.index}: {step.title}, {format_seconds(timed.seconds)}\n{some(step.sources, 4)}")


def _timeline(profile: Profile, by_backend: Sequence[Sequence[TimedStep]], colours: Mapping[str, str]) -> Element:
    def place(seconds: float) -> float:
        return round(profile.share(seconds) * _TRACK_WIDTH, 1)

    def bar(timed: TimedStep, height: float = 1) -> Element:
        box = {"x": place(timed.start), "width": place(timed.seconds), "y": 1 - height, "height": height}
        return tag("a", tag("rect", _tooltip(timed), fill=colours[timed.step.op], **box), href=f"#step{timed.index}")

    def busy(spans: Sequence[Span]) -> Element:
        outline = (f"M{place(start)} 0h{max(place(length), 0.1)}v1H{place(start)}z" for _, _, start, length in spans)
        return tag("path", d="".join(outline), class_="busy")

    tracks = {steps[0].step.backend: list(map(bar, steps)) for steps in by_backend}
    for spans in grouped(profile.spans, lambda span: span[0]):
        tracks[f"{spans[0][0]}, {profile.share(sum(span[3] for span in spans)):.0%} busy"] = [busy(spans)]
    for key in dict.fromkeys(key for timed in profile.steps for key in timed.counters if key.startswith("peak:")):
        tracks[f"{key.removeprefix('peak:')} buffer, fullest"] = [
            bar(timed, round(timed.counters[key], 3)) for timed in profile.steps if key in timed.counters
        ]
    drawn = (
        tag("svg", *shapes, viewBox=f"0 0 {_TRACK_WIDTH} 1", preserveAspectRatio="none") for shapes in tracks.values()
    )
    axis = tag(
        "div", *(tag("span", format_seconds(profile.seconds * tenth / 10)) for tenth in range(10)), class_="axis"
    )
    zooms = [
        tag(
            "label",
            Element("input", {"checked": ""} if zoom == 1 else {}, type="radio", name="zoom", id=f"zoom{zoom}"),
            tag("span", f"{zoom}x"),
        )
        for zoom in _ZOOMS
    ]
    names = tag("div", *(tag("div", name) for name in tracks), class_="names")
    lanes = tag("div", tag("div", *drawn, axis, class_="lanes"), class_="scroll")
    return tag("section", tag("p", "Zoom", *zooms), tag("div", names, lanes, class_="timeline"))


def _roofline(steps: Sequence[TimedStep], ceilings: Ceilings | None, colours: Mapping[str, str]) -> Element:
    """Both axes are logarithmic. A dot's area is its step's time."""
    points = [
        (
            math.log10(timed.step.operations / timed.step.nbytes),
            math.log10(timed.step.operations / timed.seconds),
            timed,
        )
        for timed in steps
        if timed.step.operations and timed.step.nbytes and timed.seconds
    ]
    caption = steps[0].step.backend
    if not points:
        return tag("p", f"{caption}: no step has a count of its arithmetic.")
    xs, ys = [x for x, _, _ in points], [y for _, y, _ in points]
    if ceilings:
        peak, bandwidth = math.log10(ceilings.operations_per_second), math.log10(ceilings.bytes_per_second)
        xs, ys = [*xs, peak - bandwidth], [*ys, peak]
        caption += (
            f". The roof is what a large MatMul ({format_count(ceilings.operations_per_second)} operations/s) and a "
            f"large Relu ({format_bytes(ceilings.bytes_per_second)}/s) reach. Caches and integer products can beat it."
        )
    (left, right), (bottom, top) = ((math.floor(min(axis)), math.floor(max(axis)) + 1) for axis in (xs, ys))

    def across(x: float) -> float:
        return round(_MARGIN + (x - left) / (right - left) * _PLOT_WIDTH, 1)

    def up(y: float) -> float:
        return round(_MARGIN / 2 + (top - y) / (top - bottom) * _PLOT_HEIGHT, 1)

    shapes = [
        tag("text", "operations per byte", x=across((left + right) / 2), y=up(bottom) + 40, text_anchor="middle"),
        tag("text", "operations per second", x=0, y=up(top) - 14),
    ]
    for x in map(float, range(left, right + 1)):
        shapes.append(tag("path", d=f"M{across(x)} {up(top)}V{up(bottom)}", class_="grid"))
        shapes.append(tag("text", f"{10**x:g}", x=across(x), y=up(bottom) + 18, text_anchor="middle"))
    for y in map(float, range(bottom, top + 1)):
        shapes.append(tag("path", d=f"M{across(left)} {up(y)}H{across(right)}", class_="grid"))
        shapes.append(tag("text", format_count(10**y), x=across(left) - 6, y=up(y) + 4, text_anchor="end"))
    if ceilings:
        foot = max(left, bottom - bandwidth)
        roof = f"M{across(foot)} {up(foot + bandwidth)}L{across(peak - bandwidth)} {up(peak)}H{across(right)}"
        shapes.append(tag("path", d=roof, class_="roof"))
    total = _seconds(steps)
    for x, y, timed in sorted(points, key=lambda point: -point[2].seconds):
        radius = round(max(2.5, 30 * math.sqrt(timed.seconds / total)), 1)
        dot = tag("circle", _tooltip(timed), cx=across(x), cy=up(y), r=radius, fill=colours[timed.step.op])
        shapes.append(tag("a", dot, href=f"#step{timed.index}"))
    plot = tag("svg", *shapes, viewBox=f"0 0 {_PLOT_WIDTH + 2 * _MARGIN} {_PLOT_HEIGHT + 1.5 * _MARGIN}")
    return tag("figure", plot, tag("figcaption", caption))


def _table(profile: Profile) -> Element:
    headers, rows = profile.table(profile.slowest_first(), nodes=4)
    aligned = ["number" if header.startswith(">") else "" for header in headers]

    def line(kind: str, cells: Iterable[object], **attributes: Any) -> Element:
        pairs = zip(cells, aligned, strict=True)
        return tag("tr", *(tag(kind, str(cell), class_=alignment) for cell, alignment in pairs), **attributes)

    head = line("th", (header.lstrip(">") for header in headers))
    return tag("table", tag("thead", head), tag("tbody", *(line("td", row, id=f"step{row[0]}") for row in rows)))

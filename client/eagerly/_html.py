"""What notebooks show. Everything that is given here is text, and is escaped."""

import itertools
from collections.abc import Iterable, Sequence
from html import escape


def html_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]], content: str = "") -> str:
    """A table under a title, and then any `content` as it is laid out."""
    body = "".join(_row("td", row) for row in rows)
    table = f"<table><thead>{_row('th', headings)}</thead><tbody>{body}</tbody></table>"
    # The classes keep MathJax from taking dollar signs for formulas.
    opening = '<div class="tex2jax_ignore mathjax_ignore">'
    return f"{opening}<b>{escape(title)}</b>{table}{content and f'<pre>{escape(content)}</pre>'}</div>"


def _row(tag: str, cells: Sequence[object]) -> str:
    return "<tr>" + "".join(f'<{tag} style="text-align: left">{escape(str(cell))}</{tag}>' for cell in cells) + "</tr>"


def split_picture(bounds: Sequence[int], by_rows: bool) -> str:
    """A rectangle with a band for each member, as wide as its share."""
    bands = ""
    for member, (start, stop) in enumerate(itertools.pairwise(bounds)):
        at, size = (f"{100 * each / (bounds[-1] or 1):.3f}%" for each in (start, stop - start))
        place = f'y="{at}" height="{size}" width="100%"' if by_rows else f'x="{at}" width="{size}" height="100%"'
        colour = f"hsl({member * 137 % 360} 55% 65%)"
        bands += f'<rect {place} fill="{colour}"><title>member {member}: {start} to {stop}</title></rect>'
    return f'<svg width="160" height="100" role="img" aria-label="Each member\'s share">{bands}</svg>'

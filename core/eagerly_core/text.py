"""Making what users and peers wrote safe to show."""

from collections.abc import Collection, Sequence


def printable(text: str) -> str:
    """One line, with no character that a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def without_token(text: str, token: str | None) -> str:
    return text.replace(token.strip(), "[token]") if token else text


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Lines with aligned columns. Those whose positions are in `right` hold figures."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pattern = "  ".join(f"{{:{'>' if position in right else '<'}{width}}}" for position, width in enumerate(widths))
    return [pattern.format(*row).rstrip() for row in cells]

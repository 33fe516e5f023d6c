"""Tables for the terminal, which can be pasted into a Markdown file."""

Table = list[list[str]]  # The first line holds the headings.


def markdown(lines: Table) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    padded = [
        [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
        for first, *rest in [lines[0], rule, *lines[1:]]
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)

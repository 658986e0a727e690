"""JSON as transformers and accelerate read it (the standard library's parser), with the line of every key."""

import json
import re
from collections.abc import Iterator

from grpo_launch.config.text import DUPLICATE_KEY, MAX_DEPTH, MAX_VALUES, Document, Source, too_deep, too_many_values
from grpo_launch.errors import InputError
from grpo_launch.findings import Place

# An unclosed string is matched to its end too: failing there would start the search again at every later quote.
_TOKEN = re.compile(r'("(?:[^"\\]|\\.?)*"?)(\s*:)?|[{}\[\],]', re.DOTALL)
_TYPOS = {
    "/": "JSON has no comments: delete this one.",
    "#": "JSON has no comments: delete this one.",
    "'": "JSON takes double quotes only.",
    "\u201c": "Use straight quotes, not curly ones.",
    "\u00a0": "This is a non-breaking space: retype it as a plain one.",
    **dict.fromkeys("}],", "JSON allows no comma after the last entry."),
    **dict.fromkeys("TFN", "JSON spells them true, false and null."),
}


def parse_json(source: Source) -> Document:
    keys = list(_keys(source))  # first, since it applies the limits
    try:
        values = json.loads(source.text)
    except json.JSONDecodeError as error:
        help = _TYPOS.get(source.text[error.pos : error.pos + 1], "Check the commas, quotes and brackets here.")
        message = f"the file is not valid JSON: {error.msg}"
        raise InputError(message, help=help, place=source.place(error.lineno)) from None
    except ValueError as error:  # a number of thousands of digits
        raise InputError(f"the file is not valid JSON: {error}", help="Shorten it.", place=Place(source.name)) from None
    if not isinstance(values, dict):
        raise InputError("the file is not a JSON object", help='Write {"key": value, ...}.', place=Place(source.name))

    places: dict[str, Place] = {}
    findings = []
    for dotted, line in keys:
        if dotted in places:
            message = f"{dotted} is written twice, and this value replaces that of line {places[dotted].line}"
            findings.append(DUPLICATE_KEY.found(message, keys=[dotted], place=source.place(line)))
        places[dotted] = source.place(line)
    return Document(values, places, tuple(findings))


def _keys(source: Source) -> Iterator[tuple[str, int]]:
    """Every dotted key with its line. The items of a list are numbered."""
    path: list[str | int] = []
    line, counted_to = 1, 0
    for count, token in enumerate(_TOKEN.finditer(source.text)):
        line += source.text.count("\n", counted_to, token.start())
        counted_to = token.start()
        if len(path) > MAX_DEPTH:
            raise too_deep(source.place(line))
        if count > MAX_VALUES:
            raise too_many_values(source.place(line))
        if token[0] in "{[":
            path.append(0)
        elif not path:
            continue
        elif token[0] in "}]":
            path.pop()
        elif token[2]:
            path[-1] = token[1].strip('"')
            yield ".".join(map(str, path)), line
        elif token[0] == "," and isinstance(path[-1], int):
            path[-1] += 1

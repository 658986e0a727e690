"""Make a YAML text hold other values by the smallest edits, so that its comments, order and spelling stay.

ruamel.yaml does this too, but reads `no` and `1e-6` otherwise than PyYAML, which is what TRL reads the result with.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from textwrap import indent
from typing import Any

import yaml

_MERGE = "tag:yaml.org,2002:merge"
_DOCUMENT_MARK = re.compile(r"^(?:---|\.\.\.)(?:[ \t]+|$)", re.MULTILINE)
_LINE_END = re.compile(r"\r\n|\r|\n")
_COMMENT = re.compile(r"#.*")


@dataclass(frozen=True)
class _Edit:
    start: int
    end: int
    text: str


def rewrite(
    text: str,
    values: Mapping[str, Any],
    renamed: Mapping[str, str] | None = None,
    censor: Callable[[str], str] = str,
) -> str:
    """A text that PyYAML reads as exactly `values`. `renamed` maps old keys to new; comments pass through `censor`."""
    line_end = _LINE_END.search(text)
    text = _readable(_LINE_END.sub("\n", text.lstrip("\ufeff")).removesuffix("\n") + "\n")
    result = next(candidate for candidate in _candidates(text, values, renamed or {}) if _holds(candidate, values))
    result = _edited(result, [_Edit(*found.span(), censor(found[0])) for found in _comments(result)])
    return result.replace("\n", line_end[0]) if line_end else result


def _candidates(text: str, values: Mapping[str, Any], renamed: Mapping[str, str]) -> Iterator[str]:
    """From the one that keeps most. An alias must be spelt out once what it points at has changed."""
    comments = ""
    with suppress(yaml.YAMLError):
        comments = "".join(f"{found[0]}\n" for found in _comments(text))
        for keeps_aliases in (True, False):
            editor = _Editor(text, keeps_aliases)
            if _is_block_mapping(editor.root):
                yield _edited(text, list(editor.edits(editor.root, values, renamed)))
    yield comments + _dump(dict(values), flow=False)


def _readable(text: str) -> str:
    """Without the two mistakes that our reader forgives and PyYAML does not."""
    for candidate in (text, _DOCUMENT_MARK.sub("", text), _DOCUMENT_MARK.sub("", text).replace("\t", " ")):
        with suppress(yaml.YAMLError):
            yaml.compose(candidate, yaml.SafeLoader)
            return candidate
    return text


class _Loader(yaml.SafeLoader):
    """Notes where each value ends. For an alias, the node's own marks are those of its anchor."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.value_ends: dict[yaml.Node, int] = {}  # by the node of the key
        self.keys_with_aliases: set[yaml.Node] = set()
        self._end = self._aliases = 0

    def get_token(self) -> Any:
        token: Any = super().get_token()
        if token.end_mark.index > token.start_mark.index:  # the end of a block is empty, and lies beyond comments
            self._end = token.end_mark.index
        self._aliases += isinstance(token, yaml.AliasToken)
        return token

    def compose_node(self, parent: Any, index: Any) -> Any:
        aliases_before = self._aliases
        node = super().compose_node(parent, index)
        if isinstance(index, yaml.Node):
            self.value_ends[index] = self._end
            if self._aliases > aliases_before:
                self.keys_with_aliases.add(index)
        return node


class _Editor:
    def __init__(self, text: str, keeps_aliases: bool) -> None:
        self._text, self._keeps_aliases = text, keeps_aliases
        self._loader = _Loader(text)
        self._comments = list(_comments(text))
        self.root: Any = self._loader.get_single_node()

    def edits(self, mapping: yaml.Node, values: Mapping[Any, Any], renamed: Mapping[str, str]) -> Iterator[_Edit]:
        last_keys = {self._value(key): key for key, _ in mapping.value if key.tag != _MERGE}
        missing = dict(values)
        merged = self._value(mapping) if self._keeps_aliases else {}
        for key, node in mapping.value:
            if key.tag == _MERGE:
                yield from () if self._keeps_aliases else [self._replacing_lines(key, {})]
                continue
            name = written = self._value(key)
            if name not in values and name in renamed and renamed[name] not in last_keys:
                name = renamed[name]
            if name in missing and last_keys[written] is key:
                yield from self._entry_edits(key, node, name, missing.pop(name))
            else:
                yield self._replacing_lines(key, {})
        added = {name: value for name, value in missing.items() if name not in merged or not _same(merged[name], value)}
        last_key = mapping.value[-1][0]
        yield _Edit(self._next_line(last_key), self._next_line(last_key), _block(added, last_key.start_mark.column))

    def _entry_edits(self, key: yaml.Node, node: yaml.Node, name: Any, value: Any) -> list[_Edit]:
        is_renamed = name != self._value(key)
        renaming = [_Edit(key.start_mark.index, key.end_mark.index, _flow(name))] if is_renamed else []
        if _same(self._value(node), value) and (self._keeps_aliases or key not in self._loader.keys_with_aliases):
            return renaming
        start, end = node.start_mark.index, self._loader.value_ends[key]
        is_alias = start < key.end_mark.index
        if _is_block_mapping(node) and not is_alias and isinstance(value, Mapping) and value:
            return [*renaming, *self.edits(node, value, {})]
        if not is_alias and start < end and "\n" not in self._text[key.start_mark.index : end]:
            return [*renaming, _Edit(start, end, _flow(value))]
        return [self._replacing_lines(key, {name: value})]

    def _replacing_lines(self, key: yaml.Node, entries: Mapping[Any, Any]) -> _Edit:
        """The comments on the lines that go are kept, on lines of their own."""
        start, end = self._text.rfind("\n", 0, key.start_mark.index) + 1, self._next_line(key)
        column = key.start_mark.column
        comments = "".join(f"{' ' * column}{found[0]}\n" for found in self._comments if start <= found.start() < end)
        return _Edit(start, end, comments + _block(entries, column))

    def _next_line(self, key: yaml.Node) -> int:
        return self._text.index("\n", self._loader.value_ends[key] - 1) + 1

    def _value(self, node: yaml.Node) -> Any:
        # From a copy, since constructing a mapping folds its merges into the node.
        return yaml.safe_load(yaml.serialize(node))


def _comments(text: str) -> Iterator[re.Match[str]]:
    """A comment is whatever stands between two tokens, or on the line of a block scalar's `|`."""
    position = 0
    for token in yaml.scan(text, yaml.SafeLoader):
        start = token.start_mark.index
        if isinstance(token, yaml.ScalarToken) and token.style in ("|", ">"):
            start = text.index("\n", start)
        yield from _COMMENT.finditer(text, position, start)
        position = max(position, token.end_mark.index)


def _edited(text: str, edits: list[_Edit]) -> str:
    """The edits are in the order of the text."""
    pieces, position = [], 0
    for edit in edits:
        pieces += [text[position : edit.start], edit.text]
        position = edit.end
    return "".join([*pieces, text[position:]])


def _holds(text: str, values: Mapping[str, Any]) -> bool:
    try:
        return _same(yaml.safe_load(text), values)
    except yaml.YAMLError:
        return False


def _same(one: Any, other: Any) -> bool:
    """Unlike ==, it tells 8 from 8.0 and false from 0."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_same(one[name], other[name]) for name in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return repr(one) == repr(other)


def _is_block_mapping(node: yaml.Node | None) -> bool:
    return isinstance(node, yaml.MappingNode) and not node.flow_style


class _Dumper(yaml.SafeDumper):
    """Writes each value on one line, and without anchors, whose names could clash with the user's."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


def _dump(value: Any, *, flow: bool) -> str:
    return yaml.dump(
        value, Dumper=_Dumper, default_flow_style=flow, sort_keys=False, allow_unicode=True, width=math.inf
    )


def _block(values: Mapping[Any, Any], column: int = 0) -> str:
    return indent(_dump(dict(values), flow=False), " " * column) if values else ""


def _flow(value: Any) -> str:
    return _dump([value], flow=True).strip()[1:-1]

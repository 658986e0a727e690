"""How a chat template opens and closes the assistant's turn, found by rendering a short chat."""

from collections.abc import Mapping
from dataclasses import replace

from grpo_launch.data.prompts import Chat, Codec, Ending, Failure
from grpo_launch.facts.text import Token, Tokenizer

_QUESTION = {"role": "user", "content": "a short question"}
_REPLY = {"role": "assistant", "content": "a short reply"}


def with_turns(tokenizer: Tokenizer, codec: Codec, added_tokens: Mapping[int, str]) -> Tokenizer:
    if codec.render is None:
        return tokenizer
    opened, closed = codec.render([Chat([_QUESTION], Ending.OPEN), Chat([_QUESTION, _REPLY], Ending.CLOSED)])
    [closing_ids] = codec.encode([_after(_REPLY, closed)], False)
    # The first marker, since some templates close the whole chat with a second.
    markers = (Token(added_tokens[number], number) for number in closing_ids if added_tokens.get(number, "").strip())
    opening = _after(_QUESTION, opened)
    return replace(
        tokenizer,
        has_chat_template=True,
        end_of_turn=next(markers, None),
        opens_thinking="<think>" in opening,
        # Qwen3 writes the tag itself, and its template shows that only in a finished turn.
        thinks="</think>" not in opening and ("<think>" in opening or "<think>" in _after(_QUESTION, closed)),
    )


def _after(message: Mapping[str, str], rendered: str | Failure) -> str:
    if isinstance(rendered, Failure) or message["content"] not in rendered:
        return ""
    return rendered.rpartition(message["content"])[2]

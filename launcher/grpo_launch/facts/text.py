"""The tokenizer, the data and the reward functions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from grpo_launch.facts.images import Images, RowImages
from grpo_launch.facts.tools import ToolUse
from grpo_launch.findings import Change, Place


@dataclass(frozen=True)
class Token:
    text: str
    id: int


@dataclass(frozen=True)
class Tokenizer:
    largest_id: int
    largest_ordinary_id: int  # without the added tokens, which often reach past the embedding and are never used
    pad: Token | None = None
    bos: Token | None = None
    eos: Token | None = None
    special_tokens_are_known: bool = True  # False: its class may have defaults for those that the files leave out
    generation_eos_ids: tuple[int, ...] = ()  # the model's own, from generation_config.json or config.json
    has_chat_template: bool = False
    end_of_turn: Token | None = None  # what the template writes after an assistant's message
    opens_thinking: bool = False  # the template starts the assistant's turn with <think>
    thinks: bool = False  # the model is left to reason before it answers, whoever writes the tag


class Flaw(str, Enum):
    """What is wrong with a row."""

    NULL = "null"
    EMPTY = "empty"
    NOT_A_PROMPT = "not-a-prompt"  # neither text nor a list of messages
    LAST_ROLE = "last-role"
    MISSPELT_ROLE = "misspelt-role"
    TEMPLATE = "template"
    PLACEHOLDERS = "placeholders"  # not one for each image
    BAD_IMAGE = "bad-image"
    ABSENT_IMAGE = "absent-image"  # its file is not on this machine


@dataclass(frozen=True)
class FlawedRows:
    flaw: Flaw
    count: int
    first_row: int  # counted from 1
    detail: str = ""  # of the first


@dataclass(frozen=True)
class Split:
    name: str
    rows: int
    columns: tuple[str, ...]
    is_sample: bool = False  # only its first `rows` rows were read
    text_prompts: int = 0
    chat_prompts: int = 0
    chats_as_text: int = 0  # text prompts that spell out a list of messages, as a CSV file leaves them
    flawed: tuple[FlawedRows, ...] = ()
    has_images: bool = False
    images: Images | None = None  # None also where none could be counted
    prompts_by_tokens: Mapping[int, int] = field(default_factory=dict)  # empty unless every prompt was measured
    largest_token_id: int | None = None
    doubles_bos: bool = False  # the engine is fed two BOS tokens

    @property
    def has_uncounted_images(self) -> bool:
        return self.has_images and not (self.images and self.images.are_all_counted)

    @cached_property
    def prompts_of_the_commonest_length(self) -> int:
        return max(self.prompts_by_tokens.values(), default=0)

    def prompts_longer_than(self, tokens: int) -> int:
        return sum(count for length, count in self.prompts_by_tokens.items() if length > tokens)


@dataclass(frozen=True)
class Obstacle:
    """Why `load_dataset` would not return data that is there."""

    message: str
    help: str
    suggestion: Change | None = None


@dataclass(frozen=True)
class Data:
    name: str
    key: str | None  # the recipe key that names it; None for a script's own object
    split_names: tuple[str, ...]
    train: Split | None = None
    evaluation: Split | None = None
    missing_splits: Mapping[str, str] = field(default_factory=dict)  # by the recipe key that asks for each
    held_out_rows: int = 0  # rows of `train` that a mixture's test_split_size takes away
    is_streamed: bool = False
    obstacle: Obstacle | None = None
    has_shifted_columns: bool = False  # a CSV file's rows have more fields than its header

    @property
    def splits(self) -> tuple[Split, ...]:
        return tuple(split for split in (self.train, self.evaluation) if split is not None)


@dataclass(frozen=True)
class Reward:
    """A reward function. What its source does not show keeps the default, which raises no finding."""

    name: str
    place: Place | None = None
    problem: str | None = None  # why it cannot be loaded
    required: tuple[str, ...] = ()  # keyword arguments that it cannot do without
    accepted: tuple[str, ...] | None = None  # None: any, through **kwargs
    reads_messages: bool = False  # it indexes a completion as a list of messages
    expects_think_tag: bool = False  # it looks for <think> at the start of a completion
    missing_package: str | None = None


@dataclass(frozen=True)
class Text:
    # Over the training and evaluation data, as TRL would feed the engine but before truncation. Never from a sample.
    longest_prompt_tokens: int | None = None
    mean_prompt_tokens: int | None = None
    has_images: bool = False
    tokenizer: Tokenizer | None = None
    data: Data | None = None
    rewards: tuple[Reward, ...] | None = None  # reward models included, in TRL's order; None: not known
    # What the recipe's own limits leave for a prompt, kept here since a correction may drop or raise them.
    implied_prompt_tokens: int = 0
    tool_use: ToolUse = field(default_factory=ToolUse)
    rehearsed_prompt_tokens: int = 0  # the longest of the few prompts that a rehearsal scored

    @property
    def seen_prompt_tokens(self) -> int:
        """Some prompt is at least this long, even where the longest is not known."""
        return max(self.rehearsed_prompt_tokens, self.tool_use.observation_tokens or 0)

    @property
    def has_uncounted_images(self) -> bool:
        return any(split.has_uncounted_images for split in self.data.splits) if self.data else self.has_images

    @cached_property
    def heaviest_rows(self) -> tuple[RowImages, ...]:
        """Those with the most image tokens, in that order."""
        splits = self.data.splits if self.data else ()
        rows = (row for split in splits if split.images for row in split.images.heaviest)
        return tuple(sorted(rows, key=lambda row: -row.tokens))

    @property
    def longest_text_tokens(self) -> int:
        """Of whatever was counted. Images and rows that were not may make a prompt longer."""
        splits = self.data.splits if self.data else ()
        counted = (tokens for split in splits for tokens in split.prompts_by_tokens)
        return self.longest_prompt_tokens or max(counted, default=0)

    @classmethod
    def of(cls, tokenizer: Tokenizer | None, data: Data | None, rewards: tuple[Reward, ...] | None) -> "Text":
        splits = data.splits if data else ()
        lengths = [entry for split in splits for entry in split.prompts_by_tokens.items()]
        has_images = any(split.has_images for split in splits)
        longest = mean = None
        if lengths and all(split.prompts_by_tokens or not (split.rows or split.is_sample) for split in splits):
            is_whole = not any(split.has_uncounted_images for split in splits)
            longest = max(tokens for tokens, _ in lengths) if is_whole else None
            mean = round(sum(tokens * count for tokens, count in lengths) / sum(count for _, count in lengths))
        return cls(longest, mean, has_images, tokenizer, data, rewards)

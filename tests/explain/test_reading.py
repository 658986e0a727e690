import gzip
import json
import random
from itertools import repeat
from types import SimpleNamespace

import psutil
import pytest

from grpo_launch.errors import InputError
from grpo_launch.explain import explain_log
from grpo_launch.explain.keywords import KeywordFilter
from grpo_launch.explain.reading import BLOCK_BYTES, CONTEXT_BYTES
from grpo_launch.explain.signatures import SIGNATURES
from grpo_launch.units import MIB
from tests.explain.logs import OVERFLOW, STEP, explained, torchrun_ends, traceback
from tests.planning import run_cli

LOG = STEP + traceback(OVERFLOW, "backward", prefix="[rank1]: ") + torchrun_ends()
BAR = "\r 10%|\u2588\u2588   | 1/10 [00:01<00:09]"
VARIANTS = {
    "crlf": LOG.replace("\n", "\r\n").encode(),
    "bom": LOG.encode("utf-8-sig"),
    "utf-16": LOG.encode("utf-16"),
    "utf-16 without a mark": LOG.encode("utf-16-le"),
    "colour": LOG.replace("out of", "\x1b[1;31mout\x1b[0m of").replace("4.50", "\x1b[36m4.50\x1b[0m").encode(),
    "progress bars": LOG.replace("[rank1]", BAR * 3 + "[rank1]").encode(),
    "srun": LOG.replace("[rank1]", "1: [rank1]").encode(),
    "bad bytes": b"\x80" + LOG.encode().replace(b"call(it)", b"\xff\xfe\x00"),
    "zero bytes of a rotated file": b"\0" * 999 + LOG.encode(),
    "gzip": gzip.compress(LOG.encode()),
    "gzip appended to": gzip.compress(STEP.encode()) + gzip.compress(LOG.removeprefix(STEP).encode()),
    "gzip cut short": gzip.compress(LOG.encode())[:-12],
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_log_reads_the_same_however_it_was_saved(name):
    [finding], [plain] = explained(VARIANTS[name]), explained(LOG)
    assert (finding.message, finding.place.line) == (plain.message, plain.place.line)


@pytest.mark.parametrize("edge", [BLOCK_BYTES - CONTEXT_BYTES, BLOCK_BYTES])
@pytest.mark.parametrize("early_bytes", [1, 20, 245])
def test_a_failure_may_lie_across_two_blocks(edge, early_bytes):
    [finding] = explained(b"\n" * (edge - early_bytes) + LOG.removeprefix(STEP).encode() + b"\n" * (2 * CONTEXT_BYTES))
    assert (finding.message, finding.place.line) == (explained(LOG)[0].message, edge - early_bytes + 6)


def test_the_filter_never_misses_a_keyword():
    keywords = [keyword.encode() for signature in SIGNATURES for keyword in signature.keywords]
    sieve = KeywordFilter(keywords)
    assert all(keyword in sieve.possible_in(b"x" * shift + keyword) for keyword in keywords[::5] for shift in range(8))
    assert all(len(keyword) < 15 for keyword in sieve.possible_in(b"x" * 99))


@pytest.mark.parametrize("filler", [b"x", (OVERFLOW + "\n").encode()], ids=["one endless line", "every line matches"])
def test_memory_does_not_grow_with_the_log(filler):
    chunks = iter([*repeat(filler * (MIB // len(filler)), 96), b"\n" + LOG.encode()])
    resident_bytes = []

    def read(_):
        resident_bytes.append(psutil.Process().memory_info().rss)
        return next(chunks, b"")

    assert explain_log(SimpleNamespace(read=read))[0].code == "out-of-memory"
    assert max(resident_bytes) - resident_bytes[0] < 40 * MIB


def test_any_jumble_of_known_phrases_is_explained():
    pieces = [keyword.encode() for signature in SIGNATURES for keyword in signature.keywords]
    pieces += [*(line.encode() for line in LOG.splitlines()), b"\n", b"\r", b"\xff", b"9" * 5000, b"{0}"] * 15
    for seed in range(60):
        choose = random.Random(seed)
        findings = explained(b"".join(piece + choose.choice([b"", b"\n"]) for piece in choose.choices(pieces, k=12)))
        assert findings
        assert all(finding.help and len(finding.message) < 1000 for finding in findings)


@pytest.mark.parametrize("name", ["absent.log", "."])
def test_what_is_not_a_file_is_bad_input(tmp_path, name):
    with pytest.raises(InputError, match="cannot be read"):
        explain_log(tmp_path / name)


def test_the_command_reads_standard_input(tmp_path):
    answer = json.loads(run_cli(tmp_path, "explain", "-", "--json", input=LOG).stdout)
    assert (answer["format_version"], answer["findings"][0]["code"]) == (1, "out-of-memory")
    assert "--ignore" not in answer["findings"][0]["help"]

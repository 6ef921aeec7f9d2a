"""The words of podthaw's own sentences, with their number of tokens. scripts/words.py writes words.txt.

They bound the tokens of a text with no tokenizer. A token is at least one byte, so a byte counts as one, which holds for
names, hex and any script. Only the listed words count as less. A ratio such as four characters to a token would be too
low by four for text that a pod chooses.
"""

import re
from functools import cache
from pathlib import Path

WORDS_FILE = Path(__file__).with_name("words.txt")
# As GPT-2 splits text before it merges bytes
PIECE = re.compile(r"'(?:[stmd]|re|ve|ll)| ?(?:[^\W\d_]+|\d+|(?:[^\w\s]|_)+)|\s")


@cache
def _known_words() -> dict[str, int]:
    """A line of the file is a number of tokens and then words, as in: 1 ·the ·pod name"""
    lines = WORDS_FILE.read_text(encoding="utf-8").splitlines()
    rows = [line.split() for line in lines if not line.startswith("#")]
    return {word.replace("·", " "): int(tokens) for tokens, *words in rows for word in words}


def is_everyday_word(word: str) -> bool:
    return len(word) == 1 or word.isdigit() or word in _known_words() or f" {word}" in _known_words()


def max_tokens(text: str) -> int:
    known = _known_words()
    return sum(known.get(piece) or len(piece.encode()) for piece in PIECE.findall(text))

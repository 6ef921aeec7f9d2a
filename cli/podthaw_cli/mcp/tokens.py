"""An upper bound on the tokens of a text, with no tokenizer.

A token is at least one byte, so a byte counts as one, which holds for names, hex and any script. Only the words in
words.txt count as less. A ratio such as four characters to a token would be too low by four for text that a pod chooses.
"""

import re
from functools import cache
from pathlib import Path

_PIECE = re.compile(r" ?(?:[^\W\d_]+|\d+|(?:[^\w\s]|_)+)|\s")  # as tokenizers split text before they merge bytes


@cache
def _known_words() -> dict[str, int]:
    """A line of the file is a number of tokens and then words, as in: 1 ·the ·pod name"""
    lines = Path(__file__).with_name("words.txt").read_text(encoding="utf-8").splitlines()
    rows = [line.split() for line in lines if not line.startswith("#")]
    return {word.replace("·", " "): int(tokens) for tokens, *words in rows for word in words}


def max_tokens(text: str) -> int:
    known = _known_words()
    return sum(known.get(piece) or len(piece.encode()) for piece in _PIECE.findall(text))

"""Writes core/podthaw/words.txt: `python -m scripts.words TOKENIZER`.

TOKENIZER is the file tokenizer.json of the model openai-community/gpt2 on Hugging Face. A word that the list lacks only
counts as more tokens than it is, so the list need not follow each change of a sentence.
"""

import ast
import json
import re
import sys
import textwrap
from collections.abc import Iterator
from itertools import groupby, pairwise, product
from pathlib import Path

from podthaw.words import PIECE, WORDS_FILE
from podthaw_cli.mcp.fitting import FOR_A_PERSON

TOP = Path(__file__).parent.parent
SOURCES = (
    *(f"core/podthaw/{part}/**/*.py" for part in ("api", "explain", "history", "remedy", "usage")),
    *(f"cli/podthaw_cli/{part}.py" for part in ("backends/*", "render/*", "mcp/answers", "mcp/fitting")),
)
# What joins the fields of an answer, and the fields whose names are put together
_JOINTS = product(("", '"', '."', '`."', ')."'), ("", "}", "]", "}]"), (',"', ',{"', ":", ':"', ':{"', ':["', ':[{"'))
_STEPS = product(("nextStep", "remedies", "recommended"), [FOR_A_PERSON])
_PATTERN = re.compile(r"[|\\]")


def texts_in(source: str) -> Iterator[str]:
    """Its strings but for docstrings and patterns, and its records' fields as JSON names them."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            if not _PATTERN.search(node.value):
                yield node.value
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.target.id.islower():
            first, *rest = node.target.id.split("_")
            yield first + "".join(map(str.capitalize, rest))


def count_tokens(piece: str, ranks: dict[str, int]) -> int:
    """Byte-pair encoding, for ASCII. A merge is written as `Ġt he`, where Ġ is a space."""
    parts = list(piece.replace(" ", "Ġ"))
    while merges := [(ranks[key], at) for at, pair in enumerate(pairwise(parts)) if (key := " ".join(pair)) in ranks]:
        _, at = min(merges)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return len(parts)


def main(tokenizer: str) -> None:
    merges = json.loads(Path(tokenizer).read_bytes())["model"]["merges"]
    ranks = {merge if isinstance(merge, str) else " ".join(merge): rank for rank, merge in enumerate(merges)}
    files = [path for source in SOURCES for path in TOP.glob(source)]
    pieces = {piece for path in files for text in texts_in(path.read_text()) for piece in PIECE.findall(text)}
    words = {piece for piece in pieces if piece.isascii() and piece.strip().isalpha()}
    words |= {f" {word}" for word in words if word[0].isupper()}  # a cause or a condition, put into a sentence
    words |= set(map("".join, (*_JOINTS, *_STEPS)))
    counted = sorted((tokens, word) for word in words if (tokens := count_tokens(word, ranks)) < len(word))
    lines = ["# Written by scripts/words.py: words by their number of tokens in GPT-2. · is a leading space."]
    for tokens, group in groupby(counted, key=lambda entry: entry[0]):
        text = " ".join(word.replace(" ", "·") for _, word in group)
        lines += [f"{tokens} {line}" for line in textwrap.wrap(text, 400)]
    WORDS_FILE.write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])

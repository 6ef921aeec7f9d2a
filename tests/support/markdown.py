"""Reads a page as a real Markdown parser does, and fails on anything that a forge would act on."""

import re
from types import SimpleNamespace

from markdown_it import MarkdownIt

_PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
_OUR_BLOCKS = ("heading", "paragraph", "bullet_list", "list_item", "table", "thead", "tbody", "tr", "th", "td", "fence")
# GitHub, GitLab and Jira find these in the text that the parser leaves: mentions, references, addresses, emoji and math.
_ACTED_ON = re.compile(r"[@#!~$&^\[]|%\w|://|www\.|\w\.[a-z]{2}|:[a-z_]+:|\b[A-Z]{2,}-\d|\bgh-\d|\b[0-9a-f]{40}\b")


def parsed(markdown):
    """`blocks` are the types of its blocks, `text` is what it reads as, and `code` its code spans and blocks."""
    page = SimpleNamespace(blocks=[], text="", code=[], strong=[])
    for block in _PARSER.parse(markdown):
        if block.type == "fence":
            page.code.append(block.content)
        if block.type != "inline":
            assert re.sub("_(open|close)$", "", block.type) in _OUR_BLOCKS, markdown
            page.blocks.append(block.type)
            continue
        for before, token in zip([None, *block.children], block.children, strict=False):
            assert token.type in ("text", "code_inline", "strong_open", "strong_close"), markdown
            assert token.type != "text" or not _ACTED_ON.search(token.content), markdown
            if token.type == "code_inline":
                page.code.append(token.content)
            if before and before.type == "strong_open":
                page.strong.append(token.content)
            page.text += token.content
        page.text += "\n"
    return page

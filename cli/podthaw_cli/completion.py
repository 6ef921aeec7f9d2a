"""kubectl_complete-podthaw: kubectl calls it with the words so far, to complete `kubectl podthaw`."""

import sys

from click.shell_completion import ShellComplete

from podthaw_cli.main import podthaw

_DEFAULT, _NO_FILES = ":0", ":4"  # kubectl's directives


def main() -> None:
    *words, partial = sys.argv[1:] or [""]
    items = ShellComplete(podthaw, {}, "podthaw", "").get_completions(words, partial)
    plain = [item.value for item in items if item.type == "plain"]
    print(*plain, _NO_FILES if len(plain) == len(items) else _DEFAULT, sep="\n")

"""The code in the manual's pages."""

import re

from tools.workspace import ROOT


def snippets(page, language):
    text = (ROOT / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands(page, program=""):
    """Return the page's commands that start with `program`.

    A line that does not start with a word continues the command before it.
    """
    found = (re.split(r"\n(?=\w)", snippet.strip()) for snippet in snippets(page, "sh"))
    return [command for block in found for command in block if command.startswith(program)]

"""Running the code on a result's model card, as its reader would."""

import contextlib
import io

from markdown_it import MarkdownIt


def run_code(folder):
    """Returns what it printed, and the names that it defined."""
    tokens = MarkdownIt().parse((folder / "README.md").read_text())
    (code,) = (token.content for token in tokens if token.info == "python")
    names, printed = {}, io.StringIO()
    with contextlib.chdir(folder), contextlib.redirect_stdout(printed):
        exec(code, names)
    return printed.getvalue(), names

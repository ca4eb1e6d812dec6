"""Each example in the tables of docs/errors.md raises the error that its row names."""

import builtins
import re
import runpy

import pytest

import hybrid
from tests.conftest import ROOT

PAGE = (ROOT / "docs" / "errors.md").read_text()
ROW = re.compile(r"^\| `(\w+)` \| (.+) \| `(.+?)` \| .+ \|$", re.M)
KERNELS, _, CALLS = PAGE.partition("## In the text of a kernel")[2].partition("## In a call")


def run(example, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(re.search(r"```python\n(.*?)^try:", PAGE, re.S | re.M)[1] + example + "\n")
    runpy.run_path(str(script))


@pytest.mark.parametrize(
    ("error", "words", "example"),
    [(error, words, f"@hybrid.kernel\ndef f(x):\n    {body}\nf(m)") for error, words, body in ROW.findall(KERNELS)]
    + ROW.findall(CALLS),
)
def test_row(error, words, example, tmp_path):
    with pytest.raises(Exception, match=re.escape(words)) as caught:
        run(example, tmp_path)
    public = (
        kind for kind in caught.type.__mro__ if hasattr(builtins, kind.__name__) or hasattr(hybrid, kind.__name__)
    )
    assert next(public) is (getattr(builtins, error, None) or getattr(hybrid, error))


def test_no_row_is_missed():
    rows = [line for line in (KERNELS + CALLS).split("\n") if line.startswith("| `")]
    assert len(rows) == len(ROW.findall(KERNELS + CALLS)) > 20

import re
import subprocess
import sys

from conftest import ROOT


def test_the_readme_works_as_written(cli, write):
    text = (ROOT / "README.md").read_text()
    write(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    commands = re.findall(r"^tunefleet ((?:tune|best|export) .*)$", text, re.MULTILINE)
    assert len([cli(command) for command in commands]) == 3
    served = "import torch, tunefleet, work; tunefleet.use('tuned.json'); print(work.softmax(torch.ones(300, 4))[0, 0].item())"
    assert subprocess.run([sys.executable, "-c", served], capture_output=True, text=True).stdout == "0.25\n"

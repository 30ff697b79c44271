"""The example classes of docs/python.md, as an importable module."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs" / "python.md").read_text()
SOURCES = [
    block
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    if re.search(r"^class (Contrastive|TransformerDynamics)\(", block, re.MULTILINE)
]
exec("\n".join(SOURCES))

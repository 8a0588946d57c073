import subprocess
import sys

from pretrained import EMBEDDER, RERANKER, download
from serving import ROOT, Server


def test_the_search_example_ranks_the_answer_first():
    for name in (EMBEDDER, RERANKER):
        download(name)
    with Server(EMBEDDER, RERANKER) as server:
        command = [sys.executable, ROOT / "examples" / "search.py", "--server", server.address]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "448" in printed.splitlines()[1]

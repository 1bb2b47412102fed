"""Runs each page's examples in order, in a folder of its own. A block after `<!-- not run: REASON -->` is left out.

Tiny random models stand in for the named ones, unless KVFOLD_REAL_MODELS is set, as by `make test-examples`.
"""

import contextlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import urllib.request

import pytest
from serving_support import wait_until
from support import ROOT, build_model
from tool_support import chat_model, tokenizer_for

BLOCK = re.compile(r"(?P<skipped><!-- not run: .*? -->\n)?```(?P<language>sh|python)\n(?P<code>(?s:.*?))```")
PAGES = [
    page for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))) if BLOCK.search(page.read_text())
]


def examples(page):
    blocks = (block for block in BLOCK.finditer(page.read_text()) if not block["skipped"])
    return [(block["language"], block["code"]) for block in blocks if not block["code"].startswith("make ")]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory, tokenizer):
    if os.environ.get("KVFOLD_REAL_MODELS"):
        return {}
    folder = tmp_path_factory.mktemp("models")
    plain, with_tools = folder / "SmolLM2-1.7B-Instruct", folder / "tools"
    build_model("llama", vocab_size=len(tokenizer), max_position_embeddings=8192).save_pretrained(plain)
    tokenizer.save_pretrained(plain)
    chat_model().save_pretrained(with_tools)
    tokenizer_for("hermes").save_pretrained(with_tools)
    models = {r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct": str(plain), r"ibm-granite/[\w.-]+": str(with_tools)}
    return models | {
        "--minutes 1": "--minutes 0.1 --min-speed 0.01",
        "(--file [^\n]*--prompt)": r"--max-new-tokens 8 \1",
    }


@contextlib.contextmanager
def serving(arguments, port):
    def is_ready():
        assert process.poll() is None
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return True

    with subprocess.Popen([sys.executable, "-m", *arguments, "--port", str(port)]) as process:
        try:
            wait_until(is_ready, 600, interval=0.1)
            yield
        finally:
            process.terminate()


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.stem)
def test_the_examples_run(page, run, stand_ins, tmp_path, monkeypatch, capsys):
    for name in ("LICENSE", "CONTRIBUTING.md"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}")
    if stand_ins:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    names, transcript = {}, []
    with contextlib.ExitStack() as servers:
        for language, code in examples(page):
            for pattern, replacement in (stand_ins | {":8000": f":{port}"}).items():
                code = re.sub(pattern, replacement, code)
            if language == "python":
                exec(compile(code, page, "exec"), names)
                transcript += capsys.readouterr()
            for line in code.splitlines() if language == "sh" else ():
                words = shlex.split(line, comments=True)
                if words[:2] == ["kvfold", "serve"]:
                    servers.enter_context(serving(words, port))
                elif words[0] == "kvfold":
                    status, *printed = run(*words[1:])
                    assert status == 0, printed
                    transcript += [f"$ {line}\n", *printed]
                else:
                    subprocess.run(line, shell=True, check=True, stdin=subprocess.DEVNULL)
    print(*transcript, sep="")

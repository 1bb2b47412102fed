"""Runs each page's examples in order, in a folder of its own. A block after `<!-- not run: REASON -->` is left out.

Tiny random models stand in for the named ones, unless KVFOLD_REAL_MODELS is set, as by `make test-examples`.
"""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from support import ROOT, build_model
from tool_support import chat_model, tokenizer_for

from benchmarks.servers import started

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


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.stem)
def test_the_examples_run(page, run, stand_ins, tmp_path, monkeypatch, capsys):
    for name in ("LICENSE", "CONTRIBUTING.md"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}")
    if stand_ins:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    names, transcript, replacements = {}, [], dict(stand_ins)

    def adapted(code):
        for pattern, replacement in replacements.items():
            code = re.sub(pattern, replacement, code)
        return code

    with contextlib.ExitStack() as servers:
        for language, code in examples(page):
            if language == "python":
                exec(compile(adapted(code), page, "exec"), names)
                transcript += capsys.readouterr()
            for line in map(adapted, code.splitlines()) if language == "sh" else ():
                words = shlex.split(line, comments=True)
                if words[:2] == ["kvfold", "serve"]:
                    url, _ = servers.enter_context(started([sys.executable, "-m", *words], {}))
                    replacements["http://127.0.0.1:8000"] = url
                elif words[0] == "kvfold":
                    status, *printed = run(*words[1:])
                    assert status == 0, printed
                    transcript += [f"$ {line}\n", *printed]
                else:
                    subprocess.run(line, shell=True, check=True, stdin=subprocess.DEVNULL)
    print(*transcript, sep="")

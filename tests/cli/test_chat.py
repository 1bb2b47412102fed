"""What `generate` and `chat` give the model to read, and what they keep of it."""

import datetime
import fcntl
import io
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import termios
import threading
import time
from pathlib import Path

import pytest
from support import FIXTURES

from kvfold import InputError
from kvfold.cli import conversation, main
from kvfold.cli.history import History, read_history, write_history

SHORT = "--max-new-tokens", 3
DOCUMENT = "The key is under the mat.\n\n" + "Nothing else matters. " * 50 + "The end."


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def prompts(monkeypatch, tokenizer):
    """The text of each prompt that a reply is generated for."""
    seen, generate_on_cache = [], conversation.generate_on_cache

    def spy(model, model_tokenizer, ids, cache, **options):
        seen.append(tokenizer.decode(ids))
        return generate_on_cache(model, model_tokenizer, ids, cache, **options)

    monkeypatch.setattr(conversation, "generate_on_cache", spy)
    return seen


@pytest.fixture
def run_on(monkeypatch, capsys):
    """Like `run`, with a real file, pipe or terminal as standard input."""

    def run_on(stdin, *arguments):
        monkeypatch.setattr(sys, "argv", ["kvfold", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", stdin)
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run_on


def saved(name="chat.json"):
    return json.loads(Path(name).read_text())


def turns(name="chat.json"):
    return [message["content"] for message in saved(name)["messages"] if message["role"] == "user"]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_every_document_is_read_with_its_name(run, model_folder, prompts):
    Path("a.txt").write_text("Alpha\n")
    Path("b.txt").write_text("  Beta\n")
    common = "generate", model_folder, *SHORT, "--prompt", "Why?"
    run(*common, "--file", "a.txt", "--file", "b.txt", stdin="Gamma\n")
    run(*common, "--file", "-", "--file", "a.txt", stdin="Gamma\n")
    run(*common, "--file", "a.txt", stdin=" \n")
    run(*common, stdin="Alpha\n")
    run("chat", model_folder, *SHORT, "--file", "a.txt", "--file", "b.txt", stdin="Why?\n")
    assert [prompt.partition("user\n")[2].partition("<|im_end|>")[0] for prompt in prompts] == [
        "File a.txt:\nAlpha\n\nFile b.txt:\n  Beta\n\nFile standard input:\nGamma\n\nWhy?",
        "File standard input:\nGamma\n\nFile a.txt:\nAlpha\n\nWhy?",
        "Alpha\n\nWhy?",
        "Alpha\n\nWhy?",
        "File a.txt:\nAlpha\n\nFile b.txt:\n  Beta\n\nWhy?",
    ]


def test_kinds_of_standard_input(run_on, model_folder, prompts, monkeypatch):
    common = "generate", model_folder, *SHORT, "--prompt", "Why?"
    Path("a.txt").write_text("Alpha")
    with open(os.open(os.devnull, os.O_WRONLY)) as unreadable, open("a.txt") as redirected:
        assert run_on(None, *common)[0] == run_on(unreadable, *common)[0] == 0
        assert run_on(redirected, *common, "--file", "a.txt")[0] == 0
    reader, writer = os.pipe()
    with open(reader) as pipe:
        with monkeypatch.context() as patch:
            patch.setattr("kvfold.cli.documents._PIPE_SECONDS", 0)
            status, _, notes = run_on(pipe, *common)
        assert (status, "< /dev/null" in notes) == (2, True)
        threading.Timer(1.2, lambda: (os.write(writer, b"Late"), os.close(writer))).start()
        assert run_on(pipe, *common)[0] == 0
    assert [prompt.partition("user\n")[2].partition("Why?")[0] for prompt in prompts] == [
        "",
        "",
        "Alpha\n\n",
        "Late\n\n",
    ]


@pytest.mark.parametrize(
    "command",
    [
        "generate ./m --prompt a --prompt=b",
        "chat ./m --system a --json --system b",
        "eval ./m --recipe q8 --recipe q4 --qa a --qa b",
        "bench ./m --text a --text b",
        "calibrate ./m --recipe mixed --output a --output b",
        "serve ./m --recipe q8 --recipe q4",
        "store prune d --max-bytes 1GB --max-bytes 1MB",
    ],
)
def test_an_option_that_is_given_twice_is_refused_by_name(run, command):
    status, _, notes = run(*command.split())
    assert status == 2
    assert f"--{command.rpartition('--')[2].replace('=', ' ').split()[0]} takes one value" in notes


def test_commands_stay_away_from_the_model_and_paths_reach_it(run, model_folder):
    messages = ["/etc/hosts has what?", "/usr is full", " /help", "// a comment", "    indented"]
    common = "chat", model_folder, *SHORT, "--history", "chat.json"
    status, _, notes = run(*common, stdin="\n".join(["/help", *messages, "/EXIT", "Unread"]))
    assert (status, "/reset" in notes, turns()) == (0, True, messages)
    for line, message in (("/hlep", "Did you mean '/help'"), ("/reset now", "takes nothing")):
        status, output, notes = run(*common, stdin=line)
        assert (status, output, message in notes) == (2, "", True)


def test_in_a_terminal_what_is_pasted_is_one_turn(run_on, model_folder):
    code, long = "def f():\n\tif x:\n\n        return 1", "-" * 6000 + "\nend"
    keys = {
        long + "\n": long,  # sent while the model loads
        code.replace("\n", "\r") + "\r": code,
        code.replace("\n", "\r\n") + "\r\n": code,
        f"Mend: \x1b[200~{code}\n\x1b[201~ Thanks\r": f"Mend: {code}\n Thanks",
        "/nothing\r\x02Ho\x02ell\r": "Hello",
    }
    screen, keyboard = pty.openpty()
    before = termios.tcgetattr(keyboard)

    def type_keys():
        try:
            wait_for(lambda: termios.tcgetattr(keyboard) != before)
            for count, text in enumerate(keys, 1):
                with open(screen, "wb", closefd=False) as file:
                    file.write(text.encode())
                wait_for(lambda count=count: Path("chat.json").stat().st_size and len(turns()) >= count)
        finally:
            os.write(screen, b"\x04")

    (typist := threading.Thread(target=type_keys, daemon=True)).start()
    with open(keyboard) as terminal:
        status, _, notes = run_on(terminal, "chat", model_folder, *SHORT, "--history", "chat.json")
        assert termios.tcgetattr(keyboard) == before
    typist.join()
    os.close(screen)
    assert (status, turns()) == (0, list(keys.values()))
    assert "no command /nothing" in notes


def test_a_second_chat_on_one_history_is_refused(run, run_on, model_folder):
    class Turns(io.StringIO):
        def __iter__(self):
            for turn in ("One", "Two"):  # before the file has been replaced, and after
                os.link("chat.json", f"{turn}.json")
                for name in ("chat.json", "link.json", f"../{Path.cwd().name}/chat.json", f"{turn}.json"):
                    status, _, notes = run("chat", model_folder, "--history", name, stdin="Lost")
                    assert (status, "Another chat is using" in notes) == (2, True)
                yield turn

    Path("link.json").symlink_to("chat.json")
    assert run_on(Turns(), "chat", model_folder, *SHORT, "--history", "link.json")[0] == 0
    assert turns() == ["One", "Two"]


def test_a_killed_chat_leaves_no_lock(run, model_folder):
    def is_locked():
        with open("chat.json", "a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True

    command = "chat", model_folder, *SHORT, "--history", "chat.json"
    with subprocess.Popen(
        [sys.executable, "-m", "kvfold", *map(str, command)], stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as first:
        assert b"Loading" in first.stderr.readline()
        assert is_locked()
        first.kill()
    assert (run(*command, stdin="Hello")[0], turns(), os.listdir()) == (0, ["Hello"], ["chat.json"])


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_reply_that_is_interrupted_is_kept(run, model_folder, monkeypatch, request, number, status):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    class Screen(io.StringIO):
        def write(self, text):
            is_first = not self.tell()
            super().write(text)
            if is_first:
                signal.raise_signal(number)

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", screen := Screen())
        assert run("chat", model_folder, "--history", "chat.json", stdin="Hello\nUnread")[0] == status
    question, reply = saved()["messages"]
    assert (question["content"], reply["content"].strip()) == ("Hello", screen.getvalue().strip())
    assert 0 < len(reply["content"]) < 200


def test_a_turn_that_is_refused_is_kept_apart(run, model_folder, prompts):
    common = "chat", model_folder, *SHORT, "--history", "chat.json"
    assert run(*common, stdin="Hello\n" + "word " * 700)[0] == 2
    assert (turns(), saved()["dropped"], saved()["unanswered"].count("word")) == (["Hello"], 0, 700)
    assert "got no reply" in run(*common, stdin="Shorter")[2]
    assert (turns(), "word word" in prompts[-1], saved()["unanswered"]) == (["Hello", "Shorter"], False, None)


def test_reset_keeps_the_saved_chat_and_the_document(run, model_folder, prompts):
    Path("a.txt").write_text("Alpha")
    common = "chat", model_folder, *SHORT, "--history", "chat.json"
    run(*common, "--file", "a.txt", "--system", "Be brief.", stdin="One")
    assert "chat.1.json" in run(*common, stdin="/reset\n/reset\nTwo\n/reset\nOne")[2]
    assert [turns(name) for name in ("chat.1.json", "chat.2.json", "chat.json")] == [["One"], ["Two"], ["One"]]
    assert prompts[0] == prompts[2]


@pytest.mark.parametrize("restarts", [False, True])
def test_an_overflow_keeps_the_system_message_and_the_documents(run, model_folder, prompts, monkeypatch, restarts):
    Path("a.txt").write_text(DOCUMENT)
    common = "chat", model_folder, *SHORT, "--history", "chat.json", "--store", "kv", "--json"
    lines = [f"Turn {number}. " + "word " * 70 for number in range(7)]
    monkeypatch.setattr(sys, "stdout", sys.stderr)  # to see the order of the two
    output = run(
        *common, "--file", "a.txt", "--system", "Be brief.", stdin="\n".join(lines[: 1 if restarts else None])
    )[2]
    for line in lines[1:] if restarts else ():
        output += run(*common, stdin=line)[2]
    assert all(prompt.count(DOCUMENT) == prompt.count("Be brief.") == 1 for prompt in prompts)
    assert all(line.strip() in prompt for line, prompt in zip(lines, prompts, strict=True))
    assert ("Turn 0." in prompts[-1], len(turns())) == (False, 7)
    events = [line for line in output.splitlines() if line.startswith(("{", "The context is full"))]
    replies = [json.loads(line) for line in events if line.startswith("{")]
    first = next(number for number, prompt in enumerate(prompts) if "Turn 0." not in prompt)
    assert (events[first].startswith("The context is full"), replies[first]["dropped_messages"] > 0) == (True, True)
    assert all(reply["cached_tokens"] > reply["prompt_tokens"] - 170 for reply in replies[1:])


def test_documents_that_leave_no_room_are_refused(run, model_folder, prompts):
    Path("a.txt").write_text(DOCUMENT)
    status, _, notes = run("chat", model_folder, "--file", "a.txt", *SHORT, stdin="Hello\n" + "word " * 400)
    assert (status, len(prompts), "documents" in notes.splitlines()[-1]) == (2, 1, True)
    Path("a.txt").write_text(DOCUMENT * 3)
    assert run("chat", model_folder, "--file", "a.txt")[0] == 2


@pytest.mark.parametrize("dropped", [0, 2])
@pytest.mark.parametrize("options", [(), ("--file", "a.txt")])
def test_a_version_1_history_keeps_its_document(run, model_folder, tokenizer, prompts, dropped, options):
    Path("a.txt").write_text(DOCUMENT + "\n")
    texts = [f"{DOCUMENT}\n\nFirst?", "One.", "Second?", "Two."]
    messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    Path("chat.json").write_text(
        json.dumps({"format": "kvfold-chat", "version": 1, "dropped": dropped, "messages": messages})
    )
    run("chat", model_folder, *SHORT, *options, "--history", "chat.json", stdin="Third?\n" + "word " * 330)
    assert [prompt.count(DOCUMENT) for prompt in prompts] == [1, 1]
    assert ("First?" in prompts[1], saved()["version"], turns()[:3]) == (False, 2, ["First?", "Second?", "Third?"])
    if not dropped:  # the very tokens that an older store holds
        asked = [*messages, {"role": "user", "content": "Third?"}]
        assert prompts[0] == tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)


@pytest.fixture(scope="module")
def dated_model(model_folder, tmp_path_factory):
    folder = shutil.copytree(model_folder, tmp_path_factory.mktemp("dated") / "model")
    template = "{{ strftime_now('%d %B %Y') }}{% for message in messages %}|{{ message.content }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    return folder


def test_the_version_2_sample_opens_whole(run, dated_model, prompts):
    shutil.copy(FIXTURES / "v2/history.json", "chat.json")
    before = saved()
    run("chat", dated_model, *SHORT, "--history", "chat.json", stdin="Next")
    assert prompts == ["31 January 2025|Größe|Alpha\n\nFile b.txt:\nBeta\n\nSecond|Two|Next"]
    assert saved()["messages"][:-2] == before["messages"]


def test_the_date_can_be_pinned_and_a_saved_chat_keeps_it(run, dated_model, prompts):
    assert "--date" in run("generate", dated_model, *SHORT, "--prompt", "Hi", "--store", "kv")[2]
    run("generate", dated_model, *SHORT, "--prompt", "Hi", "--date", "2020-02-29")
    run("chat", dated_model, *SHORT, "--history", "chat.json", "--date", "2021-03-04", stdin="Hi")
    run("chat", dated_model, *SHORT, "--history", "chat.json", stdin="Hi")
    shutil.copy(FIXTURES / "v1/history.json", "old.json")
    os.utime("old.json", (0, datetime.datetime(2022, 5, 6, 12).timestamp()))
    run("chat", dated_model, *SHORT, "--history", "old.json", stdin="Hi")
    dates = [prompt.partition("|")[0] for prompt in prompts[1:]]
    assert dates == ["29 February 2020", "04 March 2021", "04 March 2021", "06 May 2022"]


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_cache_that_cannot_fit_is_refused_before_the_prefill(run, model_folder, monkeypatch, command):
    Path("a.txt").write_text(DOCUMENT * 2)
    common = command, model_folder, "--file", "a.txt", "--max-new-tokens", 30
    status, _, notes = run(*common, "--max-bytes", "250KiB", stdin="Why?")
    assert (status, "Reading the prompt" in notes, "The recipe q8 would fit" in notes) == (2, False, True)
    assert run(*common, "--max-bytes", "250KiB", "--recipe", "q8", stdin="Why?")[0] == 0
    monkeypatch.setattr("kvfold.cache.preflight.free_memory", lambda device: 250 << 10)
    status, _, notes = run(*common, stdin="Why?")
    assert (status, "Reading the prompt" in notes, "free" in notes.splitlines()[-1]) == (2, False, True)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": "Hi"}, "Cannot use messages in"),
        ({"messages": [{"role": "user"}]}, "messages.0.content in .*required"),
        ({"messages": [{"role": "user", "content": "", "documents": [{"text": 1}]}]}, "messages.0.documents.0.text"),
        ({"messages": [{"role": "system", "content": "", "documents": [{"text": "a"}]}]}, "only a user's message"),
        ({"messages": [], "dropped": 1}, "dropped in .*number of messages"),
    ],
)
def test_a_malformed_history_is_refused_by_its_field(fields, words):
    Path("chat.json").write_text(json.dumps({"format": "kvfold-chat", "version": 2, **fields}))
    with pytest.raises(InputError, match=words):
        read_history(Path("chat.json"))


def test_a_history_keeps_bytes_that_are_not_text():
    write_history(Path("chat.json"), history := History([{"role": "user", "content": "\udce9"}], unanswered="\udce9"))
    assert read_history(Path("chat.json")) == history

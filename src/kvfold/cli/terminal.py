"""Reads a chat's turns from a terminal, with line editing. Whatever is pasted is one turn."""

import contextlib
import select
import sys
import termios
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session, get_app
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.input import create_input
from prompt_toolkit.key_binding import ConditionalKeyBindings, KeyBindings, KeyBindingsBase, KeyPress, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output.vt100 import Vt100_Output

_PASTE_SECONDS = 0.05  # nobody types the next key this soon after Enter
_PASTED_KEYS = (Keys.ControlM, Keys.ControlJ, Keys.Tab)


@contextlib.contextmanager
def terminal_turns(earlier: list[str]) -> Iterator[Iterator[str]]:
    """Take over the terminal, and give the turns that are typed there. The up arrow recalls the `earlier` ones."""
    screen = sys.stderr if sys.stderr.isatty() or not sys.stdout.isatty() else sys.stdout
    output = Vt100_Output.from_pty(screen) if screen.isatty() else None
    if output:
        output.enable_cpr = False  # the terminal's answer would mix with text that was typed ahead
    with _unbuffered(), create_app_session(create_input(sys.stdin), output):
        session: PromptSession[str] = PromptSession("> ", key_bindings=_bindings(), enable_suspend=True)
        for turn in earlier:
            session.history.append_string(turn)
        yield _prompted(session)


def _prompted(session: PromptSession[str]) -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            yield session.prompt()


@contextlib.contextmanager
def _unbuffered() -> Iterator[None]:
    """Keep whole what is pasted while the model loads or replies. In line mode, the terminal cuts lines at 4,096."""
    before, mode = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    mode[0] &= ~termios.ICRNL
    mode[3] &= ~(termios.ICANON | termios.ECHO)
    mode[6][termios.VMIN], mode[6][termios.VTIME] = 1, 0
    termios.tcsetattr(sys.stdin, termios.TCSANOW, mode)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # the terminal may have been closed
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def _bindings() -> KeyBindingsBase:
    bindings = KeyBindings()

    @bindings.add(Keys.Any)
    @bindings.add(Keys.Tab)
    @bindings.add(Keys.ControlM)
    @bindings.add(Keys.ControlJ)
    def insert_or_send(event: KeyPressEvent) -> None:
        """Not every terminal marks a paste, so Enter sends the turn only if no more text comes right behind it."""
        text = _text_from(event).replace("\r\n", "\n").replace("\r", "\n")
        event.current_buffer.insert_text(text.removesuffix("\n"))
        if text.endswith("\n"):
            event.current_buffer.validate_and_handle()

    @bindings.add(Keys.Escape, Keys.ControlM)
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add(Keys.ControlC, filter=Condition(lambda: bool(get_app().current_buffer.text)))
    def clear(event: KeyPressEvent) -> None:
        event.current_buffer.reset(append_to_history=True)

    return ConditionalKeyBindings(bindings, has_focus(DEFAULT_BUFFER))  # and not while searching


def _text_from(event: KeyPressEvent) -> str:
    """Take this key's text and all that has arrived behind it, in one piece, as editing key by key is slow."""
    waiting, source = event.app.key_processor.input_queue, event.app.input
    pieces = [event.data] if _is_text(event.key_sequence[-1]) else []
    while pieces:
        if not waiting and select.select([source], [], [], _PASTE_SECONDS * (pieces[-1] in "\r\n"))[0]:
            waiting.extend(source.read_keys())
        if not waiting or not _is_text(waiting[0]):
            break
        pieces.append(waiting.popleft().data)
    return "".join(pieces)


def _is_text(press: KeyPress) -> bool:
    return not isinstance(press.key, Keys) or press.key in _PASTED_KEYS

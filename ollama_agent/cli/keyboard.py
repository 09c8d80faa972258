"""Read from a terminal with prompt_toolkit. It is slow to load, so import this only on one."""

import sys
import time

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app_session
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.input.typeahead import get_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import Output, create_output

_QUIET_SECONDS = 0.6


def message_editor(commands: list[str]) -> PromptSession[str]:
    """Make the chat's editor: Enter sends, Alt-Enter starts a line, and Tab completes."""
    keys = _enter_unless_pasted(commands)
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    return PromptSession(
        # Without a colour the space is skipped, and a script that waits for "> " never sees it.
        [("fg:ansidefault", "> ")],
        multiline=True,
        key_bindings=keys,
        completer=WordCompleter(commands, sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        output=_screen(),
    )


def read_answer(question: str) -> str:
    """Return a line that was typed. Pasted text is ignored."""
    keys = _enter_unless_pasted([])
    keys.add(Keys.BracketedPaste)(lambda event: None)
    return PromptSession[str](question, key_bindings=keys, output=_screen()).prompt()


def discard_typeahead() -> bool:
    """Drop what was typed or pasted, until the keyboard is quiet. Return whether there was any."""
    keyboard = get_app_session().input
    dropped = get_typeahead(keyboard)
    with keyboard.raw_mode():
        quiet_since = time.monotonic()
        while time.monotonic() - quiet_since < _QUIET_SECONDS:
            if keys := keyboard.read_keys():
                if any(press.key == Keys.ControlC for press in keys):
                    raise KeyboardInterrupt
                dropped = dropped + keys
                quiet_since = time.monotonic()
            else:
                time.sleep(0.02)
    return any(press.key != Keys.CPRResponse for press in dropped + keyboard.flush_keys())


def _screen() -> Output | None:
    """Choose where to draw. A redirected stdout is kept for answers alone."""
    return None if sys.stdout.isatty() else create_output(sys.stderr)


def _enter_unless_pasted(commands: list[str]) -> KeyBindings:
    """Bind Enter to send, unless more text is waiting: not every terminal marks a paste."""
    keys = KeyBindings()

    @keys.add("enter")
    def enter(event: KeyPressEvent) -> None:
        waiting = event.key_processor.input_queue
        has_more = any(len(press.data) == 1 and press.data.isprintable() for press in waiting)
        if has_more and event.current_buffer.text not in commands:
            event.current_buffer.newline(copy_margin=False)
        else:
            event.current_buffer.validate_and_handle()

    return keys

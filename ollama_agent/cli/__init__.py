"""The `ollama-agent` command. It imports only the subcommand that runs, so that it starts fast."""

import importlib
import io
import re
import sys
import warnings
from typing import Any

import click

from .._util.secrets import Secrets
from .._util.text import one_line
from ..errors import AgentError, DefinitionError, FixtureError, SetupError
from .options import SECRETS, verbose
from .terminal import note

COMMANDS = {
    "run": ("running:run", "Ask an agent one question."),
    "chat": ("chat:chat", "Hold a conversation."),
    "fork": ("running:fork", "Replay up to a step, then go on live; or resume a killed run."),
    "send": ("running:send", "Post a payload as it is, and print the response."),
    "show": ("show:show", "Print a fixture as a timeline, or print one request or response."),
    "diff": ("diff:diff", "Compare two fixtures, two trees of fixtures, or two payloads."),
    "textconv": ("diff:textconv", "Print one file of a fixture for `git diff`."),
    "replay": ("replaying:replay", "Play a fixture offline."),
    "demo": ("replaying:demo", "Replay a real recording and show a diff, with no Ollama."),
    "eval": ("evaluating:eval_", "Measure how often an agent is right."),
    "rerun": ("evaluating:rerun", "See whether a live model still makes the recorded calls."),
    "explain": (
        "diagnose:explain",
        "Print the prompt as the server renders it, and what was lost.",
    ),
    "doctor": ("diagnose:doctor", "Check the server, the model and the size of the tools."),
    "serve": ("serving:serve", "Serve an agent, or the examples, as a web page and an HTTP API."),
    "proxy": ("serving:proxy", "Record or replay for any Ollama, OpenAI or Anthropic client."),
    "import": ("serving:import_", "Turn a vcrpy or Ruby VCR cassette into a fixture."),
}
"""Where each command is defined, and its line in `--help`."""


class _Commands(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Put the real command in place of the one that only lists it."""
        name, command, rest = super().resolve_command(ctx, args)
        if name:
            module, _, attribute = COMMANDS[name][0].partition(":")
            command = getattr(importlib.import_module(f".{module}", __name__), attribute)
        # With an optional value, click would take the prompt after a bare --think for that value.
        return name, command, [re.sub(r"^--think=", "--think-level=", each) for each in rest]

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal's encoding may lack a character.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_: note(f"warning: {message}", "yellow")
                return super().invoke(ctx)
        except (KeyboardInterrupt, click.Abort) as interrupt:
            note("\n".join(["\nInterrupted.", *getattr(interrupt, "__notes__", ())]), "yellow")
            ctx.exit(1)
        except UnicodeDecodeError as error:
            note(f"error: The input is not {error.encoding} text. Convert it first.", "red")
            ctx.exit(2)
        except AgentError as error:
            note("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]), "red")
            ctx.exit(2 if isinstance(error, DefinitionError | FixtureError | SetupError) else 1)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:  # Say from the user's approver or `system` function.
            secrets = ctx.meta.get(SECRETS, Secrets())
            secrets.log.error("the command failed", exc_info=error)
            cause = one_line(secrets.hide_in_error(f"{type(error).__name__}: {error}", error), 1000)
            note(f"error: {cause}\nAdd --verbose to see where it was raised.", "red")
            ctx.exit(1)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_Commands,
    commands=[click.Command(name, short_help=line) for name, (_, line) in COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="ollama-agent")
@verbose
def main() -> None:
    """Run tool-calling agents on Ollama, record them, replay them offline and diff them.

    Exit codes: 0 success or no difference; 1 a failed run or a difference; 2 bad usage or
    unreadable input.
    """

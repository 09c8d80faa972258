"""The `ollama-agent` command.

Commands import what they need when they run, so that `--help` stays quick.
"""

import io
import sys
import warnings
from typing import Any

import click

from .._util.log import log
from .._util.text import one_line, without_url_secrets
from ..errors import AgentError, DefinitionError, FixtureError, SetupError
from . import diff, doctor, evaluating, fixtures, proxy, running, serving, show
from .options import verbose
from .terminal import note


class _Commands(click.Group):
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
            log.exception("the command failed")
            cause = one_line(without_url_secrets(f"{type(error).__name__}: {error}"), 1000)
            note(f"error: {cause}\nAdd --verbose to see where it was raised.", "red")
            ctx.exit(1)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_Commands,
    commands=[
        *running.COMMANDS,
        *show.COMMANDS,
        *diff.COMMANDS,
        *fixtures.COMMANDS,
        *evaluating.COMMANDS,
        *doctor.COMMANDS,
        *serving.COMMANDS,
        *proxy.COMMANDS,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="ollama-agent")
def main() -> None:
    """Run tool-calling agents on Ollama, record them, replay them offline and diff them.

    Exit codes: 0 success or no difference; 1 a failed run or a difference; 2 bad usage or
    unreadable input.
    """


for _command in (main, *main.commands.values()):
    verbose(_command)

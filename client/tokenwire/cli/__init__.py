"""The `tokenwire` command."""

from importlib.metadata import entry_points

import click

from tokenwire.cli.bench import bench
from tokenwire.cli.chat import chat
from tokenwire.cli.generate import generate
from tokenwire.cli.inspection import health, info, tokenize
from tokenwire.cli.retrieval import embed, rerank, score

# `serve` comes from this entry point group, so that the client never imports the server.
_PLUGINS = "tokenwire.commands"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *entry_points(group=_PLUGINS).names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.commands:
            return self.commands[cmd_name]
        return next((entry.load() for entry in entry_points(group=_PLUGINS, name=cmd_name)), None)


@click.group(
    cls=_Commands,
    commands=[bench, chat, embed, generate, health, info, rerank, score, tokenize],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="tokenwire", message="tokenwire %(version)s")
def main() -> None:
    """Serve a language model over gRPC, and talk to one."""

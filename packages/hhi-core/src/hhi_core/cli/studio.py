"""The `hhi studio` command."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import tyro

from hhi_core.settings import require
from hhi_core.terminal import DeviceFlag, JsonFlag, OutputFlag, print_diagnostic, print_result


def studio(
    output: OutputFlag = Path("hhi-studio"),
    checkpoint: Annotated[tuple[str, ...], tyro.conf.arg(metavar="MODEL=CHECKPOINT ...")] = (),
    port: int = 0,
    browser: bool = True,
    device: DeviceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Open a local page that generates clips with the installed models, on your characters, and exports them.

    Args:
        output: The directory that keeps the results and the dropped files. The same command opens them again.
        checkpoint: Use a checkpoint directory or Hugging Face id instead of a model's starter.
        port: The port to listen on, at 127.0.0.1; by default a free one.
        browser: Only print the page's address.
    """
    assignments = [assignment.partition("=") for assignment in checkpoint]
    require(
        all(source for _, _, source in assignments), "write --checkpoint as MODEL=CHECKPOINT, with a model's command"
    )
    from hhi_core.studio.server import StudioServer
    from hhi_core.studio.session import StudioSession

    session = StudioSession(output, {program: source for program, _, source in assignments}, device)
    with suppress(KeyboardInterrupt), StudioServer(session, port) as server:
        print_result({"url": server.url, "directory": session.workspace.directory}, server.url, as_json)
        sys.stdout.flush()
        print_diagnostic(f"Results are kept in {session.workspace.directory}. Ctrl-C stops.")
        if browser:
            server.open_browser()
        server.serve_forever()

"""The `hhi study` and `hhi study-results` commands."""

from pathlib import Path
from typing import Literal

import tyro

from hhi_core.cli.flags import DEFAULT_CHARACTER_OPTIONS, CharacterFlags
from hhi_core.cli.table_output import FormatFlag, select_table_format, write_table
from hhi_core.terminal import (
    BodyFileFlag,
    JsonFlag,
    OptionalOutputFlag,
    OutputFlag,
    OverwriteFlag,
    print_diagnostic,
    print_result,
)


def study(
    directories: tyro.conf.Positional[list[Path]],
    output: OutputFlag,
    names: tuple[str, ...] = (),
    questions: tuple[str, ...] = (),
    instructions: str = "",
    match: Literal["caption", "name"] | None = None,
    prompt_count: int | None = None,
    pair_count: int | None = None,
    allow_ties: bool = False,
    seed: int = 0,
    body: BodyFileFlag = None,
    character_flags: CharacterFlags = DEFAULT_CHARACTER_OPTIONS,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a user study: an offline page of blinded, shuffled pairs of clips, and its key.

    Args:
        directories: A directory of clips for each of two or more methods.
        output: The .html page. The key is written to NAME.key.json beside it.
        names: The methods' names in the key; by default, the directory names.
        questions: The questions about each pair; by default, naturalness and agreement with the text.
        instructions: Text to show above each pair.
        match: Match clips by caption or by file name. By default by caption, unless a method has no captions.
        prompt_count: Include this many random prompts; by default, all.
        pair_count: Show each participant this many random pairs; by default, all.
        allow_ties: Offer the choice "Equal".
        seed: The seed of the selection by --prompt-count. Blinding and shuffling are not seeded.
    """
    from hhi_core.study import write_study

    key_path = write_study(
        directories,
        output,
        names=names,
        questions=questions,
        instructions=instructions,
        match=match,
        prompt_count=prompt_count,
        pair_count=pair_count,
        allow_ties=allow_ties,
        seed=seed,
        body=character_flags.get_drawn_body(body),
        overwrite=overwrite,
    )
    print_diagnostic(f"send participants only {output}; {key_path} reveals the methods, and study-results needs it")
    print_result({"files": [output, key_path]}, f"{output}\n{key_path}", as_json)


def study_results(
    answers: tyro.conf.Positional[list[Path]],
    key: Path,
    output: OptionalOutputFlag = None,
    output_format: FormatFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Compute preference rates with 95% intervals from the answers of a user study.

    Args:
        answers: The participants' CSV files, or directories of them.
        key: The .key.json file that hhi study wrote.
        output: A .tex, .md or .json file. Without it, the table is printed.
        output_format: By default, the format of the suffix of --output, or markdown.
    """
    from hhi_core.study import compute_study_results

    format_name = select_table_format(output, output_format, as_json) or "markdown"
    study_statistics = compute_study_results(answers, key)
    formatters = {
        "latex": study_statistics.to_latex,
        "markdown": study_statistics.to_markdown,
        "json": study_statistics.to_json,
    }
    write_table(formatters[format_name](), output, [key, *answers], as_json)

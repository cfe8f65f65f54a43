"""Rebuild the starters' prompt matchers from tools/prompts. Only each starter's config.json is rewritten.

uv run tools/build_prompt_matcher.py

It fails if a training caption matches no action, or if a prompt in development.toml is misclassified.
"""

import json
import tomllib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

from hhi_core.files import replace_atomically
from hhi_core.learning.prompt_index import PromptExample
from hhi_core.learning.prompt_lexicon import GRAMMAR_TAGS, split_words
from hhi_core.learning.prompt_matcher import KnownAction, MatcherConfig, PromptMatch, PromptMatcher
from hhi_core.learning.prompt_parser import OBJECT_TAG, PARTNER, UNKNOWN_WORD
from hhi_core.settings import require
from hhi_core.terminal import run_script

TOOLS_DIRECTORY = Path(__file__).parent
STARTERS = {
    "dhvae": ("two_person", "dhvae/src/dhvae/starter"),
    "intercmdm": ("two_person", "intercmdm/src/intercmdm/starter"),
    "interact-hoi": ("human_object", "interact-hoi/starter/src/interact_hoi_starter"),
}
"""Each starter's file in tools/prompts, and its directory in packages."""


def read_toml(path: Path) -> dict[str, Any]:
    """Return the tables of the UTF-8 TOML file at `path`."""
    return tomllib.loads(path.read_text("utf-8"))


def split_entries(text: str) -> list[str]:
    """Split the comma-separated `text` into entries with normalized whitespace."""
    return [" ".join(entry.split()) for entry in text.split(",")]


def collect_tags(tables: Mapping[str, Any]) -> dict[str, set[str]]:
    """Return the tags of each entry in `tables`, the contents of one lexicon file."""
    tags = defaultdict(set)
    for tag, text in [*tables.get("grammar", {}).items(), *tables.get("synonyms", {}).items()]:
        for entry in split_entries(text):
            tags[entry].add(tag)
    for category, text in tables.get("concepts", {}).items():
        for entry in split_entries(text):
            tags[entry] |= {entry.replace(" ", "_"), *([OBJECT_TAG] if category == OBJECT_TAG else [])}
    return tags


def build_lexicon(shared_tables: Mapping[str, Any], domain_tables: Mapping[str, Any]) -> dict[str, str]:
    """Return comma-separated entries keyed by their tags. `domain_tables` overrides `shared_tables` per entry."""
    entries_by_tags = defaultdict(list)
    minor_entries = set(split_entries(shared_tables["minor"]))
    for entry, tags in (collect_tags(shared_tables) | collect_tags(domain_tables)).items():
        require(split_words(entry) == entry.replace("* ", "").split(), f"{entry!r} must be lower-case words and *")
        entries_by_tags[" ".join(sorted(tags | {"minor"} if entry in minor_entries else tags))].append(entry)
    return {tags: ",".join(entries) for tags, entries in entries_by_tags.items()}


def build_actions(tables: Mapping[str, Any], lexicon: Mapping[str, str]) -> tuple[KnownAction, ...]:
    """Return the action of each of `tables`, after checking that `lexicon` defines every concept that they use."""
    concepts = {tag for tags in lexicon for tag in tags.split()} - GRAMMAR_TAGS | {PARTNER, UNKNOWN_WORD}
    actions = []
    for name, table in tables.items():
        cues = tuple(table.get("cues", ()))
        weak_cues = tuple(table.get("weak_cues", ()))
        allowed_concepts = set(" ".join([*cues, *weak_cues, table.get("allows", "")]).split())
        require(
            allowed_concepts <= concepts,
            f"the action {name} names undefined concepts: {sorted(allowed_concepts - concepts)}",
        )
        flags = {flag: table.get(flag, False) for flag in ("solo", "is_reaction")}
        actions.append(KnownAction(name, cues, weak_cues, " ".join(sorted(allowed_concepts)), **flags))
    return tuple(actions)


def read_labelled_texts(domain_tables: Mapping[str, Any], table_name: str, key: str) -> dict[str, str]:
    """Return the action of each text under `key`, in the tables of `table_name` and in the files that `key` lists."""
    paths = [path for pattern in domain_tables.get(key, ()) for path in sorted(TOOLS_DIRECTORY.glob(pattern))]
    return {
        text: name
        for tables in [domain_tables.get(table_name, {}), *map(read_toml, paths)]
        for name, table in tables.items()
        for text in table.get(key, ())
    }


def assign_examples(
    actions: Sequence[KnownAction], texts_by_index: Mapping[int, str], find_actions: Callable[[str], list[str]]
) -> tuple[KnownAction, ...]:
    """Return `actions` with the indices of their examples. `find_actions` must give one name for each text."""
    indices_by_action = defaultdict(list)
    errors = []
    for index, text in texts_by_index.items():
        action_names = find_actions(text)
        if len(action_names) != 1 or all(action.name != action_names[0] for action in actions):
            errors.append(f"{text!r} belongs to {action_names or 'no action'}, expected one action of tools/prompts")
        indices_by_action[action_names[0] if action_names else None].append(index)
    errors += [f"{action.name} has no training caption" for action in actions if action.name not in indices_by_action]
    require(not errors, "; ".join(errors))
    return tuple(replace(action, example_indices=tuple(indices_by_action[action.name])) for action in actions)


def list_labels(match: PromptMatch) -> set[str]:
    """Return the names of the actions in `match`: "X+Y" for two single-person actions, and "unknown" for none."""
    return {"+".join(action.name for action in actions) for actions in product(*match.alternatives)} or {"unknown"}


def find_misclassified_prompts(matcher: PromptMatcher, prompts_by_label: Mapping[str, str]) -> list[str]:
    """Describe each misclassified prompt. `prompts_by_label` lists prompts, one per line, by action or "unknown"."""
    errors = []
    for label, prompts in prompts_by_label.items():
        for prompt in prompts.splitlines():
            if not (labels := list_labels(matcher.match(prompt))) <= set(label.split("-or-")):
                errors.append(f"{prompt!r} is {' or '.join(sorted(labels))}, expected {label}")
    return errors


def build_matcher(domain: str, examples: Sequence[PromptExample]) -> MatcherConfig:
    """Build the matcher configuration from tools/prompts/`domain`.toml and a checkpoint's `examples`."""
    shared_tables = read_toml(TOOLS_DIRECTORY / "prompts/lexicon.toml")
    domain_tables = read_toml(TOOLS_DIRECTORY / f"prompts/{domain}.toml")
    lexicon = build_lexicon(shared_tables, domain_tables)
    base_forms = {
        word_form: base_form
        for base_form, forms in shared_tables["irregular_forms"].items()
        for word_form in split_entries(forms)
    }
    config = MatcherConfig(
        domain_tables["person_count"], build_actions(domain_tables["actions"], lexicon), lexicon, base_forms
    )
    matcher = PromptMatcher(config)
    action_by_caption = read_labelled_texts(domain_tables, "actions", "captions")
    action_by_clause = read_labelled_texts(domain_tables, "clause_actions", "phrases")

    def find_caption_actions(caption: str) -> list[str]:
        if caption in action_by_caption:
            return [action_by_caption[caption]]
        return [action.name for action in matcher.match(caption).actions]

    captions, clauses = (
        {index: example.caption for index, example in enumerate(examples) if example.is_clause == is_clause}
        for is_clause in (False, True)
    )
    return replace(
        config,
        actions=assign_examples(config.actions, captions, find_caption_actions),
        clause_actions=assign_examples(
            build_actions(domain_tables.get("clause_actions", {}), lexicon),
            clauses,
            lambda clause: [action_by_clause[clause]] if clause in action_by_clause else [],
        ),
    )


def format_json(value: Any, indent: str = "") -> str:
    """Format `value` as JSON with one line for each example or action, which keeps config.json small."""
    if isinstance(value, dict) and value:
        lines = [f"{json.dumps(key)}: {format_json(item, indent + ' ')}" for key, item in value.items()]
    elif isinstance(value, list | tuple) and value and isinstance(value[0], dict):
        lines = [json.dumps(item, separators=(",", ":")) for item in value]
    else:
        return json.dumps(value)
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return opening + ",".join(f"\n{indent} {line}" for line in lines) + f"\n{indent}{closing}"


def write_matcher(starter: str) -> None:
    """Rebuild the matcher of `starter`, check it on the development prompts, and write it to its config.json."""
    domain, directory = STARTERS[starter]
    path = TOOLS_DIRECTORY.parent / "packages" / directory / "config.json"
    checkpoint_config = json.loads(path.read_text("utf-8"))
    examples = [PromptExample(**example) for example in checkpoint_config["examples"]]
    config = build_matcher(domain, examples)
    errors = find_misclassified_prompts(
        PromptMatcher(config, [example.caption for example in examples]),
        read_toml(TOOLS_DIRECTORY / "prompts/development.toml")[domain],
    )
    require(not errors, "; ".join(errors))
    checkpoint_config["matcher"] = asdict(config)
    # A bundled checkpoint stores no digests of its training clips, which would add 50 kB.
    checkpoint_config["training_data"].pop("clips", None)
    # `sample --list` shows every action. Canonical captions precede the others, so an action's first example is one.
    for action in config.actions + config.clause_actions:
        checkpoint_config["examples"][action.example_indices[0]]["listed"] = True
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(format_json(checkpoint_config) + "\n")


def main() -> None:
    """Rebuild the matchers of the starters that were trained on every action of their table."""
    for starter in STARTERS.keys() - {"intercmdm"}:
        write_matcher(starter)


if __name__ == "__main__":
    run_script(main, __doc__)

"""Tests of the starters' prompt matchers, including on held-out prompts."""

import csv
import runpy
import tomllib
from dataclasses import asdict
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dhvae import DHVAE
from hhi_core import InputError
from hhi_core.learning.prompt_index import PromptExample
from hhi_core.learning.prompt_matcher import MatcherConfig, PromptMatcher
from hhi_core.settings import parse_settings
from interact_hoi import InterAct
from intercmdm import InterCMDM

ROOT = Path(__file__).parents[2]
DOMAINS = {DHVAE: "two_person", InterCMDM: "two_person", InterAct: "human_object"}


@cache
def load_build_tool():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "tools/build_prompt_matcher.py")))


def read_toml(path):
    return tomllib.loads((ROOT / path).read_text())


@cache
def load_starter(model_class):
    return model_class.from_pretrained(device="cpu")


@cache
def load_matcher(model_class):
    description = model_class.MODEL.load().description
    return PromptMatcher(description.matcher, [example.caption for example in description.examples])


@cache
def read_training_texts():
    """Return the action of each two-person caption and of each single-person phrase in the data's source files."""
    tables = read_toml("tools/prompts/two_person.toml")
    keys = ("actions", "captions"), ("clause_actions", "phrases")
    return [load_build_tool().read_labelled_texts(tables, *key) for key in keys]


@cache
def build_two_person_matcher():
    captions, phrases = read_training_texts()
    examples = [PromptExample(text, 4, True, texts is phrases) for texts in (captions, phrases) for text in texts]
    return PromptMatcher(load_build_tool().build_matcher("two_person", examples), [*captions, *phrases])


def find_action(domain, prompt):
    """Return the label of `prompt`. Only InterAct's ties go to the text encoder; a two-person tie is an error."""
    if domain == "two_person":
        return " or ".join(sorted(load_build_tool().list_labels(build_two_person_matcher().match(prompt))))
    try:
        caption = load_starter(InterAct).match_prompt(prompt)
    except InputError:
        return "unknown"
    (action,) = load_matcher(InterAct).match(caption).actions
    return action.name


def classify_label(label):
    return "near misses" if label == "unknown" else "combinations" if "+" in label else "paraphrases"


@pytest.mark.parametrize(
    ("domain", "category", "min_accuracy"),
    [
        ("two_person", "paraphrases", 0.9),
        ("two_person", "combinations", 0.9),
        ("two_person", "near misses", 0.9),
        ("human_object", "paraphrases", 0.95),
        ("human_object", "near misses", 0.95),
    ],
)
def test_held_out_paraphrases_are_accepted_and_unknown_prompts_rejected(domain, category, min_accuracy):
    cases = [
        (prompt, label, find_action(domain, prompt))
        for label, prompts in read_toml("tests/prompts/held_out.toml")[domain].items()
        for prompt in prompts.splitlines()
        if classify_label(label) == category
    ]
    errors = [(prompt, actual) for prompt, label, actual in cases if actual not in label.split("-or-")]
    print(f"{domain}, {category}: {len(cases) - len(errors)} of {len(cases)}", errors)
    assert len(cases) >= 20 and len(cases) - len(errors) >= min_accuracy * len(cases), errors


@pytest.mark.parametrize(
    ("domain", "prompt", "expected"),
    [
        ("two_person", "two people wrestle", "unknown"),
        ("two_person", "two people clap their hands", "applaud"),
        ("two_person", "three people shake hands", "unknown"),
        ("two_person", "two people don\u2019t shake hands", "unknown"),
        ("two_person", "two people shake hands before hugging", "unknown"),
        ("two_person", "after the fight two boxers shake hands", "handshake"),
        ("two_person", "a man waves as his friend sits down", "wave+sit"),
        ("two_person", "a man waves as his friend swims", "unknown"),
        ("two_person", "two people jump", "jump+jump"),
        ("two_person", "a man jumps", "unknown"),
        ("human_object", "put down the box", "carry"),
        ("human_object", "two people lift the box", "unknown"),
    ],
)
def test_match_depends_on_verb_object_and_person_count(domain, prompt, expected):
    assert find_action(domain, prompt) == expected


# InterCMDM's starter has 33 of the actions, so its matcher cannot be built from the tables.
@pytest.mark.parametrize("model_class", [DHVAE, InterAct])
def test_bundled_matcher_equals_rebuilt_matcher(model_class):
    description = model_class.MODEL.load().description
    assert load_build_tool().build_matcher(DOMAINS[model_class], description.examples) == description.matcher


@pytest.mark.parametrize("domain", ["two_person", "human_object"])
def test_development_prompts_are_classified_correctly(domain):
    matcher = build_two_person_matcher() if domain == "two_person" else load_matcher(InterAct)
    prompts_by_label = read_toml("tools/prompts/development.toml")[domain]
    assert load_build_tool().find_misclassified_prompts(matcher, prompts_by_label) == []


def test_reported_prompts_are_not_training_or_development_prompts():
    development_prompts = "".join(read_toml("tools/prompts/development.toml")["two_person"].values()).splitlines()
    tables = read_toml("benchmarks/support/everyday_prompts.toml").values()
    reported_prompts = {prompt for table in tables for prompt in table["reporting"]}
    reported_prompts.update("".join(read_toml("tests/prompts/held_out.toml")["two_person"].values()).splitlines())
    assert reported_prompts & {*development_prompts, *read_training_texts()[0]} == set()


@given(st.data(), st.sampled_from(["one person {} while the other {}", "a man {} while his friend {}"]))
def test_each_clause_selects_action_of_its_person(data, template):
    action_by_phrase = read_training_texts()[1]
    phrases = data.draw(
        st.lists(st.sampled_from(list(action_by_phrase)), min_size=2, max_size=2, unique_by=action_by_phrase.get)
    )
    assert find_action("two_person", template.format(*phrases)) == "+".join(map(action_by_phrase.get, phrases))


def test_matcher_without_clause_actions_rejects_combinations():
    config = asdict(build_two_person_matcher().config)
    del config["clause_actions"]
    for action in config["actions"]:
        del action["is_reaction"]
    matcher = PromptMatcher(parse_settings(MatcherConfig, config), list(read_training_texts()[0]))
    assert [action.name for action in matcher.match("the diplomats shake hands").actions] == ["handshake"]
    assert not matcher.match("one person claps while the other jumps").is_known


def test_capture_captions_match_action_of_their_take(capture):
    actions = read_toml("tools/cmu/captions.toml")
    action_by_take = {take: name for name, table in actions.items() for take in table["takes"]}
    with (capture.root / "cmu_pairs/captions.tsv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["take"] in action_by_take]
    assert len(rows) > 100
    for row in rows:
        action_names = [action.name for action in build_two_person_matcher().match(row["caption"]).actions]
        assert action_names == [action_by_take[row["take"]]], row["caption"]


@given(st.data(), st.sampled_from([str.upper, str.title, lambda text: f"  {text.replace(' ', '\u00a0 ')}!\n"]))
def test_match_is_invariant_to_case_spacing_and_punctuation(data, reformat_prompt):
    prompts = read_toml("tools/prompts/development.toml")["two_person"]
    prompt = data.draw(st.sampled_from("".join(prompts.values()).splitlines()))
    assert find_action("two_person", reformat_prompt(prompt)) == find_action("two_person", prompt)


@given(st.data(), st.sampled_from(["{} and then swim", "{} while juggling", "{} with three friends"]))
def test_additional_action_or_person_prevents_match(data, template):
    caption = data.draw(
        st.sampled_from([*{action: text for text, action in reversed(read_training_texts()[0].items())}.values()])
    )
    assert not build_two_person_matcher().match(template.format(caption)).is_known


@given(st.lists(st.text(max_size=6) | st.sampled_from(["two", "her", "and", "not", "after", "put", "down", "9" * 9])))
def test_arbitrary_text_returns_match_or_one_line_reason(words):
    for matcher in (build_two_person_matcher(), load_matcher(InterAct)):
        match = matcher.match(" ".join(words))
        assert not (match.is_known and match.reason) and len(match.reason.splitlines()) <= 1

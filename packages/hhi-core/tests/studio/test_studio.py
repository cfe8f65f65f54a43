"""`hhi studio`, tested through its page and its HTTP routes with fake models."""

import http.client
import json
import shlex
import shutil
import subprocess
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

from hhi_core import cli, load
from hhi_core.studio.models import discover_models
from hhi_core.studio.recipe import Recipe, SampleCall, TimedPrompt
from hhi_core.studio.server import StudioServer
from hhi_core.studio.session import StudioSession
from hhi_core.studio.workspace import Workspace

MARKUP_PROMPT = 'it\'s <b>$(echo x)</b> "握手"'
# Software rendering is slow, and the viewer's tests cover it.
SKIP_DRAWING_SCRIPT = """
window.requestAnimationFrame = (draw) => setTimeout(() => draw(performance.now()), 100);
for (const name of ["clear", "drawElements"]) WebGL2RenderingContext.prototype[name] = () => {};
"""
EXTRA_CHROMIUM_FLAGS = ["--disable-gpu-compositing"]
# The names sort before those of the real models, so the page starts with a fake one.
ENTRY_POINTS = """[hhi_core.studio_models]
a-pair = fake_studio_models:PAIR_MODEL
b-object = fake_studio_models:OBJECT_MODEL
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    site_directory = tmp_path_factory.mktemp("site")
    shutil.copy(Path(__file__).with_name("fake_studio_models.py"), site_directory)
    (site_directory / "fake-1.dist-info").mkdir()
    (site_directory / "fake-1.dist-info/entry_points.txt").write_text(ENTRY_POINTS)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(site_directory)
        discover_models.cache_clear()
        session = StudioSession(site_directory / "my studio", {}, None)
        with StudioServer(session).start_background_server() as server:
            server.workspace = session.workspace
            yield server
    discover_models.cache_clear()


def send_request(server, path, body=None, **headers):
    with closing(http.client.HTTPConnection(*server.server_address, timeout=60)) as connection:
        payload = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, payload, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def build_request(text, seed_count=1, **fields):
    return {"recipe": {"model": "a-pair", "prompts": [{"text": text}], **fields}, "seed_count": seed_count}


def wait_for_generation(server):
    """Wait until no generation is running, and return the server's message."""
    for _ in range(1200):
        if not (state := json.loads(send_request(server, "/state")[1]))["isGenerating"]:
            return state["message"]
        time.sleep(0.1)
    raise TimeoutError


@pytest.fixture
def open_studio(browser, server):
    """A function that opens the studio without results. The tab must request only the server and raise no error."""
    for result_id in server.workspace.results:
        server.workspace.delete_result(result_id)
    urls = []
    errors = []

    def open_tab(width, height):
        tab = browser.new_page(
            viewport={"width": width, "height": height}, has_touch=width < 600, reduced_motion="reduce"
        )
        tab.set_default_timeout(90_000)
        tab.on("request", lambda request: urls.append(request.url))
        tab.on("pageerror", lambda error: errors.append(error))
        tab.add_init_script(SKIP_DRAWING_SCRIPT)
        tab.goto(server.url)
        expect(tab.locator("#example-prompts option")).to_have_count(2)
        return tab

    yield open_tab
    for context in browser.contexts:
        context.close()
    assert errors == []
    assert all(url.startswith((server.url, "blob:")) for url in urls)


def generate_clips(tab, count):
    """Generate `count` clips, pause the first and wait for their tiles."""
    tile_count = tab.locator(".tile").count()
    tab.fill("#count-input", str(count))
    tab.click("#generate-button")
    expect(tab.locator("#play-button")).to_have_text("Pause")
    tab.click("#play-button")
    expect(tab.locator(".tile")).to_have_count(tile_count + count)


def download_result(tab, format_name, directory):
    with tab.expect_download() as download:
        tab.get_by_role("button", name=format_name, exact=True).click()
    download.value.save_as(path := directory / download.value.suggested_filename)
    return path


def drag_element(tab, element, offset_x, offset_y):
    element.hover()
    box = element.bounding_box()
    tab.mouse.down()
    tab.mouse.move(box["x"] + box["width"] / 2 + offset_x, box["y"] + box["height"] / 2 + offset_y)
    tab.mouse.up()
    moved_box = element.bounding_box()
    return moved_box["x"] - box["x"], moved_box["y"] - box["y"]


@pytest.mark.parametrize("size", [(1024, 560), (390, 700)], ids=["desktop", "phone"])
def test_prompt_leads_to_download_and_result_is_stored(open_studio, server, tmp_path, size):
    tab = open_studio(*size)
    tab.get_by_label("Prompt").fill(MARKUP_PROMPT)
    tab.fill("#seed-input", "4")
    generate_clips(tab, 2)
    tab.get_by_role("button", name="Seed 5").click()
    expect(tab.locator("#caption")).to_have_text(f"{MARKUP_PROMPT} · seed 5")
    assert tab.locator("b").count() == 0
    assert tab.evaluate("document.documentElement.scrollWidth") == size[0]
    assert tab.locator("#frame-slider").bounding_box()["width"] >= 200

    path = download_result(tab, "GLB", tmp_path)
    np.testing.assert_allclose(load(path).joints[:, 0, 0, 0], 5, atol=0.01)
    expected_arguments = ["a-pair", "sample", MARKUP_PROMPT, "--seed", "5", "-o", path.name]
    assert shlex.split(tab.text_content("#command")) == expected_arguments
    assert Workspace(server.workspace.directory).results == server.workspace.results


def test_timeline_handles_and_mesh_reach_model(open_studio, tmp_path):
    tab = open_studio(1024, 560)
    tab.get_by_role("button", name="two people wait").click()
    tab.click("#add-prompt-button")
    tab.get_by_role("button", name="two people rest").click()
    drag_element(tab, tab.locator(".boundary"), -tab.locator("#timeline").bounding_box()["width"] / 6, 0)
    tab.get_by_role("button", name="+ Path").click()
    tab.select_option("#person-select", "Person 2")
    tab.get_by_role("button", name="+ R hand").click()
    for handle in (tab.locator(".handle").nth(1), tab.locator(".handle.is-hand")):
        assert drag_element(tab, handle, 40, -20) == pytest.approx((40, -20), abs=2)
    path_end = [float(tab.get_by_label(f"Path, {axis} in").last.input_value()) for axis in "xz"]
    hand_position = [float(tab.get_by_label(f"R hand, {axis} in").input_value()) for axis in "xyz"]
    generate_clips(tab, 1)

    path_report, hand_report = load(download_result(tab, "NPZ", tmp_path)).constraint_reports
    assert (path_report.constraint["frames"], path_report.constraint["positions"][1]) == ([0, 179], path_end)
    assert hand_report.constraint | {"frames": []} == {
        "type": "joint_target",
        "person": 1,
        "joint": "right_wrist",
        "frames": [],
        "positions": [hand_position],
    }
    arguments = shlex.split(tab.text_content("#command"))
    assert arguments[2:7] == ["two people wait", "two people rest", "--seconds", "2.0", "4.0"]
    constraints_path = Path(arguments[arguments.index("--constraints") + 1])
    assert json.loads(constraints_path.read_text()) == [path_report.constraint, hand_report.constraint]

    tab.evaluate("""() => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File(["v 0 0 0"], "../My crate.obj"));
        document.querySelector("main").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
    }""")
    expect(tab.locator("#model-select")).to_have_value("b-object")
    tab.select_option("#mesh-unit-select", "cm")
    for _ in range(3):
        tab.locator("#handle-list").get_by_label("Remove").first.click()
    generate_clips(tab, 1)
    expect(tab.locator("#caption")).to_contain_text('my-crate.obj", "mesh_unit": "cm"')

    tab.get_by_label("Prompt").fill("slow")
    tab.click("#generate-button")
    expect(tab.locator("#activity")).to_contain_text("Generating seed 0 (1 of 1)")
    tab.click("#cancel-button")
    expect(tab.locator("#message")).to_have_text("Cancelled.")
    expect(tab.locator("#generate-button")).to_be_enabled()


def test_failed_generation_reports_cause_and_leaves_no_files(server):
    for text, expected_message in (("unknown", "does not know"), ("crash", "worker process failed"), ("wait", "")):
        assert send_request(server, "/generate", build_request(text))[0] == 200
        message = wait_for_generation(server)
        assert expected_message in message and bool(message) == bool(expected_message)
    assert {path.name for path in server.workspace.directory.glob("results/*")} == server.workspace.results.keys()


def test_only_valid_character_joins_cast_and_commands(server, make_pair, tmp_path):
    make_pair(frame_count=1).select(0).save(tmp_path / "hero.glb")
    send_request(server, "/generate", build_request("wait"))
    wait_for_generation(server)
    commands_path = f"/results/{next(reversed(server.workspace.results))}/commands"
    for content, expected_status in ((b"junk", 400), ((tmp_path / "hero.glb").read_bytes(), 200)):
        assert "--characters" not in send_request(server, commands_path)[1]
        upload_id = json.loads(send_request(server, "/uploads/character?name=hero.glb", content)[1])
        assert send_request(server, "/cast", {"characters": [upload_id]})[0] == expected_status
    commands = json.loads(send_request(server, commands_path)[1])
    send_request(server, "/cast", {})
    *_, flag, path, _, _ = shlex.split(commands["glb"])
    assert (flag, Path(path).read_bytes()) == ("--characters", content)
    assert "--characters" not in commands["npz"]


def test_invalid_requests_are_rejected(server):
    assert server.server_address[0] == "127.0.0.1"
    assert send_request(server, "/generate", build_request("wait"), Origin="http://elsewhere.test")[0] == 403
    assert send_request(server, "/results", Host="elsewhere.test")[0] == 403
    assert (
        "over 104,857,600 bytes"
        in send_request(server, "/uploads/mesh?name=a.obj", b"", **{"Content-Length": "104857601"})[1]
    )
    for path, body, expected_message in (
        ("/generate", b"{", "not valid JSON"),
        ("/generate", build_request(" - "), "prompt is empty"),
        ("/generate", build_request("wait", 17), "1 to 16 seeds"),
        ("/generate", build_request("wait", model="absent"), "no model"),
        ("/generate", build_request("wait", model="b-object", object="../a.obj"), "not an upload"),
        ("/generate", build_request("wait", constraints=[{"type": "keyframe", "file": "a.npz"}]), "root_path"),
        ("/uploads/mesh?name=a.py", b"1", "must be one of .obj"),
        ("/cast", {"characters": ["../a.glb"]}, "not an upload"),
        ("/results/../delete", {}, "does not exist"),
    ):
        status, message = send_request(server, path, body)
        assert status == 400 and expected_message in message and "\n" not in message


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.text(min_size=1))
@example("--help")
@example("a\n'; echo \x1b $HOME `id` * !!")
def test_shell_passes_prompt_to_command_as_one_argument(text):
    assume(any(character.isalnum() for character in text))
    recipe = Recipe("printf", (TimedPrompt(text),))
    command = SampleCall.from_recipe(recipe, {}, None, Path()).format_command({}, "a.glb")
    output = subprocess.check_output(command.replace("sample", r"'%s\n'", 1), shell=True, encoding="utf-8")
    prompt, *flags = output.splitlines()
    assert (prompt, flags) == (recipe.prompts[0].text, ["--seed", "0", "-o", "a.glb"])
    assert not prompt.startswith("-") and [*filter(str.isalnum, prompt)] == [*filter(str.isalnum, text)]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--checkpoint", "a"], "MODEL=CHECKPOINT"),
        (["--checkpoint", "a=b"], "no model"),
        (["-o", __file__], "not a directory"),
    ],
)
def test_invalid_arguments_print_one_line_error(run_failing_command, arguments, expected_message):
    assert expected_message in run_failing_command(cli.main, "studio", *arguments)

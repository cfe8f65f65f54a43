"""`intercmdm stream`, tested through its browser page and its JSON-lines interface."""

import http.client
import io
import json
import signal
import socket
import subprocess
import sys
from contextlib import closing
from itertools import islice
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from scipy.spatial.transform import Rotation

from hhi_core import load
from hhi_core.motion import STANDARD_SKELETON
from hhi_core.viewer.live import LiveViewServer
from intercmdm import cli, serve

STREAM_COMMAND = [sys.executable, "-m", "intercmdm", "stream"]


def send_request(url, path, body=None, **headers):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def measure_head_heights(page):
    """Return the height of each person's top pixel above the centre of `page`'s canvas, as a fraction of its height."""
    screenshot = Image.open(io.BytesIO(page.screenshot(clip=page.locator("canvas").bounding_box())))
    red, green, blue = np.asarray(screenshot.convert("RGB"), dtype=int).transpose(2, 0, 1)
    masks = (red > green + 20) & (green > blue + 20), (blue > green + 20) & (green > red + 20)
    return [0.5 - mask.any(axis=1).argmax() / len(mask) if mask.any() else np.nan for mask in masks]


def test_submitted_prompt_updates_live_view(browser):
    with subprocess.Popen(
        [*STREAM_COMMAND, "two people stand and talk", "--no-browser"], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            url = process.stdout.readline().strip()
            errors = []
            assert urlsplit(url).hostname == "127.0.0.1"
            page = browser.new_page(viewport={"width": 360, "height": 420})
            page.on("pageerror", lambda error: errors.append(error))
            page.goto(url)
            expect(page.locator("#caption")).to_have_text("two people stand and talk")
            standing_height = np.mean(measure_head_heights(page))

            crouching_prompt = "two people arm wrestle </script><b>"
            page.fill("#prompt-input", crouching_prompt)
            page.keyboard.press("Enter")
            expect(page.locator("#caption")).to_have_text(crouching_prompt)
            assert any(
                np.mean(measure_head_heights(page)) < 0.7 * standing_height or page.wait_for_timeout(250)
                for _ in range(60)
            )

            page.select_option("#mode-select", "leader-follower")
            page.fill("#prompt-input", "wave " * 300)
            page.click("#submit-button")
            expect(page.locator("#stream-status")).to_contain_text("shorten it")
            page.fill("#prompt-input", "two people wrestle")
            page.click("#submit-button")
            expect(page.locator("#stream-status")).to_contain_text('does not know "two people wrestle"')
            expect(page.locator("#attribution")).to_contain_text('Matched to "two people arm wrestle"')
            expect(page.locator("#attribution")).to_contain_text("intercmdm starter. Licence: Free for use")
            latest_sequence_number = json.loads(send_request(url, "/blocks/0")[1])["sequenceNumber"]
            later_block = json.loads(send_request(url, f"/blocks/{latest_sequence_number + 2}")[1])
            assert (later_block["mode"], later_block["prompt"]) == ("leader-follower", crouching_prompt)
        finally:
            process.send_signal(signal.SIGINT)
        expect(page.locator("#stream-status")).to_contain_text("The stream has stopped.")
    assert (process.returncode, errors) == (0, [])


def test_disconnected_and_stalled_clients_do_not_block_server(make_untrained_pipeline, capsys):
    stream = make_untrained_pipeline().stream("they bow")
    with LiveViewServer(stream, {}, []).start_background_server() as server:
        assert server.server_address[0] == "127.0.0.1"
        clients = [socket.create_connection(server.server_address) for _ in range(4)]
        for client, path in zip(clients, ["/", "/", "/blocks/3"], strict=False):
            client.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        for client in clients[1:3]:
            client.close()
        for block in islice(stream, 20):
            server.publish_block(block, stream.mode)
        sequence_numbers = [
            json.loads(send_request(server.url, f"/blocks/{block_number}")[1])["sequenceNumber"]
            for block_number in (0, 3, 15, 20)
        ]
        assert sequence_numbers == [20, 20, 15, 20]
        for client in clients:
            client.close()
    assert "Traceback" not in capsys.readouterr().err


def test_cross_origin_and_malformed_requests_are_rejected(make_untrained_pipeline):
    stream = make_untrained_pipeline().stream("they bow")
    update_json = json.dumps({"prompt": "they sit"})
    with LiveViewServer(stream, {}, []).start_background_server() as server:
        assert send_request(server.url, "/steer", update_json, Origin="http://elsewhere.test")[0] == 403
        assert send_request(server.url, "/", Host=f"elsewhere.test:{server.server_port}")[0] == 403
        for body in (
            "{",
            "[]",
            '{"prompt": "they sit", "mode": "x"}',
            '{"prompt": "", "mode": "reactive"}',
            '{"_lock": 1}',
            '{"prompt": null}',
            '{"mode": []}',
            '{"prompt": "\\ud800"}',
        ):
            assert send_request(server.url, "/steer", body)[0] == 400, body
        assert (stream.prompt, stream.mode) == ("they bow", "simultaneous")
        assert send_request(server.url, "/steer", update_json) == (200, "") and stream.prompt == "they sit"


def test_json_stream_applies_stdin_updates_and_exits_on_closed_pipe():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*STREAM_COMMAND, "--json", "--no-real-time"], **pipes, text=True) as process:
        header, first_frame = (json.loads(process.stdout.readline()) for _ in range(2))
        print('nonsense\n{"prompt": "two people walk", "mode": "reactive"}', file=process.stdin, flush=True)
        frame_records = map(json.loads, islice(process.stdout, 3000))
        updated_frame = next(
            line for line in frame_records if (line["prompt"], line["mode"]) == ("two people walk", "reactive")
        )
        process.stdout.close()
        assert process.wait(60) == 0
        assert [line.split(":")[0] for line in process.stderr] == ["ignored"]
    assert (header["model"], updated_frame["matched_captions"]) == (
        "intercmdm starter",
        ["two people walk side by side"],
    )
    assert (header["fps"], first_frame["frame"], updated_frame["frame"] % 12) == (30, 0, 0)
    world_rotations = STANDARD_SKELETON.to_world(Rotation.from_quat(updated_frame["rotations"]).as_matrix())
    expected_joints = STANDARD_SKELETON.compute_positions(
        STANDARD_SKELETON.compute_offsets(np.array(header["rest_joints"])), world_rotations
    )
    joints = np.array(updated_frame["joints"])
    np.testing.assert_allclose(expected_joints - expected_joints[:, :1], joints - joints[:, :1], atol=1e-3)


def test_output_file_holds_streamed_frames(make_untrained_pipeline, run_command, tmp_path, monkeypatch):
    monkeypatch.setattr(cli.GenerationOptions, "load_pipeline", lambda _: make_untrained_pipeline())
    monkeypatch.setattr(serve, "_read_stream_updates", lambda _: None)
    arguments = ["--json", "--no-real-time", "--seconds", 1, "-o", tmp_path / "take.npz"]
    _, *frames = map(json.loads, run_command(cli.main, "stream", *arguments)[1].splitlines())
    assert len(frames) == 30
    np.testing.assert_allclose(
        load(tmp_path / "take.npz").joints.swapaxes(0, 1), [frame["joints"] for frame in frames], atol=1e-4
    )


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["-o", "a.txt"], "unknown suffix"),
        ([""], "prompt is empty"),
        (["--seconds", -1], "--seconds"),
        (["--port", 70000], "cannot listen"),
    ],
)
def test_invalid_stream_arguments_print_one_line_error(run_failing_command, arguments, expected_message):
    assert expected_message in run_failing_command(cli.main, "stream", *arguments)

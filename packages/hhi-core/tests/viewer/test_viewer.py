import io
import json
import shlex
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from urllib.request import urlopen

import numpy as np
import pytest
import trimesh
from imageio_ffmpeg import read_frames
from PIL import Image, ImageSequence
from playwright.sync_api import expect
from scipy import ndimage
from scipy.spatial.transform import Rotation

from hhi_core import InputError, Motion, load, save
from hhi_core.body import Appearance, BodyBinder, Material, dress, load_body_model
from hhi_core.body.binding import bind_body_to_skeleton
from hhi_core.cli import DEFAULT_EXPORT_OPTIONS, ExportFlags
from hhi_core.formats import MAX_CLIPS_BY_SUFFIX
from hhi_core.motion import ConstraintReport, RigidObject
from hhi_core.motion.clip import merge_people
from hhi_core.motion.shape import Shape
from hhi_core.motion.skeleton import BODY_SKELETON, JOINT_INDEX, STANDARD_SKELETON, Skeleton, load_standard_rest_joints
from hhi_core.settings import require
from hhi_core.terminal import OutputFlag, run_cli
from hhi_core.viewer.camera import select_camera
from hhi_core.viewer.drawing import render_frames
from hhi_core.viewer.frame_grid import write_frame_grid
from hhi_core.viewer.live import LiveViewServer
from hhi_core.viewer.page import write_comparison_page, write_page
from hhi_core.viewer.recording import TakeRecorder
from hhi_core.viewer.video import FRAME_SIZE_BY_SUFFIX, write_video

START_PAUSED_SCRIPT = "history.replaceState(null, '', '#paused')"
MARKUP_CAPTION = "</script><b>bold</b> <!-- <script> $json_elements ${script} {{ x }} &amp; \\u003c 握手"


def make_waving_motion(positions=((-0.7, 0, 0), (0.7, 0, 0)), *, frame_count=30, fps=30, travel_distance=0, caption=()):
    """Return people at `positions` who lower their arms while translating `travel_distance` metres along X.

    Each person is smaller than the previous one, and all have lengthened shins.
    """
    time_fraction = np.linspace(0, 1, frame_count)[:, None]
    rotvecs = np.zeros((len(positions), frame_count, len(STANDARD_SKELETON.names), 3))
    rotvecs[:, :, JOINT_INDEX["left_shoulder"]] = time_fraction * [0, -0.3, -1.3]
    rotvecs[:, :, JOINT_INDEX["right_shoulder"]] = time_fraction * [0.5, 0, 1.3]
    rotvecs[:, :, JOINT_INDEX["left_knee"]] = time_fraction * [1, 0, 0]
    rotations = Rotation.from_rotvec(rotvecs).as_matrix()

    bone_offsets = (
        STANDARD_SKELETON.compute_offsets(load_standard_rest_joints())
        * 0.85 ** np.arange(len(positions))[:, None, None]
    )
    bone_offsets[:, [JOINT_INDEX["left_ankle"], JOINT_INDEX["right_ankle"]]] *= 1.3
    rest_joints = STANDARD_SKELETON.accumulate_offsets(bone_offsets)
    rest_joints[..., 1] -= rest_joints[..., 1].min(axis=1, keepdims=True)
    offsets = bone_offsets[:, None].repeat(frame_count, axis=1)
    offsets[:, :, 0] = rest_joints[:, :1] + np.array(positions)[:, None] + time_fraction * [travel_distance, 0, 0]
    return Motion(
        STANDARD_SKELETON,
        STANDARD_SKELETON.compute_positions(offsets, STANDARD_SKELETON.to_world(rotations)),
        rotations,
        rest_joints,
        fps,
        caption,
    )


def segment_people(image):
    """Return masks of the warm (first person) and cool (second person) pixels of `image`."""
    red, green, blue = np.asarray(image.convert("RGB"), dtype=int).transpose(2, 0, 1)
    return (red > green + 20) & (green > blue + 20), (blue > green + 20) & (green > red + 20)


def segment_objects(image):
    """Return masks of the violet (moving object) and red (contact marker) pixels of `image`."""
    red, green, blue = np.asarray(image.convert("RGB"), dtype=int).transpose(2, 0, 1)
    return (blue > red + 12) & (red > green + 2), (red > 180) & (green < 50)


def make_sliding_object(mesh, start_position, displacement, frame_count):
    positions = start_position + np.linspace(0, 1, frame_count)[:, None] * displacement
    return RigidObject("thing", mesh, positions, np.tile(np.eye(3), (frame_count, 1, 1)))


def make_ball_contact_motion(clearance=0.0):
    """Return one person and a ball that approaches from behind and stops `clearance` metres above the left hand."""
    motion = make_waving_motion([(0, 0, 0)], frame_count=1)
    motion = replace(motion, joints=motion.joints.repeat(2, axis=1), rotations=motion.rotations.repeat(2, axis=1))
    start_position = motion.joints[0, 0, JOINT_INDEX["left_middle1"]] + [0, 0.16 + clearance, -0.6]
    return replace(
        motion, objects=[make_sliding_object(trimesh.creation.icosphere(2, 0.15), start_position, [0, 0, 0.6], 2)]
    )


@pytest.fixture(scope="module")
def mixed_model_motion(body_model_directory):
    """Two people whose body models have different meshes."""
    person_motions = []
    for x_position, family in ((-1, "smplh"), (1, "smplx")):
        shape = Shape(family, "neutral", np.linspace(-x_position, x_position, 10))
        model = load_body_model(body_model_directory, family=family, gender="neutral")
        person_motions.append(model.build_motion(np.zeros((1, 52, 3)), np.array([[x_position, 1.3, 0]]), shape, 30))
    return merge_people(person_motions)


def render_frame_grid(motions, directory):
    write_frame_grid(motions, directory / "grid.png")
    with Image.open(directory / "grid.png") as image:
        return image.copy()


def find_large_components(mask):
    """Return the bounding slices of the connected components of `mask` that exceed 300 pixels, from left to right."""
    labels, _ = ndimage.label(ndimage.binary_dilation(mask))
    bounding_boxes = [bounding_box for bounding_box in ndimage.find_objects(labels) if mask[bounding_box].sum() > 300]
    return sorted(bounding_boxes, key=lambda bounding_box: bounding_box[1].start)


@pytest.mark.parametrize(
    "positions", [[(-0.7, 0, 0), (0.7, 0, 0)], [(0, 0, -0.5), (0, 0, 0.5)], [(0, 0, 0), (5, 0, 0)]]
)
def test_frame_grid_shows_both_people_large_and_separated_in_six_frames(tmp_path, positions):
    image = render_frame_grid([make_waving_motion(positions, travel_distance=20)], tmp_path)
    warm_boxes, cool_boxes = map(find_large_components, segment_people(image))
    assert len(warm_boxes) == len(cool_boxes) == 6
    assert min(rows.stop - rows.start for rows, _ in warm_boxes + cool_boxes) > 0.25 * image.height
    _, warm_columns = warm_boxes[-1]
    _, cool_columns = cool_boxes[-1]
    assert warm_columns.stop <= cool_columns.start or cool_columns.stop <= warm_columns.start


def test_frame_grid_has_one_row_per_clip_for_any_shape_and_skeleton(tmp_path):
    three_people = make_waving_motion([(-2, 0, 0), (0, 0, 0), (2, 0, 0)], frame_count=2, fps=240)
    one_person = make_waving_motion([(0, 0, 0)], frame_count=1, fps=1)
    one_person = Motion(
        BODY_SKELETON,
        one_person.joints[:, :, :22],
        one_person.rotations[:, :, :22],
        one_person.rest_joints[:, :22],
        one_person.fps,
    )
    image = render_frame_grid([three_people, one_person], tmp_path)
    top_row, bottom_row = (image.crop((0, y, image.width, y + image.height // 2)) for y in (0, image.height // 2))
    assert [len(find_large_components(mask)) for mask in (*segment_people(top_row), *segment_people(bottom_row))] == [
        2,
        2,
        1,
        0,
    ]
    red, green, blue = np.asarray(top_row, dtype=int).transpose(2, 0, 1)
    assert len(find_large_components((green > blue + 10) & (blue > red + 40))) == 2


def test_frame_grid_wraps_and_truncates_long_caption(tmp_path):
    captions = ("hug", "W" * 400, "W" * 4000)
    short_image, long_image, longer_image = (
        render_frame_grid([make_waving_motion(frame_count=1, caption=text)], tmp_path) for text in captions
    )
    assert short_image.height < long_image.height == longer_image.height
    text_columns = np.flatnonzero((np.asarray(long_image.convert("L"))[:30] < 100).any(axis=0))
    assert 0.8 * long_image.width < text_columns.max() < long_image.width - 6


@pytest.mark.parametrize(("suffix", "clip_limit"), MAX_CLIPS_BY_SUFFIX.items())
def test_rejected_save_writes_no_file(tmp_path, suffix, clip_limit):
    motion = make_waving_motion(frame_count=1)
    with pytest.raises(InputError, match="over the limit"):
        save([motion] * (clip_limit + 1), tmp_path / f"out{suffix}")
    two_joint_skeleton = Skeleton(("base", "tip"), (-1, 0))
    with pytest.raises(InputError):
        save(
            [
                Motion(
                    two_joint_skeleton,
                    motion.joints[:, :, :2],
                    motion.rotations[:, :, :2],
                    motion.rest_joints[:, :2],
                    30,
                )
            ],
            tmp_path / f"out{suffix}",
        )
    assert not list(tmp_path.iterdir())


def test_smoothed_camera_keeps_fast_people_in_view():
    motion = make_waving_motion([(0, 0, 0), (1, 0, 4)], frame_count=90, travel_distance=15)
    camera = select_camera(motion, np.arange(90), 1.6, is_smoothed=True)
    for frame_index in range(90):
        assert (
            np.abs(camera.project(motion.joints[:, frame_index], frame_index)[..., :2])
            < camera.half_extents[frame_index]
        ).all()
    assert camera.half_extents[:, 1].max() < 2.5


def test_camera_keeps_moving_objects_in_view_and_avoids_static_occluders():
    motion = make_waving_motion([(0, 0, 0)], frame_count=10)
    frame_indices = np.arange(10)
    baseline_camera = select_camera(motion, frame_indices, 1.5)
    occluder = make_sliding_object(
        trimesh.creation.box([1.5, 4, 1.5]), 2 * baseline_camera.axes[:, 2] + [0, 1.5, 0], [0, 0, 0], 10
    )
    occluder_camera = select_camera(replace(motion, objects=[occluder]), frame_indices, 1.5)
    assert occluder_camera.axes[:, 2] @ baseline_camera.axes[:, 2] < 0.9
    assert occluder_camera.half_extents[:, 1].max() < 1.1 * baseline_camera.half_extents[:, 1].max()

    ball = make_sliding_object(trimesh.creation.icosphere(1, 0.2), np.array([0, 1, 0.5]), [3, 3, 0], 10)
    camera = select_camera(replace(motion, objects=[ball]), frame_indices, 1.5, is_smoothed=True)
    for frame_index, vertices in enumerate(ball.to_world(ball.mesh.vertices)):
        assert (np.abs(camera.project(vertices, frame_index)[:, :2]) < camera.half_extents[frame_index]).all()


def test_frame_grid_shows_objects_and_marks_only_actual_contacts(tmp_path):
    (ball_mask, marker_mask), (_, empty_marker_mask) = (
        segment_objects(render_frame_grid([make_ball_contact_motion(clearance)], tmp_path)) for clearance in (0, 0.1)
    )
    first_box, last_box = find_large_components(ball_mask)
    assert marker_mask[:, last_box[1].start - 10 : last_box[1].stop + 10].sum() == marker_mask.sum() > 0
    assert first_box[1].stop < last_box[1].start and not empty_marker_mask.any()


@pytest.mark.parametrize("is_flipped", [False, True])
def test_quad_occludes_body_regardless_of_winding(is_flipped):
    motion, bodies = dress(make_waving_motion([(0, 0, 0)], frame_count=2))
    camera = select_camera(motion, np.arange(2), 1)
    corners = np.array([[-2, 0, -2], [2, 0, -2], [2, 0, 2], [-2, 0, 2]])
    quad = trimesh.Trimesh(corners, np.array([[0, 1, 2], [0, 2, 3]])[:, :: -1 if is_flipped else 1], process=False)
    motion = replace(motion, objects=[make_sliding_object(quad, np.array([0, 1.0, 0]), [0.1, 0, 0], 2)])
    (image,) = render_frames(motion, bodies, np.arange(1), camera, (200, 200))

    vertices = bodies[0].pose(motion.joints[0, 0], motion.world_rotations[0, 0])
    rows = 100 - camera.project(vertices[vertices[:, 1] > 1], 0)[:, 1] * 100 / camera.half_extents[0].max()
    person_mask = segment_people(image)[0][: int(rows.max()) + 15]
    np.testing.assert_allclose(np.flatnonzero(person_mask.any(axis=1))[[0, -1]], [rows.min(), rows.max()], atol=4)
    assert segment_objects(image)[0].mean() > 0.1


def assert_masks_match_projection(masks, motion, body, camera, frame_index, tolerance=3):
    """Assert that each of `masks` has the pixel extent of `body`, posed by `motion` and projected by `camera`."""
    image_size = np.array(masks.shape[:0:-1])
    scale = (image_size / 2 / camera.half_extents[frame_index]).min()
    for person_index, (mask, bound_body) in enumerate(zip(masks, dress(motion, body)[1], strict=True)):
        vertices = bound_body.pose(
            motion.joints[person_index, frame_index], motion.world_rotations[person_index, frame_index]
        )
        pixels = camera.project(vertices, frame_index)[:, :2] * [scale, -scale] + image_size / 2
        mask_pixels = np.argwhere(mask)[:, ::-1]
        np.testing.assert_allclose(
            [mask_pixels.min(0), mask_pixels.max(0)], [pixels.min(0), pixels.max(0)], atol=tolerance
        )
        columns, rows = pixels.astype(int).T
        assert ndimage.binary_dilation(masks.any(axis=0), iterations=2)[rows, columns].mean() > 0.99


def read_video(path):
    """Return the frames of the video at `path` and its duration in seconds."""
    if path.suffix.lower() == ".gif":
        with Image.open(path) as gif:
            assert gif.info["loop"] == 0
            images = [frame.convert("RGB") for frame in ImageSequence.Iterator(gif)]
        delays = [image.info["duration"] for image in images]
        assert min(delays) >= 20
        return images, sum(delays) / 1000
    metadata, *frame_buffers = read_frames(path)
    file_bytes = path.read_bytes()
    assert metadata["codec"] == "h264" and metadata["pix_fmt"].startswith("yuv420p")
    assert file_bytes.index(b"moov") < file_bytes.index(b"mdat")
    return [Image.frombytes("RGB", metadata["size"], frame) for frame in frame_buffers], metadata["duration"]


@pytest.mark.parametrize(
    ("file_name", "fps", "frame_count"),
    [("a.mp4", 1.5, 2), ("a.mp4", 240, 24), ("a.gif", 1.5, 2), ("a.GIF", 120, 36), ("a.gif", 2000, 1)],
)
def test_video_preserves_duration(tmp_path, file_name, fps, frame_count):
    motion = make_waving_motion([(0, 0, 0)], frame_count=frame_count, fps=fps)
    write_video(motion, tmp_path / file_name)
    assert read_video(tmp_path / file_name)[1] == pytest.approx(motion.seconds, abs=0.01 if frame_count > 1 else 0.035)


@pytest.mark.parametrize("suffix", FRAME_SIZE_BY_SUFFIX)
def test_video_shows_caption_and_per_person_body_models(
    tmp_path, monkeypatch, mixed_model_motion, body_model_directory, suffix
):
    monkeypatch.chdir(tmp_path)
    write_video(replace(mixed_model_motion, captions=MARKUP_CAPTION), Path(f"-take:1 %d{suffix}"), body_model_directory)
    (image,), _ = read_video(next(tmp_path.iterdir()).rename(tmp_path / f"a{suffix}"))
    width, height = FRAME_SIZE_BY_SUFFIX[suffix]
    assert (np.asarray(image.convert("L"))[:-height] < 100).sum() > 500
    camera = select_camera(mixed_model_motion, np.arange(1), width / height, is_smoothed=True)
    # Chroma subsampling in MP4 desaturates thin features such as fingertips.
    assert_masks_match_projection(
        np.stack(segment_people(image))[:, -height:],
        mixed_model_motion,
        body_model_directory,
        camera,
        0,
        tolerance=8 if suffix == ".mp4" else 3,
    )


def test_gif_palette_includes_object_and_contact_colors(tmp_path):
    write_video(make_ball_contact_motion(), tmp_path / "a.gif")
    first_visibility, last_visibility = (
        [mask.sum() > 10 for mask in segment_objects(image)] for image in read_video(tmp_path / "a.gif")[0]
    )
    assert (first_visibility, last_visibility) == ([True, False], [True, True])


def test_video_write_error_reports_cause(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        write_video(make_waving_motion(), tmp_path / "missing" / "a.mp4")


def test_page_deduplicates_identical_object_meshes(tmp_path):
    file_sizes = []
    motion = make_ball_contact_motion(clearance=1)
    for clip_count in (1, 3):
        balls = [replace(motion.objects[0], mesh=trimesh.creation.icosphere(4, 0.15)) for _ in range(clip_count)]
        write_page([replace(motion, objects=[ball]) for ball in balls], tmp_path / "page.html")
        file_sizes.append((tmp_path / "page.html").stat().st_size)
    assert file_sizes[1] - file_sizes[0] < 15_000


def test_comparison_page_rejects_mismatched_clips_labels_and_notes(tmp_path):
    short_clip = make_waving_motion(frame_count=1)
    long_clip = make_waving_motion(frame_count=2)
    for group, notes, expected_message in (
        ([short_clip, long_clip], [], "length"),
        ([short_clip], [], "labels"),
        ([long_clip] * 2, ["a", "b"], "notes"),
    ):
        with pytest.raises(InputError, match=expected_message):
            write_comparison_page([group], ["before", "after"], tmp_path / "page.html", notes=notes)
    assert not list(tmp_path.iterdir())


def test_live_view_uses_given_body(body_model_directory):
    body = bind_body_to_skeleton(load_standard_rest_joints(), body_model_directory)
    with LiveViewServer(SimpleNamespace(), {}, [], body=body).start_background_server() as server:
        server.publish_block(make_waving_motion(frame_count=2, caption="wave"), "")
        array_id = json.loads(server.wait_for_block(1))["panes"][0]["people"][1]["mesh"]["vertices"]["sharedArrayId"]
        with urlopen(f"{server.url}session") as response:
            vertex_count = json.load(response)["arrays"][array_id]["numRows"]
    assert vertex_count == len(load_body_model(body_model_directory).template.vertices)


def test_page_deduplicates_body_mesh(tmp_path):
    file_sizes = []
    for clip_count in (1, 3):
        write_page([make_waving_motion(frame_count=120)] * clip_count, tmp_path / "page.html")
        file_sizes.append((tmp_path / "page.html").stat().st_size)
    assert file_sizes[0] < 1_500_000
    assert file_sizes[1] - file_sizes[0] < 60_000


@pytest.fixture
def open_viewer(browser, tmp_path):
    """A function that opens clips in a browser tab. The tab must request only its own file and log no error."""
    path = tmp_path / "page.html"
    requests = []
    errors = []
    context = browser.new_context(offline=True, viewport={"width": 420, "height": 420})
    tab = context.new_page()
    tab.set_default_timeout(90_000)
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
    tab.on("pageerror", lambda error: errors.append(error))

    def open_page(motions, *, init_script="", write_html=write_page, **options):
        write_html(motions, path=path, **options)
        tab.add_init_script(init_script)
        tab.goto(path.as_uri())
        expect(tab.locator("#status-message")).not_to_contain_text("Loading")
        return tab

    yield open_page
    context.close()
    assert set(requests) == {path.as_uri()}
    assert errors == []


def capture_canvas(tab):
    return Image.open(io.BytesIO(tab.screenshot(clip=tab.locator("canvas").bounding_box())))


def capture_person_masks(tab):
    return np.stack(segment_people(capture_canvas(tab)))


def test_page_plays_and_pauses(open_viewer):
    tab = open_viewer([make_waving_motion(frame_count=60, fps=1)])
    expect(tab.locator("nav")).to_be_hidden()
    initial_masks = capture_person_masks(tab)
    assert initial_masks.mean(axis=(1, 2)).min() > 0.005
    expect(tab.locator("#frame-slider")).not_to_have_value(tab.input_value("#frame-slider"))
    assert (capture_person_masks(tab) != initial_masks).any()

    tab.click("#play-button")
    paused_masks = capture_person_masks(tab)
    tab.wait_for_timeout(300)
    assert (capture_person_masks(tab) == paused_masks).all()
    tab.keyboard.press("Space")
    expect(tab.locator("#play-button")).to_have_text("Pause")


def test_page_at_selected_frame_matches_python_skinning(open_viewer):
    motion = make_waving_motion(travel_distance=3, fps=10)
    tab = open_viewer([motion])
    tab.fill("#frame-slider", "19")
    tab.keyboard.press("ArrowRight")
    expect(tab.locator("#time-label")).to_have_text("2.00 / 2.90 s")
    assert_masks_match_projection(
        capture_person_masks(tab), motion, None, select_camera(motion, np.arange(30), 1.6, is_smoothed=True), 20
    )


def test_page_shows_per_person_body_models(open_viewer, mixed_model_motion, body_model_directory):
    tab = open_viewer([mixed_model_motion], body=body_model_directory)
    tab.keyboard.press("Space")
    assert_masks_match_projection(
        capture_person_masks(tab),
        mixed_model_motion,
        body_model_directory,
        select_camera(mixed_model_motion, np.arange(1), 1.6, is_smoothed=True),
        0,
    )


def test_comparison_page_resolves_3_cm_offset_at_hand(open_viewer):
    tab = open_viewer(
        [[make_ball_contact_motion(clearance=0.03), make_ball_contact_motion()]],
        write_html=write_comparison_page,
        labels=[MARKUP_CAPTION[:20], "after"],
        notes=[MARKUP_CAPTION],
    )
    tab.fill("#frame-slider", "1")
    expect(tab.locator("#note")).to_have_text(MARKUP_CAPTION)
    expect(tab.locator("#panes > div")).to_have_text([MARKUP_CAPTION[:20], "after"])
    tab.select_option("#camera-target-select", label="The left hand")
    # The ball hides its underside from the default elevation.
    tab.press("#panes", "s")
    (left_mask, right_mask), (empty_marker_mask, marker_mask) = (
        np.hsplit(mask, 2) for mask in segment_objects(capture_canvas(tab))
    )
    assert marker_mask.any() and not empty_marker_mask.any()
    # The pane's shorter side spans 0.5 m.
    rows = [find_large_components(mask[40:])[0][0] for mask in (left_mask, right_mask)]
    assert rows[1].stop - rows[0].stop == pytest.approx(0.03 / 0.5 * min(left_mask.shape), abs=5)


def test_page_orbits_zooms_and_resets(open_viewer):
    tab = open_viewer([make_waving_motion(frame_count=1)])
    tab.click("#play-button")
    initial_masks = capture_person_masks(tab)
    tab.mouse.move(200, 200)
    tab.mouse.down()
    tab.mouse.move(240, 200)
    tab.mouse.up()
    orbited_masks = capture_person_masks(tab)
    assert (orbited_masks != initial_masks).sum() > 0.3 * initial_masks.sum()
    tab.mouse.wheel(0, 600)
    tab.mouse.move(200, 200)
    assert capture_person_masks(tab).sum() < 0.8 * orbited_masks.sum()
    tab.mouse.dblclick(200, 200)
    assert (capture_person_masks(tab) != initial_masks).sum() < 0.01 * initial_masks.sum()


def test_selector_switches_clip_and_captions_are_escaped(open_viewer):
    tab = open_viewer(
        [
            make_waving_motion(caption=MARKUP_CAPTION),
            make_waving_motion([(0, 0, 0)], frame_count=5, caption=("alone", "unused")),
        ]
    )
    expect(tab.locator("#caption")).to_have_text(MARKUP_CAPTION)
    expect(tab.locator("#clip-select option")).to_have_text([f"0. {MARKUP_CAPTION}", "1. alone"])
    assert tab.locator("b").count() == 0

    tab.click("#play-button")
    tab.select_option("#clip-select", "1")
    expect(tab.locator("#caption")).to_have_text("alone")
    expect(tab.locator("#frame-slider")).to_have_attribute("max", "4")
    assert capture_person_masks(tab).any(axis=(1, 2)).tolist() == [True, False]
    tab.click("#next-button")
    expect(tab.locator("#caption")).to_have_text(MARKUP_CAPTION)
    assert capture_person_masks(tab).any(axis=(1, 2)).all()


def test_page_without_webgl_shows_error(open_viewer):
    tab = open_viewer(
        [make_waving_motion(frame_count=1)], init_script="HTMLCanvasElement.prototype.getContext = () => null"
    )
    expect(tab.locator("#status-message")).to_be_visible()
    expect(tab.locator("#status-message")).to_contain_text("WebGL")


def assert_controls_are_usable(tab):
    """Assert that the scrub bar can be dragged, and that every visible control is within the page's width."""
    assert tab.locator("#frame-slider").bounding_box()["width"] >= 200
    boxes = tab.evaluate(
        "[...document.querySelectorAll('button, select, input')].map((e) => e.getBoundingClientRect())"
    )
    assert all(box["left"] >= 0 and box["right"] <= tab.viewport_size["width"] for box in boxes)


def test_player_fits_each_screen_and_keeps_position_across_clips_and_reload(open_viewer):
    tab = open_viewer([make_waving_motion(fps=10, caption="a" * 200), make_waving_motion(fps=5, caption="second")])
    tab.fill("#frame-slider", "20")
    for width in (1024, 700, 390):
        tab.set_viewport_size({"width": width, "height": 420})
        assert_controls_are_usable(tab)
    tab.click("#next-button")
    expect(tab.locator("#time-label")).to_have_text("2.00 / 5.80 s")
    tab.reload()
    expect(tab.locator("#caption")).to_have_text("second")
    expect(tab.locator("#time-label")).to_have_text("2.00 / 5.80 s")
    expect(tab.locator("#play-button")).to_have_text("Play")


def test_keyboard_moves_camera_and_space_activates_focused_button(open_viewer):
    tab = open_viewer([make_waving_motion(frame_count=1)])
    tab.keyboard.press("Space")
    initial_masks = capture_person_masks(tab)
    for key in "aaaa":
        tab.keyboard.press(key)
    orbited_masks = capture_person_masks(tab)
    assert (orbited_masks != initial_masks).sum() > 0.3 * initial_masks.sum()
    tab.keyboard.press("-")
    assert capture_person_masks(tab).sum() < 0.8 * orbited_masks.sum()
    tab.keyboard.press("r")
    assert (capture_person_masks(tab) == initial_masks).all()

    tab.keyboard.press("+")
    tab.press("#reset-view-button", "Space")
    assert (capture_person_masks(tab) == initial_masks).all()
    expect(tab.locator("#play-button")).to_have_text("Play")
    tab.keyboard.press("?")
    expect(tab.locator("#help").get_by_role("row").filter(has_text="Orbit")).to_contain_text("W A S D")


def test_contact_markers_have_legend_and_are_occluded_by_objects(open_viewer):
    motion = make_ball_contact_motion()
    # A tube around the person hides the contact from every side, and touches nothing.
    tube = trimesh.creation.annulus(2, 2.05, 4.5, transform=trimesh.geometry.align_vectors([0, 0, 1], [0, 1, 0]))
    enclosure = make_sliding_object(tube, np.zeros(3), [0, 0, 0], 2)
    enclosed_motion = replace(motion, objects=[*motion.objects, enclosure], captions="enclosed")
    tab = open_viewer([motion, enclosed_motion], init_script=START_PAUSED_SCRIPT)
    tab.fill("#frame-slider", "1")
    tab.select_option("#camera-target-select", label="The left hand")
    # The ball hides its underside from the default elevation.
    tab.press("#panes", "s")
    expect(tab.locator("#legend")).to_have_text("Contact with an object")
    assert segment_objects(capture_canvas(tab))[1].any()
    tab.click("#next-button")
    expect(tab.locator("#caption")).to_have_text("enclosed")
    assert not segment_objects(capture_canvas(tab))[1].any()


def test_page_draws_eight_people_textures_and_constraints(open_viewer):
    motion = merge_people([make_waving_motion([(index, 0, 0)], frame_count=2) for index in range(8)])
    person = motion.select(0)
    constraints = [
        {"type": "root_path", "person": 1, "frames": [0, 1], "positions": [[0, 0], [1, 2]]},
        {"type": "contact", "people": [0, 0], "joints": ["left_wrist", "right_wrist"], "frame_range": [1, 2]},
        {"type": "contact", "people": [0, 9], "joints": ["left_wrist", "head"], "frame_range": [0, 2]},
    ]
    directed_person = replace(
        person, captions="directed", constraint_reports=[ConstraintReport(c, 0.004) for c in constraints]
    )

    class BlueCharacter(BodyBinder):
        def bind(self, motion):
            motion, bodies = dress(motion)
            if motion.captions != ("textured",):
                return motion, bodies
            Image.new("RGB", (2, 2), (40, 120, 220)).save(buffer := io.BytesIO(), "PNG")
            face_count, vertex_count = len(bodies[0].faces), len(bodies[0].vertices)
            materials = (Material(image=buffer.getvalue()),)
            appearance = Appearance(
                materials, np.zeros(face_count, int), np.zeros((vertex_count, 2)), np.ones((vertex_count, 3))
            )
            return motion, [replace(bodies[0], appearance=appearance)]

    with pytest.warns(UserWarning, match="constraint 2 of the clip is malformed"):
        tab = open_viewer(
            [directed_person, replace(person, captions="textured"), motion],
            body=BlueCharacter(),
            init_script=START_PAUSED_SCRIPT,
        )
    expect(tab.locator("#attribution")).to_have_text("Constraint errors: root path 0.4 cm, contact 0.4 cm")
    for frame_index in (0, 1):
        tab.fill("#frame-slider", str(frame_index))
        red, green, blue = np.asarray(capture_canvas(tab).convert("RGB"), dtype=int).transpose(2, 0, 1)
        has_path, has_contact = (blue > red + 60).any(), ((green > red + 40) & (green > blue + 40)).any()
        assert (has_path, has_contact) == (True, frame_index == 1)
    tab.click("#next-button")
    expect(tab.locator("#caption")).to_have_text("textured")
    assert capture_person_masks(tab).any(axis=(1, 2)).tolist() == [False, True]
    tab.click("#next-button")
    expect(tab.locator("#legend li")).to_have_count(8)
    assert len({item.get_attribute("style") for item in tab.locator("#legend li").all()}) == 8


def run_sample_command(make_pair):
    """Run a `model sample` command whose clips depend on the seed and on their index."""

    def sample(
        prompt: str, output: OutputFlag, count: int = 1, seed: int = 0, export: ExportFlags = DEFAULT_EXPORT_OPTIONS
    ):
        plan = export.plan_export(output, [], 2, count)
        motions = (make_pair([seed, index], 4, captions=prompt) for index in range(count))
        export.write_clips(motions, plan, seed, False, None)

    run_cli("model", "", [sample, lambda: None])


def test_page_shows_seed_and_command_that_repeat_downloaded_clip(
    open_viewer, make_pair, run_command, run_failing_command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    main = partial(run_sample_command, make_pair)
    prompt = 'it\'s $(touch x) "<b>" `y`'
    arguments = ["sample", "--prompt", prompt, "--count", 3, "--seed", 7, "--refine", "off"]
    tab = open_viewer(None, write_html=lambda _, path: run_command(main, *arguments, "-o", path))
    tab.click("#play-button")
    tab.click("#previous-button")
    expect(tab.locator("#seed-label")).to_have_text("Seed 7, clip 2")
    with tab.expect_download() as download:
        tab.click("#download-button")
    download.value.save_as("downloaded.glb")
    program, *repeat_arguments = shlex.split(tab.text_content("#command"))
    assert (program, run_command(main, *repeat_arguments)[:2]) == ("model", (0, "clip-2.glb\n"))
    for file_name, tolerance in (("clip-2.glb", 1e-5), ("downloaded.glb", 3e-3)):
        motion = load(file_name)
        np.testing.assert_allclose(motion.joints, make_pair([7, 2], 4).joints, atol=tolerance)
        assert motion.captions == (prompt,)
    assert "from 0 to 2" in run_failing_command(main, *arguments, "--clip", 3, "-o", "a.glb")


class FakeStream:
    """A stream that rejects prompts which start with "unknown"."""

    mode = "together"
    prompt = "wave"

    def __setattr__(self, name, text):
        require(not text.startswith("unknown"), f"does not know {text}")
        super().__setattr__(name, text)


def start_live_server(caption, distance, port=0):
    server = LiveViewServer(
        FakeStream(), {"together": "They meet.", "apart": "They part."}, [], port=port, write_take=save
    )
    server.publish_block(make_waving_motion([(0, 0, 0), (distance, 0, 0)], frame_count=3, caption=caption), "together")
    return server.start_background_server()


def test_live_view_shares_state_records_and_reconnects(browser, tmp_path):
    with browser.new_context(viewport={"width": 390, "height": 480}, has_touch=True) as context:
        errors = []
        context.on("weberror", lambda error: errors.append(error.error))
        phone_tab, desktop_tab = context.new_page(), context.new_page()
        desktop_tab.set_viewport_size({"width": 1024, "height": 300})
        with start_live_server("first", distance=53) as server:
            phone_tab.goto(f"{server.url}?a=1")
            phone_tab.tap("#play-button")
            expect(phone_tab.locator("#play-button")).to_have_text("Play")
            # Each person is at least a quarter of the view's height.
            initial_masks = capture_person_masks(phone_tab)
            assert initial_masks.any(axis=2).mean(axis=1).min() > 0.25
            phone_tab.press("#panes", "-")
            assert capture_person_masks(phone_tab).sum() < initial_masks.sum()
            phone_tab.tap("#reset-view-button")
            assert (capture_person_masks(phone_tab) == initial_masks).all()

            phone_tab.fill("#prompt-input", "unknown <b>")
            phone_tab.tap("#submit-button")
            desktop_tab.goto(server.url)
            desktop_tab.get_by_label("Mode").select_option("apart")
            expect(phone_tab.get_by_label("Mode")).to_have_value("apart")
            expect(phone_tab.locator("#mode-description")).to_have_text("They part.")
            expect(desktop_tab.locator("#stream-status")).to_have_text("does not know unknown <b>")

            desktop_tab.click("#record-button")
            expect(desktop_tab.locator("#record-button")).to_have_text("Stop")
            server.publish_block(make_waving_motion(frame_count=6, caption="recorded"), "apart")
            desktop_tab.click("#record-button")
            expect(desktop_tab.locator("#record-button")).to_have_text("Record")
            server.publish_block(make_waving_motion(frame_count=3, caption="omitted"), "apart")
            desktop_tab.select_option("#format-select", "bvh")
            with desktop_tab.expect_download() as download:
                desktop_tab.click("#download-button")
            shutil.unpack_archive(download.value.path(), tmp_path, "zip")
            assert load(tmp_path / "take_a.bvh", tmp_path / "take_b.bvh").joints.shape[:2] == (2, 9)
            desktop_tab.close()
        expect(phone_tab.locator("#stream-status")).to_contain_text("has stopped")
        with start_live_server("second", distance=1, port=server.server_port) as server:
            phone_tab.fill("#prompt-input", "unknown again")
            phone_tab.tap("#submit-button")
            expect(phone_tab.locator("#stream-status")).to_have_text("does not know unknown again")
            expect(phone_tab.locator("#caption")).to_have_text("second")
            server.publish_block(make_waving_motion(frame_count=3, caption="third"), "together")
            expect(phone_tab.locator("#caption")).to_have_text("third")
    assert errors == []


def test_recorder_bounds_recent_frames_and_recordings():
    recorder = TakeRecorder()
    block = make_waving_motion(frame_count=10, fps=1)
    for _ in range(10):
        recorder.add_block(block)
    assert recorder.build_take().seconds == 30
    recorder.set_recording(True)
    for _ in range(70):
        recorder.add_block(block)
    assert (recorder.build_take().seconds, recorder.is_recording) == (600, False)

"""Tests of the distributions, and of the README's commands and examples against wheels outside the checkout."""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import PathDistribution, version
from pathlib import Path
from urllib.request import urlopen

import pytest
from markdown_it import MarkdownIt

import hhi_core

ROOT = Path(__file__).parents[2]
PACKAGE_DIRECTORIES = {
    **{name: ROOT / "packages" / name for name in ("hhi-core", "dhvae", "intercmdm", "interact-hoi")},
    "interact-hoi-starter": ROOT / "packages/interact-hoi/starter",
}
REQUIRED_PACKAGES = {
    "hhi": [],
    "dhvae": ["dhvae"],
    "intercmdm": ["intercmdm"],
    "interact-hoi": ["interact-hoi", "interact-hoi-starter"],
    "benchmarks/interhuman.py": ["dhvae", "intercmdm"],
}
README_CODE_BLOCKS = [
    token for token in MarkdownIt().parse((ROOT / "README.md").read_text("utf-8")) if token.type == "fence"
]
PYTHON_EXAMPLES = [block.content for block in README_CODE_BLOCKS if block.info == "python"]
SHELL_LINES = [line for block in README_CODE_BLOCKS if block.info != "python" for line in block.content.splitlines()]
COMMANDS = [shlex.split(line, comments=True) for line in SHELL_LINES]
INSTALL_COMMANDS = [arguments for arguments in COMMANDS if "install" in arguments]
# The pytest command is excluded, because it would run this test recursively.
USAGE_COMMANDS = [arguments for arguments in COMMANDS if arguments not in [*INSTALL_COMMANDS, ["uv", "run", "pytest"]]]


def find_archive(dist_directory, name, suffix):
    (path,) = dist_directory.glob(f"{name.replace('-', '_')}-*{suffix}")
    return path


@dataclass(frozen=True)
class UserEnvironment:
    """A working directory and an active virtual environment outside the checkout."""

    directory: Path
    variables: dict[str, str]
    dist_directory: Path

    def run_command(self, *arguments):
        process = subprocess.run(arguments, cwd=self.directory, env=self.variables, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout

    def uninstall_packages(self):
        self.run_command("uv", "pip", "uninstall", *PACKAGE_DIRECTORIES)

    def install_only_packages(self, *names):
        self.uninstall_packages()
        self.run_command(
            "uv", "pip", "install", *(find_archive(self.dist_directory, name, ".whl") for name in ("hhi-core", *names))
        )


@pytest.fixture(scope="module")
def dist_directory(tmp_path_factory):
    """Return a directory with every source distribution, and the wheel that uv builds from each."""
    directory = tmp_path_factory.mktemp("dist")
    subprocess.run(["uv", "build", "-q", "--all-packages", "--out-dir", directory], cwd=ROOT, check=True)
    return directory


@cache
def create_environment(python, name):
    """Create an environment with pip and the locked runtime wheels. It persists, so that its bytecode is reused."""
    directory = ROOT / name
    subprocess.run(["uv", "venv", "-q", "--seed", "--allow-existing", "--python", python, directory], check=True)
    sync_command = [
        "uv",
        "sync",
        "-q",
        "--frozen",
        "--no-dev",
        "--no-install-workspace",
        "--no-build",
        "--python",
        python,
    ]
    subprocess.run(sync_command, cwd=ROOT, env=os.environ | {"UV_PROJECT_ENVIRONMENT": str(directory)}, check=True)
    return directory


def create_user_environment(environment, dist_directory, directory):
    # Outside a project, `uv run` uses the active environment. Offline, it can use only the installed packages.
    variables = {"VIRTUAL_ENV": str(environment), "UV_OFFLINE": "1", "BROWSER": "true", "TMPDIR": str(directory)}
    other_search_paths = [entry for entry in os.get_exec_path() if Path(entry) != Path(sysconfig.get_path("scripts"))]
    return UserEnvironment(
        directory,
        os.environ | variables | {"PATH": os.pathsep.join([f"{environment}/bin", *other_search_paths])},
        dist_directory,
    )


@pytest.fixture
def user_environment(dist_directory, tmp_path, clip_directory, make_pair):
    """Return a user environment whose directory has the input files that the README's commands assume."""
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    (tmp_path / "my_clips").symlink_to(clip_directory)
    for index, name in enumerate(["a.bvh", "b.bvh"]):
        make_pair().select(index).save(tmp_path / name)
    return create_user_environment(create_environment(sys.executable, ".venv-wheels"), dist_directory, tmp_path)


@pytest.mark.parametrize(
    "python", [sys.executable, pytest.param("3.15", marks=pytest.mark.python315)], ids=["own", "3.15"]
)
@pytest.mark.parametrize(
    "platform",
    ["x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "x86_64-pc-windows-msvc", "aarch64-apple-darwin"],
)
def test_first_readme_command_needs_no_compiler(tmp_path, python, platform):
    sync_command = ["uv", "sync", "--frozen", "--dry-run", "--no-install-workspace", "--no-build"]
    sync_command += ["--python-platform", platform]
    variables = {"UV_PROJECT_ENVIRONMENT": str(tmp_path / "environment"), "MACOSX_DEPLOYMENT_TARGET": "14.0"}
    process = subprocess.run(
        [*sync_command, "--python", python], cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert process.returncode == 0 and "+ torch==" in process.stderr, process.stderr


@pytest.mark.python315
def test_every_model_samples_on_python_315(dist_directory, tmp_path, dataset_writers, make_pair):
    user_environment = create_user_environment(
        create_environment("3.15", ".venv-wheels-3.15"), dist_directory, tmp_path
    )
    user_environment.install_only_packages(*PACKAGE_DIRECTORIES.keys() - {"hhi-core"})
    user_environment.run_command("uv", "pip", "check")
    # One process runs the three commands, so that torch is imported once.
    code = """
import sys, dhvae.cli, intercmdm.cli, interact_hoi.cli
assert sys.version_info[:2] == (3, 15)
handshake = ["two people shake hands"]
lift = ["lift the box", "--object", "box"]
for cli, arguments in [(dhvae.cli, handshake), (intercmdm.cli, handshake), (interact_hoi.cli, lift)]:
    sys.argv[1:] = ["sample", *arguments, "--seconds", "1", "-o", f"{cli.__package__}.glb"]
    cli.main()
"""
    assert [
        hhi_core.load(tmp_path / name).num_frames for name in user_environment.run_command("python", "-c", code).split()
    ] == [30] * 3
    data_directory = dataset_writers["interx"](tmp_path / "Inter-X", [make_pair(seed) for seed in range(6)])
    process = subprocess.run(
        ["hhi", "check", data_directory], env=user_environment.variables, capture_output=True, text=True
    )
    assert process.returncode == 1 and process.stderr.count("\n") == 1 and "hhi-core[interx]" in process.stderr


@pytest.mark.parametrize("name", PACKAGE_DIRECTORIES)
def test_distribution_contains_exactly_sources_and_licence_files(dist_directory, name):
    source_directory = PACKAGE_DIRECTORIES[name] / "src"
    module = name.replace("-", "_")
    source_paths = [path for path in source_directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    source_names = {path.relative_to(source_directory).as_posix() for path in source_paths}
    dist_info_prefix = f"{module}-{version('hhi-core')}.dist-info/"
    with zipfile.ZipFile(find_archive(dist_directory, name, ".whl")) as wheel:
        wheel_members = set(wheel.namelist())
        distribution = PathDistribution(zipfile.Path(wheel, dist_info_prefix))
        requirements = distribution.requires or []
        licence = distribution.read_text("licenses/LICENSE")
    with tarfile.open(find_archive(dist_directory, name, ".tar.gz")) as sdist:
        sdist_members = {member.split("/", 1)[1] for member in sdist.getnames()}

    assert {member for member in wheel_members if not member.startswith(dist_info_prefix)} == source_names
    assert {f"{module}/py.typed", f"{dist_info_prefix}licenses/NOTICE.md"} <= wheel_members
    metadata_files = {"LICENSE", "NOTICE.md", "README.md", "pyproject.toml", "PKG-INFO", ".gitignore"}
    assert sdist_members - metadata_files == {f"src/{source_name}" for source_name in source_names}
    assert any(source_name.endswith(".safetensors") for source_name in source_names) == (name != "interact-hoi")
    assert "CC BY-NC-SA 4.0" in licence if name.endswith("starter") else licence == (ROOT / "LICENSE").read_text()
    workspace_requirements = [
        requirement.split(";")[0] for requirement in requirements if requirement.startswith(tuple(PACKAGE_DIRECTORIES))
    ]
    assert all(requirement.endswith(f"=={version('hhi-core')}") for requirement in workspace_requirements)


def test_citation_version_matches_package():
    assert f"\nversion: {version('hhi-core')}\n" in (ROOT / "CITATION.cff").read_text()


def test_metrics_work_with_only_core_installed(user_environment):
    user_environment.install_only_packages()
    code = "from hhi_core import metrics; print(metrics.matching_distance([[0, 0]], [[3, 4]]), metrics.__file__)"
    distance, module_path = user_environment.run_command("python", "-c", code).split(maxsplit=1)
    assert float(distance) == 5 and module_path.startswith(user_environment.variables["VIRTUAL_ENV"])


def read_served_page(user_environment, arguments, path):
    with subprocess.Popen(
        arguments, cwd=user_environment.directory, env=user_environment.variables, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            with urlopen(f"{process.stdout.readline().strip().rstrip('/')}/{path}", timeout=60) as response:
                return response.read().decode()
        finally:
            process.terminate()


@pytest.mark.parametrize("arguments", USAGE_COMMANDS, ids=lambda arguments: " ".join(arguments[2:4]))
def test_readme_command_runs_with_only_required_wheels(user_environment, arguments):
    user_environment.install_only_packages(*(["dhvae"] if "studio" in arguments else REQUIRED_PACKAGES[arguments[2]]))
    if "studio" in arguments:
        assert "three.js authors" in read_served_page(user_environment, arguments, "")
        return
    if "stream" in arguments:
        assert json.loads(read_served_page(user_environment, arguments, "blocks/1"))["sequenceNumber"] >= 1
        return
    stdout = user_environment.run_command(*arguments)
    if arguments[2].startswith("benchmarks/"):
        assert re.search(r"^\| DHVAE \(starter\) +\| measured", stdout, re.MULTILINE), stdout
        return
    output_path = user_environment.directory / stdout.splitlines()[-1]
    if output_path.suffix == ".html":
        assert "three.js authors" in output_path.read_text("utf-8")
    elif output_path.suffix:
        assert hhi_core.load(output_path).num_frames >= 24
    else:
        assert (output_path / "model.safetensors").is_file()


@pytest.mark.parametrize("code", PYTHON_EXAMPLES, ids=range(len(PYTHON_EXAMPLES)))
def test_readme_example_prints_documented_output(user_environment, code):
    user_environment.install_only_packages("dhvae")
    assert user_environment.run_command("python", "-c", code).splitlines() == re.findall(r"print\(.*# (.*):", code)


@pytest.mark.parametrize(
    "arguments", INSTALL_COMMANDS, ids=lambda arguments: f"{arguments[0]} {Path(arguments[-1]).name}"
)
def test_readme_install_command_lists_all_workspace_dependencies(user_environment, arguments):
    user_environment.uninstall_packages()
    # With --no-deps, `uv pip check` fails if the command omits one of this project's packages.
    replace(user_environment, directory=ROOT).run_command(*arguments, "--no-deps")
    user_environment.run_command("uv", "pip", "check")
    (program,) = REQUIRED_PACKAGES.keys() & {Path(word).name for word in arguments}
    assert user_environment.run_command(program, "--version") == f"{program} {version(program)}\n"

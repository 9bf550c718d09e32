"""Checks the commands that need an install, Docker or a cluster against the real programs.

These blocks cannot run here. So each command's options, files, targets, extras, services and
variables are looked up in the program, the Makefile, pyproject.toml or the compose files.
"""

import itertools
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer
from doc_pages import PAGES, ROOT, blocks, blocks_with_languages, prose
from postgres import need
from stack import PATH, compose_config, make_secrets

from rungway.cli.main import app
from rungway.common.settings import read_settings
from rungway.spec.document import read_document
from rungway.spec.experiment import parse_spec

CLI = typer.main.get_command(app)
MAKEFILE = (ROOT / "Makefile").read_text()
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def commands(script):
    """Split a script into commands, each a list of words."""
    lines = [shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines()]
    return [command for line in lines for command in split_at_and(line)]


def split_at_and(words):
    return [list(group) for is_and, group in itertools.groupby(words, "&&".__eq__) if not is_and]


def flags(words):
    return {word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)}


def subcommand(words):
    """Return the `rungway` command that these words name, and the words after its name."""
    command = CLI
    while hasattr(command, "commands") and words and not words[0].startswith("-"):
        assert words[0] in command.commands, f"rungway has no command {words[0]}"
        command, words = command.commands[words[0]], words[1:]
    return command, words


def options(command):
    return {name for param in command.params for name in param.opts if name.startswith("-")}


def check_rungway(words):
    """Parse a command line without running it, and validate any example that it names."""
    assert words[0] == "rungway"
    command, arguments = subcommand(words[1:])
    command.make_context(command.name, list(arguments))
    for word in arguments:
        if word.startswith("examples/"):
            parse_spec(read_document((ROOT / word).read_bytes()))


def check_make(words):
    assert words[0] == "make"
    for word in words[1:]:
        name, is_variable, _ = word.partition("=")
        wanted = rf"\$\({name}\)" if is_variable else rf"^{re.escape(name)}:"
        assert word.startswith("-") or re.search(wanted, MAKEFILE, re.M), f"make {word}"


def check_install(script):
    clone, install = commands(script)
    assert clone[:3] == ["git", "clone", "URL"] and install[:2] == ["pip", "install"]
    folder, extras = re.fullmatch(r"\./(.+)\[(.+)\]", install[2]).groups()
    assert clone[3:] == [folder] and set(extras.split(",")) <= EXTRAS.keys()


class RecordingEnvironment(dict):
    """Remembers which variables were read."""

    def __init__(self, variables):
        super().__init__(variables)
        self.read = set()

    def get(self, name, default=None):
        self.read.add(name)
        return super().get(name, default)


def settings_from(variables):
    """Return the settings that these variables give. Rungway must read every one of them."""
    environment = RecordingEnvironment(variables)
    settings = read_settings(environment)
    assert variables.keys() <= environment.read
    return settings


def exported(script, folder):
    """Run a script's `export` lines, and return the variables that they set."""
    lines = "\n".join(line for line in script.splitlines() if line.startswith("export "))
    command = ["bash", "-e", "-c", f"{lines}\nenv -u PWD -u SHLVL -u _ -u PATH"]
    printed = subprocess.check_output(command, cwd=folder, env={"PATH": PATH}, text=True)
    return dict(line.split("=", 1) for line in printed.splitlines())


def check_help(command, words, folder):
    """Check that a Docker command exists, and that its help lists these words' options."""
    # Docker's client looks for a daemon even for --help, so it is pointed at an unused path.
    env = {"PATH": PATH, "HOME": str(folder), "DOCKER_HOST": f"unix://{folder}/none"}
    text = subprocess.check_output([*command, "--help"], env=env, text=True)
    assert re.search(rf"^Usage: .*\b{' '.join(command[1:])}\b", text, re.M), text
    assert flags(words) <= flags(re.split(r"[\s,]+", text)), words


def check_compose(words, secrets):
    assert words[:2] == ["docker", "compose"]
    words, files = words[2:], []
    while words[0] == "-f":
        files, words = [*files, words[1]], words[2:]
    assert files[:1] in ([], ["docker-compose.yml"])
    services = compose_config(secrets, *files[1:])["services"]
    action, *words = words
    if "rungway" in words:
        check_rungway(words[words.index("rungway") :])
        words = words[: words.index("rungway")]
    check_help(["docker-compose", action], words, secrets.parent)
    named = {word.partition(":")[0] for word in words if word[0].isalpha()}
    assert named <= services.keys()


@pytest.fixture
def secrets(tmp_path):
    need(shutil.which("docker-compose", path=PATH), "docker-compose (`make tools`)")
    return make_secrets(tmp_path)


def test_the_readme_starts_with_real_targets():
    demo, test = commands(blocks("../README")[0])
    check_make(demo)
    check_make(test)
    recipe = re.search(rf"^{demo[1]}:.*\n\t\$\(BIN\)/(.*)", MAKEFILE, re.M)[1]
    check_rungway(shlex.split(recipe))


def test_installing():
    (install,) = blocks("reference/running")
    assert blocks("../README")[1] == install
    check_install(install)


def test_deploying_with_compose(secrets):
    start, gpu, swarm, worker, _ = blocks("guides/deployment")
    make, up, _, run = commands(start)
    assert make == ["make", secrets.name]  # The fixture has run it.
    check_rungway(run)
    for command in [up, *commands(gpu), *commands(worker)]:
        check_compose(command, secrets)

    service = compose_config(secrets)["services"]["service"]
    (port,) = service["ports"]
    settings = settings_from(exported(start, secrets.parent))
    assert settings.url == f"http://{port['host_ip']}:{port['published']}"
    assert settings.token == service["environment"]["RUNGWAY_TOKEN"]

    _, create, override = commands(swarm)
    assert override[0] == "echo" and override[2:] == [">", "docker-compose.override.yml"]
    (file := secrets.parent / override[3]).write_text(override[1])
    network = compose_config(secrets, file)["networks"]["default"]
    assert network["external"] and network["name"] == create[-1]


@pytest.mark.skipif(not shutil.which("docker", path=PATH), reason="needs Docker's client")
def test_making_the_overlay_network(tmp_path):
    for words in commands(blocks("guides/deployment")[2])[:2]:
        check_help(words[:3], words[3:], tmp_path)


def test_deploying_on_a_ray_cluster(tmp_path):
    script = blocks("guides/deployment")[-1]
    settings = settings_from(exported(script, tmp_path))
    assert settings.ray_address and settings.joins_ray and settings.token
    assert settings.database_url.startswith("postgresql://")
    (serve,) = [words for words in commands(script) if words[0] != "export"]
    check_rungway(serve)
    port = next(param.default for param in CLI.commands[serve[1]].params if param.name == "port")
    assert settings.advertise_url.endswith(f":{port}")


def test_backing_up_under_docker(secrets):
    _, under_docker = blocks("guides/operations")
    backup, copy, _, restore = steps = commands(under_docker)
    for words in steps:
        check_compose(words, secrets)
    # Each step must find the backup where the step before left it.
    outside, inside, _ = restore[restore.index("--volume") + 1].split(":")
    assert copy[3] == f"{backup[3]}:{backup[-1]}" and restore[-1] == inside
    assert Path(outside) == Path(copy[4], Path(backup[-1]).name)


def test_setting_prices(tmp_path):
    settings = settings_from(exported(blocks("guides/accounting")[0], tmp_path))
    assert settings.prices == {"cpu": 0.04, "gpu": 1.5, "h100": 4}


def test_running_the_doctor():
    (script,) = blocks("guides/doctor")  # tests/system/test_doctor.py runs it, with no service.
    check_rungway(*commands(script))


def test_the_design_pages_give_real_commands():
    pages = [page for page in PAGES if page.startswith("design/")]
    scripts = [text for page in pages for kind, text in blocks_with_languages(page) if kind == "sh"]
    for words in commands("\n".join(scripts)):
        if words[0] == "make":
            check_make(words)
        elif words[0] == "rungway":
            check_rungway(words)
        elif words[0] != "source":
            assert Path(sys.executable).with_name(Path(words[0]).name).exists(), words
            paths = [word.partition("::")[0] for word in words[1:] if "/" in word]
            assert all((ROOT / path).exists() for path in paths), words


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_within_sentences_exist(page):
    for quoted in re.findall(r"`([^`]+)`", prose(PAGES[page])):
        program, *words = quoted.split() or [""]
        if program == "make":
            check_make(shlex.split(quoted))
        elif program == "rungway":
            command, words = subcommand(words)
            assert flags(words) <= options(command) | {"--help"}, quoted


def test_the_reference_lists_every_command_and_option():
    text = prose(PAGES["reference/running"]).split("## Commands\n")[1].split("\n## ")[0]
    listed = {}
    for cell in re.findall(r"^\| (`.*?`) \|", text, re.M):
        for usage in re.findall(r"`([^`]+)`", cell):
            command, words = subcommand(re.split(r"[\s\[\]]+", usage))
            listed.setdefault(command, set()).update(flags(words))
    real = [*CLI.commands.values(), *CLI.commands["token"].commands.values()]
    assert listed.keys() == {c for c in real if not hasattr(c, "commands") and not c.hidden}
    for command, names in listed.items():
        assert names <= options(command), command.name
        for param in command.params:
            is_public_option = param.param_type_name == "option" and not param.hidden
            assert not is_public_option or names & set(param.opts), (command.name, param.opts)


def test_the_reference_lists_every_setting_and_extra():
    text = prose(PAGES["reference/running"])
    read_settings(environment := RecordingEnvironment({}))
    assert set(re.findall(r"^\| `([A-Z_]+)`", text, re.M)) == environment.read
    cells = re.findall(r"^\| (`.*?`) \|", text.split("## Commands\n")[0], re.M)
    assert set(re.findall(r"\w+", " ".join(cells))) == EXTRAS.keys() - {"dev", "bench"}

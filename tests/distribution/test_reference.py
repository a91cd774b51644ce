"""The manual's reference pages have every suite, setting, key, flag, signature and stored field."""

import dataclasses
import inspect
import re
from functools import reduce
from importlib import import_module
from pkgutil import iter_modules, resolve_name

import pytest
import yaml

import pytest_trtllm
from pytest_trtllm import cli
from pytest_trtllm.core import statistics
from pytest_trtllm.core.errors import TrtllmError
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.core.spec import LoraSlots
from pytest_trtllm.core.statistics.record import Record
from pytest_trtllm.core.verdict import Result
from pytest_trtllm.formats import config, specs
from pytest_trtllm.plugin import MARKERS, fixtures, options
from pytest_trtllm.report.results import NON_FAILING_STATUSES, RunResults
from pytest_trtllm.report.upgrade import FORMAT
from pytest_trtllm.tasks import suites
from pytest_trtllm.tasks.sampler.task import PARTS as SAMPLER_PARTS
from pytest_trtllm.tasks.text.task import PARTS as TEXT_PARTS
from tests.support.models import ROOT

BUNDLED_SUITES = [name for name in suites.SUITES if name not in suites.INSTALLED]
# Users describe an engine with the first, receive the next, and give the last two any keywords.
WITHOUT_SIGNATURE = {"LLMSpec", "RequestOutput", "KvCacheConfig", "CudaGraphConfig"}
WITH_TABLE = ("SamplingConfig", "OutputConfig", "Request")


def page(name):
    return (ROOT / f"docs/{name}.md").read_text(encoding="utf-8")


def section(name, title):
    """Return a page's text under a heading, with its subsections."""
    match = re.search(rf"^(#+) {re.escape(title)}\n", page(name), re.M)
    assert match, f"docs/{name}.md needs the heading {title}"
    return re.split(rf"^#{{1,{len(match[1])}}} ", page(name)[match.end() :], flags=re.M)[0]


def rows(text):
    """Return the second cell of each table row, by each name that its first cell has in code."""
    return {
        name: second_cell
        for first_cell, second_cell in re.findall(r"^\| (`.*?) \| (.*?) \|", text, re.M)
        for name in re.findall("`(.*?)`", first_cell)
    }


def stated_defaults(text):
    """Return the default that each row states as a value, or None where it is in words."""
    return {
        name: yaml.safe_load(cell[1:-1]) if re.fullmatch("`[^`]*`", cell) else None
        for name, cell in rows(text).items()
    }


def real_defaults(function):
    """Return each parameter's default, or None where it has none or one that is empty."""
    defaults = {}
    for name, parameter in inspect.signature(function).parameters.items():
        default = parameter.default
        if isinstance(default, tuple):
            default = list(default)
        is_value = isinstance(default, int | float | str | list) and default not in ("", [])
        defaults[name] = default if is_value else None
    return defaults


def signature(name):
    """Return a public function's signature as the manual prints it, without annotations."""
    function = reduce(getattr, name.split("."), pytest_trtllm)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return name + re.sub(r"<factory>|FrozenMap\(.*?\)", "...", str(inspect.Signature(parameters)))


def field_names(record_type):
    return {field.name for field in dataclasses.fields(record_type)}


def subclasses(base):
    return [each for child in base.__subclasses__() for each in (child, *subclasses(child))]


@pytest.mark.parametrize("suite", BUNDLED_SUITES)
def test_a_suites_settings_and_defaults_are_those_of_the_code(suite):
    defaults = real_defaults(resolve_name(suites.SUITES[suite]))
    settings = {name: defaults[name] for name in suites.settings_of(suite)}
    assert stated_defaults(section("suites", f"`{suite}`")) == settings
    assert f"[`{suite}`](#{suite})" in page("suites").partition("\n## ")[0]


def test_the_keys_of_a_row_and_their_defaults_are_those_of_the_code():
    defaults = real_defaults(pytest_trtllm.LLMSpec)
    keys = {name: defaults.get(name) for name in (*specs.FIELDS, *config._ROW_FIELDS)}
    assert stated_defaults(section("configuration", "Keys of a row")) == keys


def test_the_keys_of_lora_and_their_defaults_are_those_of_the_code():
    table = page("workloads").partition("| Key of `lora` |")[2]
    assert stated_defaults(table) == real_defaults(LoraSlots)


@pytest.mark.parametrize("parts", [TEXT_PARTS, SAMPLER_PARTS], ids=["text", "sampler"])
def test_every_part_that_can_be_left_out_is_listed(parts):
    assert set(parts) <= set(rows(section("workloads", "text and sampler")))


def test_the_flags_and_their_defaults_are_those_of_the_code():
    defaults = real_defaults(Settings)
    flags = {
        f"{options.flag(name)} {option.metavar or ''}".strip(): defaults.get(name) or None
        for name, option in options.OPTIONS.items()
    }
    assert stated_defaults(section("configuration", "Flags")) == flags


@pytest.mark.parametrize("command", [name for name in cli.COMMANDS if name != "run"])
def test_a_commands_flags_are_those_of_its_help(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    usage = capsys.readouterr().out.partition("\n\n")[0]
    listed_flags = {flag.split()[0] for flag in rows(section("commands", f"`{command}`"))}
    assert listed_flags == set(re.findall("--[a-z-]+", usage))


def test_the_fixtures_and_markers_are_those_of_the_code():
    public_fixtures = {name for name in vars(fixtures) if name.startswith("llm")}
    assert set(rows(section("python", "Fixtures"))) == public_fixtures
    listed_markers = {marker.partition("(")[0] for marker in rows(section("python", "Markers"))}
    assert listed_markers == {re.match(r"\w+", marker)[0] for marker in MARKERS}


@pytest.mark.parametrize("name", pytest_trtllm.__all__)
def test_a_public_name_has_its_signature_or_its_table(name):
    value = getattr(pytest_trtllm, name)
    if name in WITH_TABLE:
        assert stated_defaults(section("python", f"`{name}`")) == real_defaults(value)
    elif name == "GenerationOutput":
        assert set(rows(section("python", f"`{name}`"))) == field_names(value)
    elif name in WITHOUT_SIGNATURE:
        assert f"`{name}`" in page("python")
    else:
        assert f"\n{name}(" in page("python"), f"add to docs/python.md: {signature(name)}"
    if hasattr(value, "from_file"):
        assert signature(f"{name}.from_file") in page("python")


def test_the_printed_signatures_are_those_of_the_code():
    printed = re.findall(r"^([\w.]+)(\(.*(?:\n    .*)*)", page("python"), re.M)
    assert printed
    for name, parameters in printed:
        assert name + " ".join(parameters.split()) == signature(name)


def test_the_fields_of_results_json_are_those_of_the_code():
    run_fields = rows(section("results", "The run"))
    assert set(run_fields) == {"format", *field_names(RunResults)}
    assert f"which is {FORMAT}." in run_fields["format"]
    assert set(rows(section("results", "A result"))) == field_names(Result)


def test_the_statuses_are_those_of_the_code():
    failing = ["failed", *(error.status for error in TrtllmError.__subclasses__())]
    statuses = dict.fromkeys(failing, "yes") | dict.fromkeys(NON_FAILING_STATUSES, "no")
    assert rows(section("results", "Statuses")) == statuses


def test_the_listed_statistics_are_stored():
    for module in iter_modules(statistics.__path__):
        import_module(f"{statistics.__name__}.{module.name}")
    stored_keys = {name for record in subclasses(Record) for name in field_names(record)}
    assert set(rows(section("results", "Data"))) - stored_keys == set()

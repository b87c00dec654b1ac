import json
import random
from pathlib import Path

import pytest
import yaml

from structlit.cli.config_file import dump, parse, read_config
from structlit.errors import ConfigurationError
from structlit.storage import Location

TEXT = "# réglages\nmodel:\n  lr: 1e-3\n  name: café 🙂\n  sizes: [1, 2]\n"
VALUES = {"model": {"lr": 0.001, "name": "café 🙂", "sizes": [1, 2]}}


def read(data, name="run.yaml"):
    Path(name).write_bytes(data)
    return read_config(Location.of(name))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline):
    forms = {
        "run.yaml": TEXT,
        "bare.yml": f"---\n{TEXT.rstrip()}  ",
        "escaped.json": json.dumps(VALUES, indent="\t").replace("0.001", "1e-3"),
        "RUN.JSON": json.dumps(VALUES, indent=2, ensure_ascii=False),
        "json.yaml": json.dumps(VALUES, indent=2, ensure_ascii=False),
    }
    for name, text in forms.items():
        assert read(text.replace("\n", newline).encode(encoding), name) == VALUES


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("3E+4", 30000.0),
        ("1.e-2", 0.01),
        ("-.5", -0.5),
        ("010", 10),
        ("089", 89),
        ("10_000", 10000),
        ("1:00:00:00", "1:00:00:00"),
        ("2024-01-31", "2024-01-31"),
        ("'1e-3'", "1e-3"),
        ("yes", True),
        ("", None),
        ("=", "="),
    ],
)
def test_scalars_mean_what_people_mean(text, value):
    found = parse(f"key: {text}", "")["key"]
    assert (found, type(found)) == (value, type(value))


def test_anchors_and_merges_work_and_share_nothing():
    config = parse("a: &a {x: [1], y: 2}\nb: {<<: *a, y: 3}\n", "")
    assert config == {"a": {"x": [1], "y": 2}, "b": {"x": [1], "y": 3}}
    assert config["a"]["x"] is not config["b"]["x"]


def bomb(line):
    return "k0: &k0 {a: 1}\n" + "".join(f"k{n}: &k{n} {line % ', '.join([f'*k{n - 1}'] * 9)}\n" for n in range(1, 30))


REFUSED = {
    "twice.yaml": ("engine:\n  max_epochs: 1\n  max_epochs: 2\n", "'max_epochs' is given twice, on lines 2 and 3"),
    "twice.json": ('{"engine": {"seed": 1, "seed": 2}}', "'seed' is given twice"),
    "aliases.yaml": (bomb("[%s]"), "more than 50,000 values"),
    "merges.yaml": (bomb("{<<: [%s]}"), "more than 50,000 values"),
    "cycle.yaml": ("a: &a [*a]", "alias refers to a value that holds it"),
    "flow.yaml": ("[" * 500_000, "more than 50 levels"),
    "block.yaml": ("- " * 100_000, "more than 50 levels"),
    "chain.yaml": (
        "k0: &k0 [1]\n" + "".join(f"k{n}: &k{n} [*k{n - 1}]\n" for n in range(1, 99)),
        "more than 50 levels",
    ),
    "deep.json": ("[" * 500_000, "more than 50 levels"),
    "large.yaml": ("#" * (2**20 + 1), "larger than 1 MiB"),
    "digits.yaml": ("a: " + "9" * 100_000 + "x: y", "line 1"),
    "code.yaml": ("a: !!python/object/apply:os.getcwd []", "line 1, column 4"),
    "tag.yaml": ("a: !!float many", "many"),
    "tabs.yaml": ("engine:\n\tseed: 1\n", "spaces, not tabs"),
    "windows.yaml": ('a: "C:\\Users"', "single quotes"),
    "comma.json": ('{"a": 1,}', "trailing commas"),
    "pasted.yaml": ("a: 1\nb:\xa02\nc: 3\n", "line 2 has a no-break space"),
    "fenced.yaml": ("```yaml\na: 1\n```\n", "backticks"),
    "fenced.json": ("```json\n{}\n```\n", "found '`'"),
    "empty.json": ("", "found the end"),
    "two.yaml": ("a: 1\n---\na: 2\n", "single document"),
    "empty.yaml": ("# nothing\n", "is empty"),
    "list.yaml": ("- 1\n", "holds a list"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_gets_one_line_that_names_the_cause(name):
    text, cause = REFUSED[name]
    with pytest.raises(ConfigurationError, match=cause) as caught:
        read(text.encode(), name)
    assert name in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["run.yaml", "run.json"])
def test_a_legacy_encoding_is_refused_and_not_guessed(name):
    with pytest.raises(ConfigurationError, match="Save it as UTF-8"):
        read('{"name": "café"}'.encode("cp1252"), name)


def test_what_is_dumped_reads_back_the_same():
    draw = random.Random(0)
    texts = ["".join(draw.choices("0189e.-+_:~ #éno\n", k=draw.randint(0, 4))) for _ in range(2000)]
    config = {"texts": [*texts, "1e-3", "089", "no", "<<"], "numbers": [1e-8, 1e22, 3.0, float("inf"), 10, None, True]}
    assert parse(dump(config), "") == config == yaml.safe_load(dump(config))

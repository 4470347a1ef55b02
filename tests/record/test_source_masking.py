"""A kept file loses its secrets and nothing else."""

import pytest
import yaml

from explog.logging_core import masking
from explog.logging_core.masking import mask_source


@pytest.fixture(autouse=True)
def _nothing_known(monkeypatch):
    monkeypatch.setattr(masking, "known", set())


@pytest.mark.parametrize(
    "line",
    [
        'API_KEY = "DUMMY"',
        "password: str | None = r'DUMMY'",
        'connect(user="me", password="DUMMY", port=1)',
        'os.environ["HF_TOKEN"] = "DUMMY"',
        'os.getenv("WANDB_API_KEY", "DUMMY")',
        'config = {"client_secret": "DUMMY", "lr": 1}',
        'parser.add_argument("--api-key", type=str, default="DUMMY")',
        'API_KEYS = ["DUMMY", "DUMMY"]',
        'private_key = """DUMMY"""',
        'wandb.login(key="DUMMY0123456789")',
        'engine = make("postgres://u:DUMMY@db/x")',
        '# api_key = "DUMMY"',
    ],
)
def test_a_secret_in_python_is_masked_and_its_line_named(line):
    expected = line.replace("u:DUMMY", "***").replace("DUMMY0123456789", "***")
    expected = expected.replace("DUMMY", "***")
    assert mask_source(f"é = 1\n{line}\n", "python") == (f"é = 1\n{expected}\n", [2])


@pytest.mark.parametrize(
    "line",
    [
        "token = tokens[i]; sorted(x, key=len); login(password=password)",
        'key = "layer1.0.conv1.weight"; pad_token = "[PAD]"; token = "<eos>"',
        'api_key = os.environ["API_KEY"]',
        'names = ["password", "user"]',
        'if password == "": pass',
        'url = f"postgres://{user}:{password}@db"',
    ],
)
def test_python_without_a_secret_is_unchanged(line):
    assert mask_source(line, "python") == (line, [])


def test_a_known_secret_goes_wherever_it_is_text():
    masking.mask_args({"password": "default", "pin_secret": "DUMMY123"})
    source = 'f("--a", default="default")  # DUMMY123'
    assert mask_source(source, "python")[0] == 'f("--a", default="***")  # ***'


def test_a_password_that_is_a_word_leaves_longer_words_and_code_alone():
    masking.mask_args({"passwords": ["Trainer", "correcthorsebattery"]})
    source = 'Trainer("Trainer", "TrainerState", "a\\ncorrecthorsebattery")'
    assert mask_source(source, "python")[0] == 'Trainer("***", "TrainerState", "a\\n***")'


def test_masked_yaml_still_loads_with_its_other_values():
    masking.mask_args({"api_key": "${oc.env:KEY}"})
    source = """
db:
  password: DUMMY words  # old
  port: 1
api_key: ${oc.env:KEY}
use_auth_token: true
key: image
private_key: |
  DUMMY
  DUMMY
api_keys:
- DUMMY
credentials:
  pin: DUMMY
lr: 0.1
"""
    assert yaml.safe_load(mask_source(source, "config")[0]) == {
        "db": {"password": "***", "port": 1},
        "api_key": "${oc.env:KEY}",
        "use_auth_token": True,
        "key": "image",
        "private_key": "***",
        "api_keys": ["***"],
        "credentials": {"pin": "***"},
        "lr": 0.1,
    }


def test_a_known_secret_without_quotes_leaves_yaml_that_loads():
    masking.mask_args({"password": "DUMMY123"})
    masked = mask_source("password: DUMMY123\npin: DUMMY123\n", "config")[0]
    assert yaml.safe_load(masked) == {"password": "***", "pin": "***"}


def test_a_shell_script_and_a_private_key():
    source = "export HF_TOKEN=DUMMY; python t.py --api-key DUMMY --lr 1 # the password is long\n"
    source += "password = DUMMY\n"
    assert mask_source(source, "config")[0] == source.replace("DUMMY", '"***"')
    block = "-----BEGIN PRIVATE KEY-----{}-----END PRIVATE KEY-----"
    assert mask_source(block.format("\nDUMMY" * 4), "python")[0] == block.format("***")

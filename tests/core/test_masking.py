import sys

import pytest

import explog
from explog.logging_core import masking
from explog.logging_core.masking import mask_args, mask_command
from support import events
from support.trainer_logs import LOG, values, without_git  # noqa: F401

SECRETS = """--api-key api_key apiKey WANDB_API_KEY wandb.key hf_token HFToken --token auth_token
    password db_pass client_secret aws_secret_access_key aws_access_key_id credentials sentry_dsn
    slack_webhook_url api_keys api_key_2 authtoken private-key"""
HARMLESS = """--max-tokens tokenizer token_dim pad_token eos_token_id num_tokens keys key_dim monkey
    sort_key label_key cond_stage_key author forward_pass keypoints time_per_token secretary"""


@pytest.fixture(autouse=True)
def _nothing_known(monkeypatch):
    for name in ("known", "secret_options"):
        monkeypatch.setattr(masking, name, set())


def test_names_are_told_apart():
    given = {name: f"{n:02}a7f3c9e1b5d24f68" for n, name in enumerate(SECRETS.split())}
    assert set(mask_args(given).values()) == {"***"}
    given = dict.fromkeys(HARMLESS.split(), "cifar100")
    assert mask_args(given) == given


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", "DUMMY123"],
        ["--api-key=DUMMY123"],
        ["logger.api_key=DUMMY123"],
        ["-c", "python t.py --lr 1 --api-key DUMMY123 --seed 2"],
        ["-c", "A=1 API_KEY='DUMMY123' python t.py"],
        ["--config", '{"lr": 1, "api_key": "DUMMY123"}'],
        ["--url=https://example.org/a?b=1&token=DUMMY123&c=2"],
        ["--db", "postgres://DUMMY123:DUMMY123@example.org/runs"],
        ["-k", "DUMMY123", "--token", "DUMMY123"],
    ],
)
def test_only_the_secret_goes_from_a_command_or_a_list(words):
    masked = " ".join(words).replace("DUMMY123:", "").replace("DUMMY123", "***")
    assert " ".join(mask_command(words)) == masked
    assert " ".join(mask_args({"argv": words})["argv"]) == masked


@pytest.mark.parametrize(
    ("given", "masked"),
    [
        ("postgres://u:pa@ss@db/x", "postgres://***@db/x"),
        ("postgres://u:pa/ss@db/x", "postgres://***@db/x"),
        ("redis://:pass@db:6379/0", "redis://***@db:6379/0"),
        ("https://DUMMY0DUMMY0DUMMY0@example.org/r.git", "https://***@example.org/r.git"),
        ("glpat-" + "aB3" * 7, "***"),
        ("AKIA" + "A1" * 8, "***"),
        ("eyJhbGciOiJub25lIn0.eyJzdWIiOiJ4In0.c2ln", "***"),
        ("https://example.org/c?sv=1&sig=a%2Fb&se=2", "https://example.org/c?sv=1&sig=***&se=2"),
        ("https://example.org/c?X-Amz-Signature=ab1", "https://example.org/c?X-Amz-Signature=***"),
        (
            "https://discord.com/api/webhooks/12/" + "aB3" * 12,
            "https://discord.com/api/webhooks/***",
        ),
        ("X-Api-Key: DUMMY", "X-Api-Key: ***"),
        ("--header=Authorization: Basic DUMMY", "--header=Authorization: ***"),
        ("curl -H 'Cookie: a=1; b=2' -v", "curl -H 'Cookie: ***' -v"),
        ("db:\n  password: DUMMY\n  port: 1", "db:\n  password: ***\n  port: 1"),
    ],
)
def test_a_secret_is_known_by_its_shape(given, masked):
    assert mask_command([given]) == [masked]


@pytest.mark.parametrize(
    "text",
    [
        "http://localhost:8080/models/bert@v2",
        "ssh://git@example.org/r.git",
        "hf://datasets/squad@main",
        "--sig=0.1",
        "Name the secret: be brief",
    ],
)
def test_what_only_resembles_a_secret_stays(text):
    assert mask_command([text]) == [text]


@pytest.mark.parametrize(
    "line",
    [
        "api_key = {}",
        "db_password         : {}",
        "12:00 INFO comet_api_key: {}",
        "Namespace(lr=1, password='{}')",
        "│ api_key │ {} │",
        "api_key ........ {}",
        "Your API key is {}",
        "OPENAI_API_KEY_PROD={}",
        "SMTP_PASS={}",
        "wandb login {}",
    ],
)
def test_a_printed_secret_is_masked_and_remembered(line):
    assert masking.scrub(line.format("a7f3c9e1b5d24f68")) == line.format("***")
    assert masking.scrub("401 for a7f3c9e1b5d24f68") == "401 for ***"


@pytest.mark.parametrize(
    "line",
    [
        "time/token: 12.345ms, forward pass: 12.3456ms, loss_per_token=tensor(0.1234)",
        "Missing key: encoder.layer.0.attention.self.query.weight",
        "PWD=/scratch/job123456789012/x",
        "pad_token: <|endoftext|>, tokens: 1234567890123, hub_token=<HUB_TOKEN>",
        "--dataset_key imagenet1k --run_key 20240101T120000 --placeholder_token sks12345",
        "cookie: 95.2%",
    ],
)
def test_ordinary_values_beside_a_doubtful_name_stay(line):
    assert masking.scrub(line) == line
    assert mask_command(line.split()) == line.split()


def test_an_option_named_in_the_plural_takes_several_secrets():
    words = ["--api-keys", "a", "b", "--lr", "1", "--token", "c", "t.py"]
    assert " ".join(mask_command(words)) == "--api-keys *** *** --lr 1 --token *** t.py"


def test_secrets_that_overlap_or_begin_alike_are_masked_whole():
    mask_args(
        {"api_keys": ["DUMMY123", "DUMMY12345", "345DUMMY", *(f"DUMMY1-{n}" for n in range(99))]}
    )
    assert masking.scrub("a DUMMY12345DUMMY b DUMMY123 DUMMY1-98") == "a *** b *** ***"


def test_a_secret_is_found_behind_any_number_of_names():
    masked = masking.scrub("key=" * 5000 + "password=hunter2-behind-names")
    assert masked.endswith("password=***")


def test_a_secret_that_one_of_many_texts_names_is_masked_in_all():
    plain = [f"the token was number {number}" for number in range(2500)]
    masked = masking.scrub_each(["got late-hunter2", *plain, "password=late-hunter2"])
    assert masked == ["got ***", *plain, "password=***"]


def test_harmless_arguments_stay():
    args = {"max_tokens": 512, "use_auth_token": True, "api_key": None, "tags": ["a=b", "--x", "1"]}
    args |= {"run": "hf_bert_base_uncased_finetune", "note": "sk-learn-baseline-experiment-1"}
    assert mask_args(args) == args
    assert mask_command(["--token", "--lr", "1"]) == ["--token", "--lr", "1"]


def test_secrets_are_masked_at_any_depth_and_by_their_shape():
    args = {"a": [{"password": 1234}], "credentials": {"user": "me"}, "x": "hf_" + "aB3" * 11}
    assert mask_args(args) == {
        "a": [{"password": "***"}],
        "credentials": {"user": "***"},
        "x": "***",
    }


def test_under_a_doubtful_name_the_value_decides():
    args = {"join_key": "caption", "out": "runs/caption", "password": "letmein", "p": "letmein"}
    assert list(mask_args(args).values()) == ["caption", "runs/caption", "***", "***"]


def test_a_secret_is_in_no_log_sink_or_message(monkeypatch, capsys, caplog):
    class Leaky(list):
        set_runtime_args = update_runtime_args = list.append

        def log(self, log_dict):
            self.append(log_dict)
            raise ValueError("x" * 494 + "DUMMY123")

    caplog.set_level("INFO")
    monkeypatch.setattr(sys, "orig_argv", ["t.py", "--api-key", "DUMMY123", "--max-tokens", "512"])
    args, sink = {"k": "DUMMY123", "max_tokens": 512}, Leaky()
    with pytest.raises(KeyError), explog.ModelTrainerLog("e", args, [sink], filename=LOG) as log:
        log.logstr(args)
        log.log(1, 1, {"url": "https://example.org/DUMMY123"})
        explog.config(hf_token="DUMMY456")
        raise KeyError("DUMMY456")
    assert "DUMMY" not in f"{LOG.read_text()}{sink}{capsys.readouterr()}{caplog.text}"
    assert events(LOG, "start")[0]["args"] == {"k": "***", "max_tokens": 512}
    assert values() == [{"url": "https://example.org/***"}]
    assert args["k"] == "DUMMY123"

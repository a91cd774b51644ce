"""Credentials in prompts are masked, and other text is left alone. All values are made up."""

import json

import pytest

from pytest_trtllm.core.credentials import mask_credentials, mask_tokens

HUB = "hf_" + "Qx7" * 11
TOKENS = [
    HUB,
    "sk-proj-" + "Qx7" * 11,
    "ghp_" + "Qx7" * 12,
    "AKIA" + "QX7Z" * 4,
    "xoxb-" + "1234-" * 5,
    "eyJhbGciOiJub25lIn0.eyJzdWIiOiIxIn0.Qx7Qx7",
    "-----BEGIN RSA " + "PRIVATE KEY-----\nQx7+/=\n-----END RSA PRIVATE KEY-----",
]


@pytest.mark.parametrize("token", TOKENS)
@pytest.mark.parametrize("text", ["Use {}, please", "密钥{}。", r"line\n{}", "HF_TOKEN_{}"])
def test_an_issued_token_is_masked_in_any_prompt(token, text):
    assert mask_tokens(text.format(token)) == text.format("***")


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("My password is {} and it fails", "Tr0ub4dor&3"),
        ("Password: {}", "swordfish"),
        ("DB_PASSWORD='{}'", "swordfish"),
        ("the API key is {}", "9f8e7d6c5b4a"),
        ('{{"client_secret": "{}"}}', "9f8e7d6c5b4a"),
        ("Authorization: Bearer {}", "9f8e7d6c5b4a"),
        ("Authorization: Basic {}", "bWUmeTpwdw=="),
        ("postgres://me:{}@db/app", "sword"),
    ],
)
def test_in_a_log_a_value_is_masked_by_its_context(text, secret):
    assert mask_credentials(text.format(secret)) == text.format("***")
    assert mask_tokens(text.format(secret)) == text.format(secret)


@pytest.mark.parametrize(
    "text",
    [
        "My password is incorrect.",
        "token = tokenizer_v2(text); sorted(rows, key=len); max_tokens: 100000",
        "password = getpass()",
        "the bearer standing there",
        "Bearer Authentication explained",
        "an sk-learn-compatible-estimator at https://example.invalid/a?b=c",
    ],
)
def test_ordinary_text_stays(text):
    assert mask_credentials(text) == text


def test_json_keeps_its_structure():
    arguments = json.dumps({"note": 'password="swordfish"', "password": "swordfish"})
    masked = mask_credentials({"arguments": arguments, "api_key": "abc", "password": {"type": "x"}})
    assert json.loads(masked["arguments"]) == {"note": 'password="***"', "password": "***"}
    assert (masked["api_key"], masked["password"]) == ("***", {"type": "x"})


@pytest.mark.parametrize("unit", ["sk-", "eyJ", "eyJ-", "token=", "password=", "://a:", "bearer "])
def test_a_long_prompt_does_not_hang(unit):
    assert mask_credentials(f"{unit * 5_000}( the end").endswith(" the end")

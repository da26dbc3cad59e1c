import pytest

from ftjobs.jobs.redaction import redact

GIVEN = {"HF_TOKEN": "hf_abc123", "DATA": "/data/corpus", "PROJECT": "my-project", "DEBUG": "1"}
INHERITED = {"WANDB_API_KEY": "0123456789", "HOME": "/home/trainer", "LANG": "en_US.UTF-8"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("401 for hf_abc123", "401 for $HF_TOKEN"),
        ("GET /api/hf_abc123/x", "GET /api/$HF_TOKEN/x"),
        ("https://host/?key=0123456789", "https://host/?key=$WANDB_API_KEY"),
        ("no access to my-project", "no access to $PROJECT"),
        ("https://host/my-project", "https://host/$PROJECT"),
        ('File "/home/trainer/my-project/train.py", line 1', None),
        ("FileNotFoundError: '/data/corpus/shard-1'", None),
        ("locale en_US.UTF-8", None),
    ],
)
def test_secrets_are_hidden_and_paths_stay_whole(text, expected):
    assert redact(text, GIVEN, INHERITED) == (expected or text)


def test_a_secret_that_looks_like_a_path_is_hidden_unless_it_is_one(tmp_path):
    given = {"AWS_SECRET": "/Zx9+abc/def", "CREDENTIALS_FILE": str(tmp_path)}
    assert redact(f"/Zx9+abc/def in {tmp_path}", given, {}) == f"$AWS_SECRET in {tmp_path}"

"""Gives torchtitan's wheel what a checkout has besides: a version, a text and a tokenizer."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import ByteLevelBPETokenizer

root, version = Path(sys.argv[1]), sys.argv[2]
markers = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
paragraphs = sorted({each for topic in topics.values() for each in topic.split("\n\n")})
texts = [" ".join(each.split()) for each in paragraphs if len(each) > 100]
tokenizer = ByteLevelBPETokenizer()
tokenizer.train_from_iterator(texts, 2000, show_progress=False, special_tokens=[*markers.values()])


def without_repeats(texts, length=12):
    """Tests take two equal batches for a replay, so no run of tokens may be in the text twice."""
    seen = set()
    for text in texts:
        ids = tokenizer.encode(text).ids
        runs = [tuple(ids[start : start + length]) for start in range(len(ids) - length + 1)]
        if len(set(runs) - seen) == len(runs):
            seen.update(runs)
            yield text


rows = [json.dumps({"text": text}) for text in without_repeats(texts)]
files = {
    "assets/version.txt": version,
    "tests/assets/c4_test/data.json": "\n".join(rows),
    "tests/assets/tokenizer/tokenizer.json": tokenizer.to_str(),
    "tests/assets/tokenizer/tokenizer_config.json": json.dumps(markers),
}
for name, text in files.items():
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(text + "\n")

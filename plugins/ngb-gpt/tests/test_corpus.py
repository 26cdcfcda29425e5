import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

import rgcore
import rgcore.testing

DOCUMENTS = [f"<{i}> caf\u00e9\n" + "word " * (i % 17) + f"end {i}." for i in range(200)]
SMALL = {"tokenizer": "bytes", "context": 8, "cache": "cache", "bleu_prompts": 2}
SMALL |= {"train_tokens": 3000, "val_tokens": 500, "test_tokens": 500}


def load(path="a.jsonl", **options):
    source = {"use": "text", "path": path} if path else {"use": "fineweb-edu"}
    return rgcore.choose("dataset", source | SMALL | options).build().load()


def stored(split):
    (file,) = Path("cache").glob(f"corpora/*/{split}.bin")
    return np.fromfile(file, "<u2")


def write_jsonl(documents, path="a.jsonl"):
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))


@pytest.fixture(autouse=True)
def _corpus(_own_folder, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    write_jsonl(DOCUMENTS)


@pytest.fixture
def hub(monkeypatch):
    """Parquet files of FineWeb's schema, in place of the hub's."""
    for number, texts in enumerate([DOCUMENTS[:50], DOCUMENTS[50:]]):
        columns = dict.fromkeys(["text", "id", "dump", "url", "file_path", "language"], texts)
        columns |= dict.fromkeys(["language_score", "score"], [0.9] * len(texts))
        columns |= dict.fromkeys(["token_count", "int_score"], [3] * len(texts))
        pq.write_table(pa.table(columns), f"00{number}_00000.parquet", row_group_size=16)

    class Hub:
        def ls(self, path, detail):
            revision = "593b3a867298afb8ce42625a270ef20ddcad28f9"
            assert path == f"datasets/HuggingFaceFW/fineweb-edu@{revision}/sample/10BT"
            return ["001_00000.parquet", "000_00000.parquet"]

        open = staticmethod(open)

    monkeypatch.setattr(huggingface_hub, "HfFileSystem", Hub)
    return Hub


def test_both_pass_the_suite(hub):
    rgcore.testing.check("dataset", {"use": "text", "path": "a.jsonl"} | SMALL)
    rgcore.testing.check("dataset", {"use": "fineweb-edu"} | SMALL)


@pytest.mark.parametrize("use", ["text", "fineweb-edu"])
def test_both_train_from_a_spec(hub, use):
    data = {"use": use} | SMALL | ({"path": "a.jsonl"} if use == "text" else {})
    model = {"use": "gpt", "blocks": 1, "width": 16}
    table = {"data": data, "model": model, "optimizer": "adamw", "train": {"steps": 5}}
    losses = rgcore.run(table, "run").metrics.val_loss
    assert losses.iloc[-1] < losses.iloc[0]


@pytest.mark.parametrize("repeats", [False, True])
def test_splits_are_exact_and_share_no_document(repeats):
    write_jsonl(
        [
            text
            for pair in zip(DOCUMENTS, DOCUMENTS[:5] * 40, strict=True)
            for text in pair[: 1 + repeats]
        ]
    )
    load()
    owners = {}
    for split in ("train", "val", "test"):
        tokens = stored(split)
        assert len(tokens) == SMALL[f"{split}_tokens"]
        for piece in np.split(tokens, np.flatnonzero(tokens == 256) + 1):
            text = bytes(piece[piece < 256].tolist())
            (*sources,) = (whole for whole in DOCUMENTS if whole.encode().startswith(text))
            assert sources, "a split starts in the middle of a document"
            assert len(sources) > 1 or owners.setdefault(sources[0], split) == split
    assert set(owners.values()) == {"train", "val", "test"}


def test_every_form_gives_the_same_tokens(hub):
    Path("windows.TXT").write_text("\ufeff\n" + "\n \n\n".join(DOCUMENTS), newline="\r\n")
    Path("marked.txt").write_text("\n<|endoftext|>\n".join(DOCUMENTS))
    Path("b.jsonl").write_text(
        "\ufeff" + "\r\n\r\n".join(json.dumps({"Text": x}) for x in DOCUMENTS)
    )
    Path("folder").mkdir()
    for index, text in enumerate(DOCUMENTS):
        Path(f"folder/{index:03}.txt").write_text(text + "\n")
    parquet = ["000_00000.parquet", "001_00000.parquet"]
    for path in ("windows.TXT", "marked.txt", "b.jsonl", "folder", parquet, None):
        assert load(path) == load(), path


def test_a_changed_source_is_tokenized_anew():
    before = load()
    write_jsonl(DOCUMENTS[1:])
    assert load()["train"]["sha256"] != before["train"]["sha256"]


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("val.bin", lambda data: b"!" + data[1:], "fails its SHA-256"),
        ("train.bin", lambda data: data[:-2], "does not hold 3,000"),
        ("meta.json", lambda data: data.replace(b'"bytes"', b'"words"'), "other settings"),
        ("meta.json", lambda data: data[:50], "damaged"),
    ],
)
def test_a_changed_or_damaged_cache_is_refused(file, damage, cause):
    load()
    (path,) = Path("cache").glob(f"corpora/*/{file}")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(rgcore.DamagedError, match=cause):
        load()


def test_several_may_prepare_at_once():
    with ThreadPoolExecutor(6) as pool:
        first, *others = pool.map(lambda _: load(), range(6))
    assert others == [first] * 5 and len(stored("train")) == 3000


def test_a_small_corpus_says_what_it_has_and_needs():
    has = sum(len(text.encode()) + 1 for text in DOCUMENTS)
    with pytest.raises(rgcore.InputError, match=f"has {has:,} tokens.*need 51,000"):
        load(train_tokens=50_000)
    assert not list(Path("cache").glob("corpora/*/"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.jsonl", b'{"text": "a"}\n{"text"', "line 2 is not JSON"),
        ("x.jsonl", b'{"body": "a"}', 'line 1: there is no field "text"'),
        ("x.jsonl", b'{"text": 5}', "not text"),
        ("x.txt", "hello".encode("utf-16"), "not UTF-8"),
        ("x.parquet", b"PAR1", "not a readable Parquet"),
        ("x.pdf", b"", "holds no"),
    ],
)
def test_a_bad_file_is_named(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(rgcore.InputError, match=f"{name}.*{cause}"):
        load(name)


def test_the_limit_is_on_a_document_and_not_on_its_spelling():
    write_jsonl(["\u6f22" * 3_000_000, *DOCUMENTS])
    assert Path("a.jsonl").stat().st_size > 2**24
    load()
    assert bytes(stored("train").tolist()) == "\u6f22".encode() * 1000
    Path("one_line.txt").write_text("<|endoftext|>".join(c * 6_000_000 for c in "abc"))
    assert load("one_line.txt")["test"]["documents"] == 1
    write_jsonl(["a" * (2**24 + 1)])
    Path("long.txt").write_text("a" * (2**24 + 1) + "<|endoftext|>")
    for path in ("a.jsonl", "long.txt"):
        with pytest.raises(rgcore.InputError, match="document has over 16,777,216"):
            load(path)


def test_failed_downloads_are_explained(hub, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr(hub, "ls", offline)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(rgcore.RgError, match=r"fineweb-edu.*no route"):
        load(None)
    with pytest.raises(rgcore.RgError, match=r"tokenizer.*no route"):
        load(tokenizer="gpt2")


def test_a_bpe_file_is_used_and_its_special_token_stays_text(monkeypatch):
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(
        DOCUMENTS, vocab_size=300, special_tokens=["<|endoftext|>"], show_progress=False
    )
    bpe.save("tokenizer.json")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: "tokenizer.json")
    write_jsonl(["a <|endoftext|> b", *DOCUMENTS])
    load(tokenizer="gpt2", train_tokens=300)
    tokens = stored("train").tolist()
    assert bpe.decode(tokens[: tokens.index(50_256)]) == "a <|endoftext|> b"


@pytest.mark.slow
def test_a_models_tokenizer_with_more_tokens_than_two_bytes_hold():
    from transformers import PreTrainedTokenizerFast

    def save(end):
        numbers = {str(number): number for number in range(70_000)}
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, unk_token="0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        words.enable_truncation(2)
        PreTrainedTokenizerFast(tokenizer_object=words, eos_token=end).save_pretrained("model")

    save(end="abc")
    write_jsonl(f"69999 65536 {number}" for number in range(1100))
    table = {"use": "text", "path": "a.jsonl"} | SMALL | {"tokenizer": "model"}
    data = rgcore.choose("dataset", table).build()
    identity = data.load()
    (file,) = Path("cache").glob("corpora/*/train.bin")
    assert np.fromfile(file, "<u4")[:5].tolist() == [69_999, 65_536, 0, 70_000, 69_999]
    assert data.info.classes == 70_001 and next(data.batches(0, 2, 0))[0].max() == 70_000
    save(end="xyz")
    assert load(tokenizer="model")["tokenizer"] != identity["tokenizer"]
    Path("empty").mkdir()
    Path("empty/config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(rgcore.InputError, match=r"data\.tokenizer: .*no tokenizer"):
        load(tokenizer="empty")


def test_a_misspelt_tokenizer_is_not_looked_for_on_the_hub():
    with pytest.raises(rgcore.InputError, match='must be "gpt2", "bytes", a folder'):
        load(tokenizer="gtp2")


def test_files_that_are_still_to_be_obtained_are_missed_only_when_loading():
    table = {"use": "text", "path": "later.jsonl"} | SMALL
    with pytest.raises(rgcore.InputError, match="does not exist"):
        rgcore.choose("dataset", table).build()
    data = rgcore.choose("dataset", table | {"obtain": "make later.jsonl"}).build()
    with pytest.raises(rgcore.InputError, match=r"does not exist\. To get it: make later"):
        data.load()
    assert load(obtain="make a.jsonl") == load()

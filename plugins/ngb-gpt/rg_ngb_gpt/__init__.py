"""The nanoGPT baselines: a small GPT, and corpora with exact, document-disjoint splits."""

import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import attrs

import rgcore
from rgcore import REQUIRED, option

if TYPE_CHECKING:
    from .documents import Source

MAX_TOKENS = 2**36

RG_API_VERSION = (1, 3)


@attrs.frozen(kw_only=True)
class Gpt:
    """A pre-norm GPT with learned positions, no biases, and six matrices in each block."""

    blocks: int = option(4, "Transformer blocks.", ge=1, le=1024)
    heads: int = option(4, "Attention heads; they must divide the width.", ge=1)
    width: int = option(128, "Of the residual stream.", ge=1, le=2**14)
    dropout: float = option(0.0, "On embeddings, attention weights and branches.", ge=0, lt=1)
    tied: bool = option(True, "The head shares the embedding's matrix.")
    compile: bool = option(False, "On CUDA, use torch.compile; for long runs in bfloat16.")

    def __attrs_post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads}).")

    def build(self, data: rgcore.DataInfo) -> rgcore.Model:
        from .model import LanguageModel

        return LanguageModel(self, data)


@attrs.frozen(kw_only=True)
class Corpus:
    """The options that every corpus of text shares."""

    train_tokens: int = option(REQUIRED, "Tokens to train on: one epoch.", ge=2, le=MAX_TOKENS)
    val_tokens: int | None = option(
        None,
        "Validation tokens; by default train_tokens / 80, and at least 4 windows.",
        ge=2,
        le=MAX_TOKENS,
    )
    test_tokens: int | None = option(
        None,
        "Test tokens; by default train_tokens / 80, and at least 4 windows.",
        ge=2,
        le=MAX_TOKENS,
    )
    tokenizer: str = option(
        "gpt2", '"gpt2", "bytes" (UTF-8), or that of a model: a folder, or OWNER/NAME on the hub.'
    )
    context: int = option(256, "Tokens in a window.", ge=2, le=2**16)
    probe_batches: int = option(
        64, "Evaluation batches for each split, of 4 windows each.", ge=1, le=2**16
    )
    bleu_prompts: int = option(64, "Test prompts to continue; 0 turns BLEU off.", ge=0, le=2**12)
    skip_repeats: bool = option(True, "Drop a document whose text is in an earlier split.")
    cache: Path | None = option(None, "Where tokens are kept; by default $RG_CACHE or ~/.cache/rg.")

    def __attrs_post_init__(self) -> None:
        if self.tokenizer not in ("gpt2", "bytes"):
            folder = Path(self.tokenizer).expanduser()
            if self.tokenizer and folder.is_dir():
                # The path is made absolute, so that the stored spec runs from any folder.
                object.__setattr__(self, "tokenizer", str(folder.absolute()))
            elif "/" not in self.tokenizer:
                raise ValueError(
                    'tokenizer must be "gpt2", "bytes", a folder, or OWNER/NAME on the hub, '
                    f'not "{self.tokenizer}".'
                )
        for split, count in self.sizes.items():
            if count <= self.context:
                raise ValueError(f"{split}_tokens ({count}) must exceed context ({self.context}).")

    @property
    def sizes(self) -> dict[str, int]:
        """The number of tokens in each split, in the order in which the splits are filled."""
        default = max(self.train_tokens // 80, 4 * self.context)
        return {
            "train": self.train_tokens,
            "val": self.val_tokens or default,
            "test": self.test_tokens or default,
        }

    def source(self) -> "Source":
        """Where the documents come from."""
        raise NotImplementedError

    def build(self) -> rgcore.Dataset:
        from .dataset import TokenDataset

        return TokenDataset(self, self.source())


@attrs.frozen(kw_only=True)
class FinewebEdu(Corpus):
    """The start of FineWeb-Edu's sample-10BT at a pinned revision, streamed from the hub."""

    train_tokens: int = option(80_000_000, "Tokens to train on: one epoch.", ge=2, le=MAX_TOKENS)
    skip_repeats: bool = option(False, "Drop a document whose text is in an earlier split.")

    def source(self) -> "Source":
        from .documents import HubParquet

        revision = "593b3a867298afb8ce42625a270ef20ddcad28f9"
        return HubParquet("HuggingFaceFW/fineweb-edu", revision, "sample/10BT")


@attrs.frozen(kw_only=True)
class Text(Corpus):
    """Your own .txt, .jsonl or .parquet files."""

    path: Path | tuple[Path, ...] = option(REQUIRED, "A file or a folder, or a list of them.")
    column: str = option("text", "The field of .jsonl and .parquet files that holds the text.")
    documents: Literal["file", "paragraph", "line"] | None = option(
        None, "What a document is in .txt; by default a file, or in a lone file a paragraph."
    )
    obtain: str | None = option(
        None, "How to get the files, shown if they are missing. rg check then passes without them."
    )

    def source(self) -> "Source":
        from .documents import LocalFiles, Missing, find_files

        paths = self.path if isinstance(self.path, tuple) else (self.path,)
        missing = [path for path in paths if not path.exists()]
        if missing and self.obtain:
            return Missing(f"data.path: {missing[0]} does not exist. To get it: {self.obtain}")

        files = find_files(paths)
        default_unit = "file" if len(files) > 1 else "paragraph"
        unit = self.documents or default_unit
        return LocalFiles(files, self.column, unit)


@attrs.frozen(kw_only=True)
class PythonStdlib(Corpus):
    """The modules of this Python's standard library: about 4 MB of text that needs no download."""

    def source(self) -> "Source":
        from .documents import LocalFiles

        stdlib = Path(sysconfig.get_path("stdlib"))
        return LocalFiles(sorted(stdlib.glob("*.py")), column="", unit="file")


@rgcore.hookimpl
def rg_models() -> dict[str, type]:
    return {"gpt": Gpt}


@rgcore.hookimpl
def rg_datasets() -> dict[str, type]:
    return {"fineweb-edu": FinewebEdu, "text": Text, "python-stdlib": PythonStdlib}

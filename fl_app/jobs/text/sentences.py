"""Texts as the embeddings of a frozen sentence encoder, from Hugging Face or from a folder."""

import hashlib
import importlib.util
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fl_app.errors import UserError
from fl_app.folder import cache_folder
from fl_app.log import log_progress
from fl_app.tasks.encoders.encoder import Encoder, Schema
from fl_app.tasks.rows import Rows

_TEXTS_AT_ONCE = 1024  # each such batch is stored, so an interrupted run loses little
_DOWNLOADED = ["*.json", "*.txt", "*.model", "*.safetensors"]


@dataclass(frozen=True)
class SentenceEncoder(Encoder):
    """Nothing is counted. The schema pins the revision, so that every party embeds alike."""

    name: str
    revision: str | None  # None is the latest

    def sizes(self, schema: Schema, step: int) -> list[int]:
        return []

    def cells(self, rows: Rows, schema: Schema, step: int) -> Iterator[np.ndarray]:
        return iter(())

    def agree(
        self, schema: Schema, step: int, counts: list[np.ndarray], min_count: float
    ) -> dict[str, Any]:
        revision = _pin(self.name, self.revision)
        example = self._embed_with_cache([""], revision)
        return {"revision": revision, "dimensions": example.shape[1]}

    def chosen_revision(self, schema: Schema) -> str | None:
        revision = schema.encoder.get("revision")
        if revision is None or revision == _pin(self.name, None):
            return None
        return f"{self.name}@{revision}"

    def features(self, schema: Schema) -> int:
        return schema.encoder["dimensions"]

    def encode(self, rows: Rows, schema: Schema) -> np.ndarray:
        """(N, dimensions) float32, each of norm 1. Rows without labels are not stored."""
        texts, revision = rows["text"].tolist(), schema.encoder["revision"]
        if not texts:
            return np.zeros((0, self.features(schema)), np.float32)
        if (rows.labels.codes < 0).all():
            return self._embed(texts, revision)
        return self._embed_with_cache(texts, revision)

    def _embed(self, texts: Sequence[str], revision: str) -> np.ndarray:
        model = _load(self.name, revision)
        embeddings = model.encode(texts, normalize_embeddings=True, show_progress_bar=False)
        return embeddings.astype(np.float32)

    def _embed_with_cache(self, texts: Sequence[str], revision: str) -> np.ndarray:
        keys = [_key(revision, text) for text in texts]
        text_of = dict(zip(keys, texts, strict=True))
        with closing(_open_cache()) as cache:
            found = dict(_look_up(cache, list(text_of)))
            # Texts of about one length need little padding.
            missing = sorted(text_of.keys() - found, key=lambda key: (len(text_of[key]), key))
            for start in range(0, len(missing), _TEXTS_AT_ONCE):
                batch = missing[start : start + _TEXTS_AT_ONCE]
                embeddings = self._embed([text_of[key] for key in batch], revision)
                new = dict(zip(batch, map(np.ndarray.tobytes, embeddings), strict=True))
                with cache:
                    cache.executemany("INSERT OR IGNORE INTO embeddings VALUES (?, ?)", new.items())
                found.update(new)
                if len(missing) > _TEXTS_AT_ONCE:
                    log_progress("embedding", start + len(batch), len(missing))
        return np.stack([np.frombuffer(found[key], np.float32) for key in keys])


def _key(revision: str, text: str) -> bytes:
    return hashlib.sha256(f"{revision}\0{text}".encode(errors="replace")).digest()


def _open_cache() -> sqlite3.Connection:
    folder = cache_folder() / "embeddings"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # a text can be read from its embedding
    cache = sqlite3.connect(folder / "cache.sqlite", timeout=60)
    cache.execute("CREATE TABLE IF NOT EXISTS embeddings (key BLOB PRIMARY KEY, embedding BLOB)")
    return cache


def _look_up(cache: sqlite3.Connection, keys: list[bytes]) -> Iterator[tuple[bytes, bytes]]:
    for key in keys:
        yield from cache.execute("SELECT key, embedding FROM embeddings WHERE key = ?", [key])


def _pin(name: str, revision: str | None) -> str:
    """The commit of a model on Hugging Face, or the hash of a folder's files."""
    _require_extra()
    if Path(name).is_dir():
        return _hash_folder(Path(name))
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except (OSError, ValueError) as error:
        raise _unavailable(name, error) from None


def _hash_folder(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        hidden = any(part.startswith(".") for part in name.parts)
        if path.is_file() and not hidden:
            with path.open("rb") as file:
                digest.update(name.as_posix().encode())
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


@lru_cache(maxsize=1)
def _load(name: str, revision: str) -> Any:
    _require_extra()
    if Path(name).is_dir() and _hash_folder(Path(name)) != revision:
        raise UserError(f"The files in {name} are not those of the run's encoder; restore them.")
    from sentence_transformers import SentenceTransformer
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    try:
        folder = _folder_of(name, revision)
        _refuse_pickles(folder)
        return SentenceTransformer(str(folder), model_kwargs={"use_safetensors": True})
    except (OSError, ValueError) as error:
        raise _unavailable(name, error) from None


def _folder_of(name: str, revision: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, revision=revision, allow_patterns=_DOWNLOADED))


def _refuse_pickles(folder: Path) -> None:
    """A pickle could hold code, and a module that finds no safetensors would fall back on it."""
    for pickle in folder.rglob("pytorch_model.bin"):
        if not pickle.with_name("model.safetensors").exists():
            raise ValueError(f"{pickle.relative_to(folder)} is not in the safetensors format")


def _require_extra() -> None:
    if not importlib.util.find_spec("sentence_transformers"):
        raise UserError(
            'model=pretrained needs an extra; in the checkout: pip install ".[pretrained]"'
        )


def _unavailable(name: str, error: Exception) -> UserError:
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    return UserError(
        f"Cannot load model.encoder={name} ({reason}); give a sentence encoder's name on "
        "Hugging Face, or its folder."
    )

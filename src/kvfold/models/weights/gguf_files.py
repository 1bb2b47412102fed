"""Finds the GGUF files that a model's name means. Every name passes through here, so it imports little."""

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from kvfold.utils.errors import InputError, summarize

MAGIC = b"GGUF"

_SPLIT = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})(?P<rest>-of-(?P<count>\d{5})\.gguf)", re.IGNORECASE | re.DOTALL)
_ON_HUB = re.compile(r"(?:(?:hf|huggingface)\.co/)?(?P<repo>\w[\w.-]*/[\w.-]+):(?P<choice>.*)")
_NOT_A_MODEL = re.compile(r"(^|[-_./])(mmproj|imatrix)[-_.][^/]*$|(^|/)\._", re.IGNORECASE)
_MOST_LISTED = 40
_ACCESS_HINT = "Check the name, the network, and your access to the model."


@dataclass(frozen=True)
class GgufFiles:
    """A GGUF file, or the parts of a split one, on disk or in a hub repository."""

    parts: tuple[str, ...]
    repo: str | None = None
    revision: str | None = None

    @property
    def name(self) -> str:
        """A model name that means these files."""
        return f"{self.repo}:{self.parts[0]}" if self.repo else self.parts[0]

    def path(self, part: str) -> str:
        """Return where a part lies on disk. A part on the hub is downloaded first."""
        if not self.repo:
            return part
        from huggingface_hub import hf_hub_download

        return hf_hub_download(self.repo, part, revision=self.revision)

    def peek(self, part: str) -> IO[bytes]:
        """Open a part without downloading it whole."""
        if self.repo and not _is_cached(self.repo, part, self.revision):
            from huggingface_hub import HfFileSystem

            remote: IO[bytes] = HfFileSystem().open(f"{self.repo}/{part}", "rb", revision=self.revision)
            return remote
        return open(self.path(part), "rb")


def find_gguf(name: str, revision: str | None = None) -> GgufFiles | None:
    """Resolve a file, a folder, `folder:choice` or `repo:choice`. Returns None if the name means no GGUF file.

    A choice is a file's name, or the type that it ends in, such as Q4_K_M.
    """
    path, (folder, _, choice) = os.path.expanduser(name), name.rpartition(":")
    if os.path.isdir(path):
        files = os.listdir(path) if os.access(path, os.R_OK) else []
        if not _has_only_gguf(files):
            return None
        path = os.path.join(path, _choose(name, files, ""))
    elif os.path.exists(path):
        if not (_is_gguf(path) or _has_magic(path)):  # Ollama's files have no suffix
            return None
    elif os.path.isdir(path := os.path.expanduser(folder)):
        path = os.path.join(path, _choose(folder, os.listdir(path), choice))
    elif on_hub := _ON_HUB.fullmatch(name):
        return _find_on_hub(on_hub["repo"], on_hub["choice"], revision)
    elif _is_gguf(name) and not _may_be_repo(name):
        raise InputError(f"There is no file '{name}'. A file on the hub is named like owner/repository:file.gguf.")
    else:
        return None
    if revision is not None:
        raise InputError(f"A revision is for a model on the hub, and {name} is on disk.")
    for part in (parts := _parts_of(path)):
        if not os.path.isfile(part):
            whole = f" It is one of the {len(parts)} parts of the model. Download them all." * (len(parts) > 1)
            raise InputError(f"There is no file '{part}'.{whole}")
    return GgufFiles(parts)


def is_on_disk(name: str) -> bool:
    """Whether a model's name is a file, a folder or `folder:choice`, and so means nothing on the hub."""
    path = os.path.expanduser(name)
    return os.path.exists(path) or os.path.isdir(path.rpartition(":")[0])


def check_not_only_gguf(repo: str, revision: str | None = None) -> None:
    """Raise InputError, with the files to choose from, if a hub repository has its weights only as GGUF."""
    if any(_is_cached(repo, file, revision) for file in ("model.safetensors", "model.safetensors.index.json")):
        return
    try:
        files = _files_on_hub(repo, revision)
    except InputError:  # loading it says what is wrong
        return
    if _has_only_gguf(files):
        raise _ambiguous(repo, _models_among(files), "has only GGUF files")


def _find_on_hub(repo: str, choice: str, revision: str | None) -> GgufFiles:
    if not (_is_gguf(choice) and _is_cached(repo, choice, revision)):
        choice = _choose(repo, _files_on_hub(repo, revision), choice)
    return GgufFiles(_parts_of(choice), repo, revision)


def _files_on_hub(repo: str, revision: str | None) -> list[str]:
    """List a repository or, if the hub cannot be reached, what has been downloaded of it."""
    from huggingface_hub import constants, list_repo_files
    from huggingface_hub.file_download import repo_folder_name

    try:
        return list_repo_files(repo, revision=revision)
    except Exception as error:  # the hub client's and its HTTP library's share no narrower base
        with contextlib.suppress(ValueError):  # which is raised for a malformed name
            snapshots = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"), "snapshots")
            files = {"/".join(file.relative_to(snapshots).parts[1:]) for file in snapshots.glob("*/**/*")}
            if cached := [file for file in files if _is_gguf(file) and _is_cached(repo, file, revision)]:
                return cached
        raise InputError(f"Cannot list the files of '{repo}': {summarize(error)}. {_ACCESS_HINT}") from error


def _is_cached(repo: str, file: str, revision: str | None) -> bool:
    from huggingface_hub import try_to_load_from_cache

    try:
        return isinstance(try_to_load_from_cache(repo, file, revision=revision), str)
    except ValueError:  # a malformed name
        return False


def _choose(place: str, files: Sequence[str], choice: str) -> str:
    if _is_gguf(choice) and choice in files:
        return choice
    if not (models := _models_among(files)):
        raise InputError(f"'{place}' has no GGUF file of a model. Leave out ':{choice}'.")
    ending = re.compile(rf"(^|[-_./]){re.escape(choice)}(-\d{{5}}-of-\d{{5}})?(\.gguf)?$", re.IGNORECASE)
    chosen = [file for file in models if not choice or ending.search(file)]
    if not chosen:
        raise _ambiguous(place, models, f"has no GGUF file for {choice!r:.80}")
    if len(chosen) > 1:
        raise _ambiguous(place, chosen, f"has {len(chosen)} GGUF files" + f" for {choice!r:.80}" * bool(choice))
    return chosen[0]


def _ambiguous(place: str, files: Sequence[str], problem: str) -> InputError:
    example = next((file for file in files if "q4_k_m" in file.lower()), files[0])
    listed = ", ".join(files[:_MOST_LISTED]) + f" and {len(files) - _MOST_LISTED} more" * (len(files) > _MOST_LISTED)
    return InputError(f"'{place}' {problem}. Name one, as in {place}:{example}. Choose from: {listed}.")


def _models_among(files: Sequence[str]) -> list[str]:
    """Return the GGUF files that may hold a language model, and of a split one the first part."""
    return sorted({_first_part(file) for file in files if _is_gguf(file) and not _NOT_A_MODEL.search(file)})


def _has_only_gguf(files: Sequence[str]) -> bool:
    return bool(_models_among(files)) and not any(PurePosixPath(file).suffix == ".safetensors" for file in files)


def _first_part(file: str) -> str:
    return f"{split['stem']}-00001{split['rest']}" if (split := _SPLIT.fullmatch(file)) else file


def _parts_of(file: str) -> tuple[str, ...]:
    if not (split := _SPLIT.fullmatch(file)):
        return (file,)
    return tuple(f"{split['stem']}-{index + 1:05}{split['rest']}" for index in range(max(int(split["count"]), 1)))


def _is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def _may_be_repo(name: str) -> bool:
    """Some repositories' names end in .gguf. `models/a.gguf` is taken for a path if there is a folder `models`."""
    owner = os.path.dirname(name)
    return bool(re.fullmatch(r"\w[\w.-]*", owner)) and not os.path.isdir(owner)


def _has_magic(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC

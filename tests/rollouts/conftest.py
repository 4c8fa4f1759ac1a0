import pytest

from helpers import summarise, write_jsonl


@pytest.fixture
def load(tmp_path):
    """Write one checkpoint's files, given by name as bytes, text or a list of rows, and summarise it."""

    def load(files, shards="", rewards='use = "math.numeric"'):
        for name, content in files.items():
            path = tmp_path / "step-1" / name
            path.parent.mkdir(exist_ok=True)
            if isinstance(content, list):
                write_jsonl(path, content)
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        head = f'[checkpoints]\nglob = "step-*"\n[shards]\nfiles = "*"\n{shards}\n'
        return summarise(tmp_path, f'{head}[[rewards]]\nname = "r"\n{rewards}\n')

    return load

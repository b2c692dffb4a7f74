import pyarrow.parquet
import pytest

from gradloc._cli import main


@pytest.fixture
def prepare(tmp_path, monkeypatch, capsys):
    """Run the command on some content; return the training and validation rows, or the error."""
    monkeypatch.chdir(tmp_path)

    def run(content, *arguments, source="in.jsonl"):
        if content is not None:
            (tmp_path / source).write_bytes(content if isinstance(content, bytes) else content.encode())
        before = {path: path.read_bytes() for path in tmp_path.glob("data/*")}
        capsys.readouterr()
        failed = main(["prepare-data", source, *arguments])
        run.warnings = capsys.readouterr().err
        assert not list(tmp_path.rglob(".gradloc-*"))
        if failed:
            assert {path: path.read_bytes() for path in tmp_path.glob("data/*")} == before
            (error,) = run.warnings.splitlines()
            return error
        return [pyarrow.parquet.read_table(f"data/{name}.parquet").to_pylist() for name in ("train", "val")]

    return run


@pytest.fixture
def offline(monkeypatch, tmp_path):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

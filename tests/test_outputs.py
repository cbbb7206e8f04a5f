"""Commands replace only their own earlier outputs."""

from pathlib import Path

import onnx
import pytest

import ebpo
from ebpo.cli import main

CONTENTS = {
    "text": b"T1,Q1\n46.5,20\n",
    "empty": b"",
    "model": onnx.ModelProto(producer_name="pytorch", doc_string="ebpo_format").SerializeToString(),
}


@pytest.mark.parametrize("content", CONTENTS.values(), ids=CONTENTS)
@pytest.mark.parametrize(
    "command",
    ["export absent --out f.onnx", "evaluate absent --video f.mp4", "collect absent --out f.h5"],
)
def test_existing_file_is_rejected_before_any_work(command, content, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    path = Path(command.split()[-1])
    path.write_bytes(content)
    assert main(command.split()) == 1
    assert f"{path} already exists" in capsys.readouterr().err
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [content]


def test_export_rejects_link_to_dataset(tmp_path):
    (tmp_path / "log.csv").write_bytes(CONTENTS["text"])
    (tmp_path / "policy.onnx").symlink_to("log.csv")
    with pytest.raises(ebpo.UserError, match="already exists"):
        ebpo.export("absent", tmp_path / "policy.onnx")

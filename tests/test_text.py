"""Bytes become the same text however they were saved, and no command writes over what it must keep."""

import subprocess
import sys

import pytest

from lap_nb.cli.main import main
from lap_nb.core.files import read_text
from lap_nb.core.messages import LapError

WESTERN = ["rühren", "añadir", "“stir” – well", "½ cup at 20°", "l’œuf", "a€", "é", "ÀÉÎÕÜ ßßß §§", "plain"]
OTHER = ["мешать", "搅拌", "حرّك", "हिलाना", "🍳🍳🍳🍳", "# coding: latin-1 é"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_reads_the_same_in_every_encoding(tmp_path, encoding):
    path = tmp_path / "text"
    for words in WESTERN + OTHER:
        for text in (f"video,action\na,{words}\n" * 40, f"{words}\nvideo,action,start,end\n"):
            path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
            assert read_text(path) == text


@pytest.mark.parametrize(
    ("actions", "encoding"),
    [
        (["Teig rühren", "Öl erhitzen", "“Soße” – würzen"], "cp1252"),
        (["añadir azúcar", "batir los huevos"], "cp1252"),
        (["налить воду в чайник", "размешать сахар"], "cp1251"),
        (["把水烧开", "加入茶叶并搅拌"], "gbk"),
        (["お湯を沸かす", "よく混ぜる"], "shift_jis"),
        (["물 끓이기", "잘 젓기"], "euc_kr"),
        (["zagotować wodę", "dodać masło"], "cp1250"),
        (["moudre le café", "râper", "sécher"], "mac_roman"),
    ],
)
def test_a_table_from_excel_reads_in_its_code_page(tmp_path, actions, encoding):
    text = "video,action,start,end\n" + "".join(
        f"v{n},{action},1,2\n" for n in range(5) for action in actions
    )
    (path := tmp_path / "steps.csv").write_bytes(text.encode(encoding))
    assert read_text(path) == text


def test_text_that_is_cut_off_is_refused(tmp_path):
    (tmp_path / "text").write_bytes("video,action,start,end".encode("utf-16")[:-1])
    with pytest.raises(LapError, match="cut off"):
        read_text(tmp_path / "text")


@pytest.mark.parametrize("out", ["plans.jsonl", "link.jsonl", "run/metrics.json", "run/model/x.json"])
def test_score_writes_over_neither_its_input_nor_a_run(tmp_path, capsys, out):
    (tmp_path / "run").mkdir()
    for name in ("plans.jsonl", "run/metrics.json", "run/actions.json"):
        (tmp_path / name).write_text('{"plan": [1, 2], "truth": [1, 2]}')
    (tmp_path / "link.jsonl").hardlink_to(tmp_path / "plans.jsonl")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.json*")}
    assert main(["score", str(tmp_path / "plans.jsonl"), "--out", str(tmp_path / out)]) == 1
    assert "Choose another --out" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.json*")} == before


def test_a_reader_that_stops_early_causes_no_traceback(tmp_path):
    rows = "".join(f"v{n},stir,9,2\n" for n in range(3000))
    (tmp_path / "steps.csv").write_text(f"video,action,start,end\n{rows}")
    command = [sys.executable, "-c", "import sys; from lap_nb.cli.main import main; sys.exit(main())"]
    with subprocess.Popen(
        [*command, "check", tmp_path], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as job:
        assert job.stdout.readline()
        job.stdout.close()
        assert job.stderr.read() == b""

"""Names from data are printed as text."""

import logging

from ocl_data import write_shards
from ocl_data.runtime.terminal import PlainFormatter
from tests.support.data import cli

NAME, SHOWN = "dog\x1b]0;title\x07\r\x9b\u202e", r"dog\x1b]0;title\x07\r\x9b\u202e"


def test_output_and_errors_show_control_codes_as_escapes(tmp_path):
    write_shards([{f"{NAME}é": 1}], tmp_path / "split")
    assert f"{SHOWN}é" in cli("info", tmp_path / "split").output
    assert SHOWN in cli("verify", tmp_path / NAME, ok=False).output


def test_log_lines_too():
    record = logging.makeLogRecord({"msg": "%s at http://h/a?sig=1", "args": (NAME,)})
    assert PlainFormatter().format(record) == f"{SHOWN} at http://h/a"

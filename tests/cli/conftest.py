import json
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from srdw_fast.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, key):
    """Runs srdw-fast in a folder that holds owner.key and owner.key.pub, and checks the exit code."""
    monkeypatch.chdir(tmp_path)
    key.save("owner.key")
    (tmp_path / "owner.key.pub").write_bytes(key.public_pem())

    def run(line, *more, code=0):
        result = CliRunner().invoke(main, [*line.split(), *map(str, more)])
        assert result.exit_code == code, result.output
        fields = json.loads(result.stdout) if "--json" in line and code != 2 else None
        return SimpleNamespace(out=result.stdout, err=result.stderr, json=fields)

    return run

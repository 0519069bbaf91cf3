"""Changed manifests with a right seal. The samples must come out as they were written."""

from functools import partial

from click.testing import CliRunner

from ocl_data import open_shards
from ocl_data.cli import main
from ocl_data.shards import manifest
from tests.fuzz.mutate import mutate_bytes, mutate_json
from tests.fuzz.split import outcome, sealed, write_split
from tests.support.data import assert_same


def run_case(folder, content, samples, rng):
    changed = mutate_json(rng, content)
    data = sealed(changed) if rng.random() < 0.9 else mutate_bytes(rng, sealed(content))
    # It may also lie in `versions/`, where readers look for the history and for a later version.
    place = rng.choice([manifest.NAME] * 4 + [manifest.version_path(n) for n in (1, 3)])
    before = {path: path.read_bytes() for path in folder.rglob("*.json")}
    (folder / place).write_bytes(data)

    def read():
        shards = open_shards(folder)
        assert isinstance(shards.labels, dict)
        left_out = () if "next" in shards.fields else ["next"]
        assert not left_out or not changed.get("columns")
        assert_same(list(shards), [{k: s[k] for k in s if k not in left_out} for s in samples])

    def command(name, *words):
        result = CliRunner().invoke(main, [name, str(folder), *words], catch_exceptions=False)
        assert result.exit_code == 0 or str(folder) in result.output, result.output

    words = rng.choice([["info"], ["log"], ["verify"], ["get", "0000005"]])
    try:
        return outcome(folder, [read, partial(command, *words)])
    finally:
        (folder / place).unlink()
        for path, sound in before.items():
            path.write_bytes(sound)


def prepare(folder):
    content = write_split(folder)
    return partial(run_case, folder, content, list(open_shards(folder)))

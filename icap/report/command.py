"""The commands that train a run again, worked out from its settings."""

import shlex

from icap.rows import method_names
from icap.runs.changes import Values, changed, differing, flat
from icap.runs.flags import as_flags, settings_for
from icap.runs.folder import Run, is_reader
from icap.settings import Settings


def _flags_for(wanted: Settings, dataset: str, base: Settings | None = None) -> Values:
    """Add flags until they give the settings. That takes rounds, as one flag can imply another."""
    given: Values = {} if base else {"dataset": dataset, "preset": wanted.preset}
    while found := differing(flat(wanted), flat(settings_for(given, dataset, base))).keys() - given:
        first = {"seed", "plm"} & found or found  # These two imply the most.
        given |= {key: flat(wanted)[key] for key in sorted(first)}
    return given


def commands_of(run: Run) -> list[str]:
    dataset, rows = run.data_flags.get("dataset", run.settings.dataset), run.rows()
    methods = [name for name in method_names() if name in run.trained and name != "oracle"]
    what: Values = {"method": methods or ["icap"]}
    what |= {"reask": True} if any(row.kind == "reask" for row in rows) else {}
    if len(read := [row for row in rows if run.has_answers(row)]) < len(rows):
        what["read-rows"] = read or ["oracle"]
    if len(dtypes := {*run.dtypes.values()}) == 1 and dtypes != {"float32"}:
        what["dtype"] = min(dtypes)
    where = {"data-dir": folder} if (folder := run.data_flags.get("data-dir")) else {}
    base = changed(run.settings, run.borrowed_with)
    lines = [_flags_for(base, dataset) | where | what]
    if flat(base) != flat(run.settings):  # What it borrowed had another seed or length.
        has_methods = any(name != "enhance" and not is_reader(name) for name in run.borrowed)
        stages = ["enhance"] + ["prompt"] * has_methods + ["read"] * ("oracle" in run.borrowed)
        lines[0] |= {"stage": stages, "read-rows": ["oracle"], "out": "runs/base"}
        variant = {"from": "runs/base", "out": "runs/new"} | _flags_for(run.settings, dataset, base)
        lines.append(variant | what | ({"stage": ["recall", "read"]} if has_methods else {}))
    # A method from a script of the user's own is trained by that script.
    scripts = [own.rpartition(" ")[0] for row in rows if (own := run.source.get(row.family))]
    return [shlex.join(["python", [*scripts, "train.py"][0], *as_flags(line)]) for line in lines]

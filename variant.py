"""`train.py --from RUN`: a new run takes a copy of whatever its flags and code leave unchanged."""

import shutil
from dataclasses import replace
from pathlib import Path

from changes import SOURCE, changed_files, conflicts
from errors import UserError, tell, warn
from files import atomic
from rows import Row
from runs import Run
from settings import Settings


def check_base(base: Run, settings: Settings) -> None:
    base.require("enhance")
    if found := conflicts(["enhance"], base.settings, _as_seeded_in(base, settings)):
        raise UserError(
            f"--from borrows the data and the PLM of {base.path}, but {'; '.join(found)}. "
            "Leave that flag out, or train without --from."
        )


def _as_seeded_in(base: Run, settings: Settings) -> Settings:
    """The PLM and the oracle are borrowed whatever the variant's --train-seed."""
    return replace(settings, train_seed=base.settings.train_seed)


def _copy(base: Run, run: Run, path: Path) -> None:
    if path.is_file():
        with atomic(run.path / path.relative_to(base.path)) as partial:
            shutil.copyfile(path, partial)


def borrow(base: Run, run: Run, methods: list[str]) -> None:
    """Fill a new run's folder. Its record is saved afterwards, so a cut copy starts again."""

    def unchanged(name: str) -> bool:
        same_code = base.sources.get(name) == SOURCE
        return name in base.trained and same_code and not conflicts([name], base.settings, settings)

    settings = run.settings
    run.borrowed = ["enhance"]
    other_oracle = conflicts(["oracle"], base.settings, _as_seeded_in(base, settings))
    if "oracle" in base.trained and not other_oracle:
        run.borrowed.append("oracle")
    names = [*run.borrowed, *filter(unchanged, [name for name in methods if name != "oracle"])]
    for row in base.rows():
        weights_came = row.training in names or row == Row("unprompted")
        answers_came = row.reader in names or ("oracle" in names and unchanged(row.reader))
        if weights_came and answers_came:
            names += [row.reader] if row.reader not in names else []
            for path in base.path.glob(f"predictions/{row}.*.jsonl"):
                _copy(base, run, path)
    for name in names:
        base.require(name)
        _copy(base, run, base.weights_path(name))
    _copy(base, run, base.path / "knowledge.json")
    run.trained = {name: base.trained[name] for name in names}
    run.sources = {name: base.sources[name] for name in names if name in base.sources}
    run.save_history(e for e in base.history() if e["training"] in [*names, *settings.rounds])
    tell(f"borrowed from {base.path}: {', '.join(names)}")
    edited = {f for name in run.borrowed for f in changed_files(run.sources.get(name, {}), SOURCE)}
    if edited:
        warn(
            f"{' and '.join(run.borrowed)} were trained before the changes to "
            f"{', '.join(sorted(edited))}. If those bear on them, train without --from."
        )

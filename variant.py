"""`train.py --from RUN`: a new run takes a copy of whatever its flags and code leave unchanged."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from changes import SOURCE, changed_files, conflicts
from errors import UserError, tell, warn
from files import atomic
from rows import Row
from runs import Run
from settings import Settings


def check_base(base: Run, settings: Settings) -> None:
    """Refuse flags that would change the base's data or its PLM."""
    base.require("enhance")
    settings = replace(settings, train_seed=base.settings.train_seed)  # Any seed can borrow them.
    if found := conflicts(["enhance"], base.settings, settings):
        raise UserError(
            f"--from borrows the data and the PLM of {base.path}, but {'; '.join(found)}. "
            "Leave that flag out, or train without --from."
        )


@dataclass(frozen=True)
class Loan:
    """What a new variant can copy from its base, because its flags and code would not change it."""

    base: Run
    shared: list[str]  # the PLM and perhaps the oracle, which are lent even after an edit
    trainings: list[str]  # those two, and the methods and readers that are unchanged
    rows: list[str]  # the rows whose predictions are copied too

    @staticmethod
    def of(base: Run, run: Run, methods: list[str]) -> "Loan":
        def unchanged(name: str) -> bool:
            same_code = name in base.trained and base.sources.get(name) == SOURCE
            return same_code and not base.differences(run, [name])

        # As with the PLM, another training seed or dtype does not call for another oracle.
        other_oracle = base.differences(run, ["oracle"]).keys() - {"train-seed", "dtype"}
        shared = ["enhance"] + ["oracle"] * ("oracle" in base.trained and not other_oracle)
        names, rows = [*shared, *(n for n in methods if n != "oracle" and unchanged(n))], []
        for row in base.rows():
            has_method = row.training in names or row == Row("unprompted")
            has_reader = row.reader in names or ("oracle" in names and unchanged(row.reader))
            if has_method and has_reader:
                names += [row.reader] if row.reader not in names else []
                rows.append(str(row))
        for name in names:
            base.require(name)
        return Loan(base, shared, names, rows)

    def copy_into(self, run: Run) -> None:
        """Fill a new folder. Its run.json is saved later, so an interrupted copy starts again."""
        base, names = self.base, self.trainings
        paths = [path for row in self.rows for path in base.path.glob(f"predictions/{row}.*.jsonl")]
        paths += [*map(base.weights_path, names), base.path / "knowledge.json"]
        for path in filter(Path.is_file, paths):
            with atomic(run.path / path.relative_to(base.path)) as partial:
                shutil.copyfile(path, partial)
        run.borrowed, run.trained = self.shared, {name: base.trained[name] for name in names}
        run.sources = {name: base.sources[name] for name in names if name in base.sources}
        logged = [*names, *run.settings.rounds]
        run.trained_in = {name: own for name, own in base.trained_in.items() if name in logged}
        run.save_history(entry for entry in base.history() if entry["training"] in logged)
        tell(f"borrowed from {base.path}: {', '.join(names)}")
        if edited := {
            f for n in self.shared for f in changed_files(run.sources.get(n, {}), SOURCE)
        }:
            warn(
                f"{' and '.join(self.shared)} were trained before the changes to "
                f"{', '.join(sorted(edited))}. If those bear on them, train without --from."
            )


def borrow(base: Run, run: Run, methods: list[str]) -> None:
    Loan.of(base, run, methods).copy_into(run)

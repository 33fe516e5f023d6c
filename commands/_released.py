"""Released functions that the commands no longer call. They stay so that old programs work."""

import argparse
from collections.abc import Callable

from checkpoints import Journal
from commands._asking import reader_for, reasoner_for
from commands._estimate import estimate_plan
from commands._plan import plan_command, plan_stages
from commands.train import carry_out
from cost import require_disk
from data import Dataset, Pair
from devices import Machine
from prepare import Draft
from prompter import Chain, Method
from rows import KINDS, Row, recalled_rows
from runs import Run
from settings import Recipe, Settings
from train import optimise


def enhance(run: Run, dataset: Dataset) -> None:
    carry_out(plan_stages(run, dataset, ["enhance"]), run, dataset)


def prompt(run: Run, dataset: Dataset, name: str) -> None:
    carry_out(plan_stages(run, dataset, ["prompt"], methods=[name]), run, dataset)


def recall(run: Run, dataset: Dataset, row: str, for_reader: bool = True) -> None:
    plan = plan_stages(run, dataset, ["recall"], recalled=[row], answered=[row] * for_reader)
    carry_out(plan, run, dataset)


def read(run: Run, dataset: Dataset, row: str) -> None:
    carry_out(plan_stages(run, dataset, ["read"], answered=[row]), run, dataset)


def run_stages(run: Run, dataset: Dataset, args: argparse.Namespace) -> None:
    carry_out(plan_command(run, dataset, args), run, dataset)


def recall_rows(run: Run, methods: list[str], reask: bool) -> list[str]:
    return recalled_rows(run.settings, methods, reask)


def fit(
    run: Run, name: str, method: Method, recipe: Recipe, train: list[Pair], valid: list[Pair]
) -> None:
    method.settings = run.settings
    optimise(name, method, recipe, train, valid, run.machine, Journal(run))


def recaller(
    run: Run, row: str, method: Method, reasking: bool = False
) -> Callable[[list[str]], list[Chain]]:
    recall, scope = KINDS[Row.parse(row).kind].recall, run.scope(reasking)
    return lambda questions: recall(method, questions, scope)


def answer(run: Run, row: str, questions: list[str], chains: list[list[str]]) -> list[str]:
    return [said for _, said in reader_for(run, row)(questions, chains)]


def ask(run: Run, question: str, row: str | None, reasking: bool) -> str:
    return str(reasoner_for(run, row, reasking).ask(question))


def reader_of(row: str) -> str:
    return Row.parse(row).reader


def check_disk(run: Run, dataset: Dataset, args: argparse.Namespace) -> None:
    require_disk(run, plan_command(run, dataset, args).trainings)


def estimate(
    settings: Settings, dataset: Dataset, args: argparse.Namespace, machine: Machine, stages: object
) -> str:
    draft = Draft.of(args.out, settings, dataset, args.method, machine, args.base)
    return estimate_plan(draft, plan_command(draft.run, dataset, args, draft.loan), args.json)

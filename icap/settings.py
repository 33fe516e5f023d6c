"""Everything that decides a run's results, and the presets."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from icap.errors import UserError

SCRATCH = "scratch"  # A model of this name has random weights and one token for each word.
# The authors' files are worded by their template, so do not edit it. Pass --template instead.
AUTHORS_TEMPLATE = "{object} is {relation} of {subject}"
SUBJECT_FIRST = "{relation} of {subject} is {object}"


@dataclass(frozen=True)
class Recipe:
    """How one model is trained. Every model gets AdamW, with a warm-up and a linear decay."""

    lr: float
    epochs: int
    batch: int  # the pairs in one update, counted over all micro-batches and processes
    lengths: tuple[int, int] = (0, 0)  # the number of encoder prompts and of decoder prompts
    min_steps: int = 0  # A model from scratch needs this many updates, however small the data.

    def steps(self, pairs: int, most: int = 0) -> int:
        """Count the updates for this many training pairs. `most` caps the count, unless it is 0."""
        steps = max(math.ceil(pairs / self.batch) * self.epochs, self.min_steps)
        return min(steps, most or steps)


@dataclass(frozen=True)
class Settings:
    """All that decides a run's results. `train.py --help-all` explains each field's flag."""

    # The command passes these to `load_dataset`. From Python, pass them there yourself.
    dataset: str = "world"
    seed: int = 0
    sizes: tuple[int, int, int] = (0, 0, 0)
    template: str = AUTHORS_TEMPLATE
    extra_questions: int = 0
    # The models.
    preset: str = "tiny"
    plm: str = SCRATCH
    reader: str = SCRATCH
    prompter: str = SCRATCH
    width: int = 96
    heads: int = 4
    layers: int = 2
    # Every training. There is a recipe for "enhance", each method, "qa", "oracle" and "reader".
    recipes: dict[str, Recipe] = field(default_factory=dict)
    train_seed: int | None = None
    max_steps: int = 0
    dropout: float = 0.0
    freeze_embeddings: bool = False
    # Enhancement.
    enhance: bool = True
    mask: str = "object"
    filler: bool = True
    scatter: bool = False
    control: str | None = None
    # The methods and the readers. `options` holds what methods declare in `Method.options`.
    steps: int = 0
    projection_std: float = 0.002  # It is small, so the first prompts hardly disturb the PLM.
    plain_projection: bool = False
    stopper_weight: float = 0.1
    freeze_prompter: bool = False
    random_prompter: bool = False
    uniform_prompts: bool = False
    clip_apart: bool = False
    hide_context: bool = False
    swap_names: bool = False
    cite: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def training_seed(self) -> int:
        """The seed of the initial weights, the batch order and the noise, but not of the data."""
        return self.seed if self.train_seed is None else self.train_seed

    @property
    def enhances(self) -> bool:
        """Whether the PLM is trained on the facts. The random-model control would erase them."""
        return self.enhance and self.control != "random-model"

    def recipe(self, name: str) -> Recipe:
        """Return a recipe. `prefix-single` falls back on `prefix`, and a new method on `icap`."""
        for key in (name, name.rpartition("-")[0], "icap"):
            if key in self.recipes:
                return self.recipes[key]
        raise UserError(f"the settings have no recipe for {name}. Start from a preset's settings.")


TINY = Settings(
    projection_std=0.06,  # A prompter from scratch learns to copy sooner with larger prompts.
    hide_context=True,
    recipes={
        "enhance": Recipe(3e-3, 80, 64, (0, 2), min_steps=1000),
        "icap": Recipe(1.5e-3, 5, 32, (6, 2), min_steps=400),
        "prompt": Recipe(0.25, 5, 32, (6, 2), min_steps=400),
        "prefix": Recipe(0.25, 5, 32, (10, 10), min_steps=400),
        "finetune": Recipe(2e-4, 5, 32, min_steps=400),
        "pointer": Recipe(1.5e-3, 4, 32, min_steps=400),
        "qa": Recipe(2e-4, 5, 32, min_steps=400),
        "oracle": Recipe(1e-3, 2, 32, min_steps=180),
        "reader": Recipe(1e-3, 1, 32, min_steps=90),
    },
)
# The world's names share 48 words. Real names do not, so copying them takes longer to learn.
_MIN_STEPS = {"enhance": 1000, "oracle": 1200, "reader": 300}  # Others get 800.
_TINY_ON_REAL_NAMES = replace(
    TINY,
    swap_names=True,
    hide_context=False,  # A real name is too long for a few prompts to carry.
    recipes={
        name: replace(recipe, min_steps=_MIN_STEPS.get(name, 800))
        for name, recipe in TINY.recipes.items()
    },
)

SMALL = Settings(
    preset="small",
    template=SUBJECT_FIRST,
    plm="facebook/bart-base",
    prompter="distilbert/distilroberta-base",
    freeze_embeddings=True,
    filler=False,
    scatter=True,
    recipes={
        "enhance": Recipe(5e-4, 17, 24, (0, 2), min_steps=120),
        "icap": Recipe(1e-4, 5, 8, (6, 2)),
        "prompt": Recipe(6e-2, 5, 8, (10, 4)),
        "prefix": Recipe(3e-2, 5, 8, (10, 10)),
        "finetune": Recipe(4e-5, 5, 8),
        "pointer": Recipe(1e-4, 1, 8, min_steps=360),
        "qa": Recipe(4e-5, 3, 8),
        "oracle": Recipe(1e-4, 3, 8),
        "reader": Recipe(4e-5, 1, 8),
    },
)
# With --no-scatter, enhancement trains the encoder too, so it takes a lower rate.
PLAIN_ENHANCEMENT = Recipe(2e-4, 11, 16)
SMALL_SLICE = (200, 40, 100)  # This slices the paper's datasets. A user's own is used whole.

_POINTER = replace(
    SMALL, preset="pointer", recipes=SMALL.recipes | {"oracle": Recipe(1e-4, 1, 8, min_steps=100)}
)

PAPER = Settings(
    preset="paper",
    plm="facebook/bart-large",
    prompter="FacebookAI/roberta-base",
    dropout=0.1,
    mask="all",
    filler=False,
    stopper_weight=0.0,
    uniform_prompts=True,
    plain_projection=True,
    clip_apart=True,
)
# These values come from the authors' job scripts. They have none for Prefix-Tuning, so it takes
# Prompt-Tuning's values. We chose those for "reader", and the batch size for "qa" except on LoT.
# LoT has no "oracle", because a rule reads its chains.
PAPER_RECIPES = {
    "2wiki": {
        "enhance": Recipe(5e-5, 30, 64),
        "icap": Recipe(8e-5, 70, 32, (30, 30)),
        "prompt": Recipe(8e-3, 70, 32, (80, 80)),
        "finetune": Recipe(4e-5, 40, 32),
        "qa": Recipe(4e-5, 40, 32),
        "oracle": Recipe(4e-5, 10, 32),
    },
    "r4c": {
        "enhance": Recipe(8e-5, 100, 256),
        "icap": Recipe(8e-5, 40, 32, (30, 30)),
        "prompt": Recipe(4e-3, 40, 32, (60, 60)),
        "finetune": Recipe(4e-5, 40, 32),
        "qa": Recipe(4e-5, 40, 32),
        "oracle": Recipe(4e-5, 20, 32),
    },
    "lot": {
        "enhance": Recipe(8e-5, 150, 192),
        "icap": Recipe(8e-5, 50, 128, (60, 60)),
        "prompt": Recipe(4e-3, 50, 128, (80, 80)),
        "finetune": Recipe(4e-5, 30, 128),
        "qa": Recipe(8e-5, 30, 8),
    },
}
MICRO_BATCH = {"tiny": 256, "small": 64, "paper": 32, "pointer": 64}


def preset(name: str, dataset: str) -> Settings:
    """Return the settings of the preset `name` for this dataset."""
    if name == "tiny":
        return TINY if dataset == "world" else _TINY_ON_REAL_NAMES
    if name in ("small", "pointer"):
        settings = SMALL if name == "small" else _POINTER
        if dataset in PAPER_RECIPES:
            settings = replace(settings, sizes=SMALL_SLICE)
        if (name, dataset) == ("pointer", "2wiki"):
            settings = replace(settings, extra_questions=1500)
        return settings
    recipes = PAPER_RECIPES["2wiki"] | PAPER_RECIPES.get(dataset, {})
    ours = {"prefix": recipes["prompt"], "reader": recipes["oracle"]}
    ours["pointer"] = SMALL.recipes["pointer"]
    return replace(PAPER, recipes=recipes | ours)

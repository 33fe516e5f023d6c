"""Every choice that decides a run's results, and the presets: the models, rates and epochs.

Each setting is also a flag of `train.py`. `python train.py --dataset 2wiki` takes `SMALL`.
"""

import math
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from icap.errors import UserError
from icap.files import tidy

SCRATCH = "scratch"  # A model of this name has random weights and one token for each word.
# The authors' files are worded by their template, so do not edit it. Pass --template instead.
AUTHORS_TEMPLATE = "{object} is {relation} of {subject}"
SUBJECT_FIRST = "{relation} of {subject} is {object}"
MOST_STEPS = 512  # No model here could read a chain of more facts.
Values = dict[str, Any]  # settings by the names of their flags, such as {"icap-lr": 1e-4}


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


def _flag(default: Any, text: str, **how: Any) -> Any:
    """Declare a setting and its flag's help. `how` may have `choices`, `least` or `below`."""
    return field(default=default, metadata={"help": text, **how})


@dataclass(frozen=True)
class Settings:
    """All that decides a run's results. The fields with no help have their flags in `train.py`."""

    # The command passes these to `load_dataset`. From Python, pass them there yourself.
    dataset: str = "world"
    seed: int = 0
    sizes: tuple[int, int, int] = (0, 0, 0)
    template: str = _flag(AUTHORS_TEMPLATE, "the wording of a triple", type=tidy)
    # The models.
    preset: str = "tiny"
    plm: str = SCRATCH
    reader: str = _flag(SCRATCH, "the BART that answers (default: the same as --plm)")
    prompter: str = _flag(SCRATCH, "the RoBERTa or BERT that writes the prompts")
    width: int = _flag(96, "the width of models from scratch", least=1)
    heads: int = _flag(4, "their number of attention heads", least=1)
    layers: int = _flag(2, "their number of layers in an encoder or a decoder", least=1)
    prefix_space: bool = _flag(False, "give a first word the token that it has in a sentence")
    # Every training. There is a recipe for "enhance", each method, "qa", "oracle" and "reader".
    recipes: dict[str, Recipe] = field(default_factory=dict)
    train_seed: int | None = None
    max_steps: int = _flag(0, "stop each training after this many updates (0: no limit)")
    dropout: float = _flag(0.0, "the dropout rate of whatever is trained", below=1)
    freeze_embeddings: bool = _flag(False, "never train token embeddings")
    # Enhancement.
    enhance: bool = _flag(True, "make the PLM memorise the facts first")
    mask: str = _flag("object", "what enhancement masks", choices=["object", "all", "items"])
    filler: bool = _flag(True, "in enhancement, bury each cloze in random words")
    scatter: bool = _flag(False, "enhance as suits a pretrained PLM, in place of --filler")
    control: str | None = _flag(None, "reset the PLM", choices=["random-model", "random-embedding"])
    # The methods and the readers. `options` holds what methods declare in `Method.options`.
    train_hops: int = _flag(0, "after enhancement, train on chains of up to this many facts")
    train_questions: int = _flag(0, "after enhancement, train on this many questions")
    steps: int = _flag(0, "facts in a chain (0: as the dataset needs)", below=MOST_STEPS + 1)
    beams: int = _flag(1, "the width of the search for a fact (1: greedy)", least=1, below=1025)
    # The spread is small, so that the first prompts hardly disturb the PLM.
    projection_std: float = _flag(0.002, "the spread of the projection's initial weights")
    plain_projection: bool = _flag(False, "use PyTorch's default linear layer as the projection")
    stopper_weight: float = _flag(0.1, "the weight of the stopper's loss (0: no stopper)")
    freeze_prompter: bool = _flag(False, "train only the slots, projection and stopper")
    random_prompter: bool = _flag(False, "keep the prompter's shape but not its weights")
    copy_embeddings: bool = _flag(False, "start a prompter from scratch with the PLM's embeddings")
    uniform_prompts: bool = _flag(False, "start Prompt-Tuning from noise, not from words")
    clip_apart: bool = _flag(False, "clip the projection and the stopper separately")
    hide_context: bool = _flag(False, "hide the context from the PLM in half of iCAP's training")
    swap_names: bool = _flag(False, "vary the names that models would learn by heart")
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """From Python too, a misspelt choice is refused, and is not taken for another one."""
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value not in (None, *setting.metadata.get("choices", [value])):
                raise UserError(f"{setting.name} must be one of {setting.metadata['choices']}")

    @property
    def training_seed(self) -> int:
        """The seed of the initial weights, the batch order and the noise, but not of the data."""
        return self.seed if self.train_seed is None else self.train_seed

    @property
    def enhances(self) -> bool:
        """Whether the PLM is trained on the facts. The random-model control would erase them."""
        return self.enhance and self.control != "random-model"

    @property
    def has_stopper(self) -> bool:
        """A stopper whose loss has no weight learns nothing, so it is not used."""
        return self.stopper_weight > 0

    @property
    def copies_embeddings(self) -> bool:
        """Only two models from scratch have the same words and width, so only they can share."""
        from_scratch = self.plm == self.prompter == SCRATCH
        return self.copy_embeddings and from_scratch and not self.random_prompter

    def recipe(self, name: str) -> Recipe:
        """Return a recipe. `prefix-single` falls back on `prefix`, and a new method on `icap`."""
        for key in (name, name.rpartition("-")[0], "icap"):
            if key in self.recipes:
                return self.recipes[key]
        raise UserError(f"the settings have no recipe for {name}. Start from a preset's settings.")

    def values(self) -> Values:
        values: Values = asdict(self) | self.options | {"train_seed": self.training_seed}
        for name, recipe in values.pop("recipes").items():
            values |= {f"{name}-{part}": value for part, value in recipe.items()}
        return {flag(name): value for name, value in values.items() if name != "options"}

    def with_values(self, values: Values) -> "Settings":
        """Undo `values`. A flag that these settings lack is ignored."""

        def updated(olds: Values, prefix: str = "") -> Values:
            new = {name: values.get(flag(prefix + name), old) for name, old in olds.items()}
            return {name: tuple(v) if isinstance(v, list) else v for name, v in new.items()}

        recipes = {name: Recipe(**updated(vars(r), f"{name}-")) for name, r in self.recipes.items()}
        nested: Values = {"recipes": recipes, "options": updated(self.options)}
        return Settings(**updated(vars(self)) | nested)


def flag(name: str) -> str:
    return name.replace("_", "-")


TINY = Settings(
    projection_std=0.06,  # A prompter from scratch learns to copy sooner with larger prompts.
    hide_context=True,
    copy_embeddings=True,
    recipes={
        "enhance": Recipe(3e-3, 80, 64, (0, 2), min_steps=1000),
        "icap": Recipe(1.5e-3, 5, 32, (6, 2), min_steps=400),
        "prompt": Recipe(0.1, 5, 32, (6, 2), min_steps=400),
        "prefix": Recipe(0.1, 5, 32, (10, 10), min_steps=400),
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
    copy_embeddings=False,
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
    prefix_space=True,
    freeze_embeddings=True,
    filler=False,
    scatter=True,
    beams=4,
    stopper_weight=0.3,
    recipes={
        "enhance": Recipe(5e-4, 17, 24, (0, 2), min_steps=120),
        # At a higher rate, the prompter can collapse to a constant, and its stopper with it.
        "icap": Recipe(5e-5, 5, 8, (6, 2)),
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
PAPER_DATASETS = ("2wiki", "r4c", "lot")
# These are the recipes of the authors' job scripts, with a column for each of those datasets. LoT's
# "oracle" is unused, because a rule reads its chains.
_AUTHORS_RECIPES: dict[str, list[Any]] = {
    "enhance": [(5e-5, 30, 64), (8e-5, 100, 256), (8e-5, 150, 192)],
    "icap": [(8e-5, 70, 32, (30, 30)), (8e-5, 40, 32, (30, 30)), (8e-5, 50, 128, (60, 60))],
    "prompt": [(8e-3, 70, 32, (80, 80)), (4e-3, 40, 32, (60, 60)), (4e-3, 50, 128, (80, 80))],
    "finetune": [(4e-5, 40, 32), (4e-5, 40, 32), (4e-5, 30, 128)],
    "qa": [(4e-5, 40, 32), (4e-5, 40, 32), (8e-5, 30, 8)],
    "oracle": [(4e-5, 10, 32), (4e-5, 20, 32), (4e-5, 10, 32)],
}
MICRO_BATCH = {"tiny": 256, "small": 64, "paper": 32, "pointer": 64}
PRESETS = list(MICRO_BATCH)


def preset(name: str | None, dataset: str, scatter: bool = True) -> Settings:
    """Return the settings of a preset for this dataset. With no name, take its default one."""
    name = name or ("tiny" if dataset == "world" else "small")
    if name not in PRESETS:
        raise UserError(f"there is no preset {name}. Choose from: {', '.join(PRESETS)}.")
    if name == "tiny":
        return TINY if dataset == "world" else _TINY_ON_REAL_NAMES
    small = replace(SMALL, sizes=SMALL_SLICE) if dataset in PAPER_DATASETS else SMALL
    if not scatter:
        small = replace(
            small, scatter=False, recipes=small.recipes | {"enhance": PLAIN_ENHANCEMENT}
        )
    if name == "small":
        return small
    if name == "pointer":
        recipes = small.recipes | {"oracle": Recipe(1e-4, 1, 8, min_steps=100)}
        return replace(small, preset=name, recipes=recipes)
    column = PAPER_DATASETS.index(dataset) if dataset in PAPER_DATASETS else 0
    recipes = {training: Recipe(*row[column]) for training, row in _AUTHORS_RECIPES.items()}
    # The authors' repository has no script for these three, so we chose their recipes.
    ours = {"prefix": recipes["prompt"], "reader": recipes["oracle"]}
    return replace(PAPER, recipes=recipes | ours | {"pointer": SMALL.recipes["pointer"]})

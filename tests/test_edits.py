"""The code that you read is the code that runs: each of these edits changes what it bears on."""

import json
import multiprocessing
import shutil

import pytest
from conftest import ROOT, SMOKE, contents, copy_source

from icap import source
from icap.runs import Run

pytestmark = pytest.mark.slow

PLM = "plm/model.safetensors"
ICAP = "weights/icap.safetensors"
CHAINS = "predictions/icap.test.jsonl"
CUT_CHAINS = "predictions/icap-stopper.test.jsonl"
READER = "weights/reader-icap-stopper.safetensors"
FLAGS = [*SMOKE, "--scatter", "--read-rows", "icap-stopper"]

# Each line has the file, the old and the new text, and the file of the run that has to change.
ON_THE_SAME_PLM = {
    "the loss": ("prompter.py", 'labels, reduction="sum"', 'labels, reduction="mean"', ICAP),
    "the stopper's label": ("data.py", "last=j + 1 == len(example.chain)", "last=j == 0", ICAP),
    "the stopper's weight": ("prompter.py", "self.settings.stopper_weight * F", "0 * F", ICAP),
    "the stopper's rule": ("prompter.py", "if stop > STOP_ABOVE:", "if j == 2:", CUT_CHAINS),
    "the schedule": ("train.py", "peak * schedule(step, steps)", "peak", ICAP),
    "the optimiser": ("train.py", "weight_decay=0.0", "weight_decay=0.5", ICAP),
    "clipping": ("train.py", "(weights, 1.0)", "(weights, 1e-9)", ICAP),
    "the prompter's context": (
        "prompter.py",
        "prompter_tokenizer.join(context) for",
        "prompter_tokenizer.join(context[:1]) for",
        ICAP,
    ),
    "the context in recall": (
        "prompter.py",
        "[(questions[i], *chains[i].facts) for",
        "[(questions[i],) for",
        CHAINS,
    ),
    "the pairs": ("data.py", "*example.chain[:j])", "*example.chain[:j][-1:])", ICAP),
    "the place of the prompts": (
        "model.py",
        "ENCODER_PROMPTS_AT = 1",
        "ENCODER_PROMPTS_AT = -1",
        ICAP,
    ),
    "decoding": ("model.py", "(states).max(1)", "(states).min(1)", CHAINS),
    "the number of steps": (
        "evaluate.py",
        "batch, scope.steps, scope.limit",
        "batch, 1, 9",
        CHAINS,
    ),
    "the reader's start": ("train.py", 'row == "qa" else "oracle"', 'row else "oracle"', READER),
    "the reader's input": (
        "evaluate.py",
        "return [text for text, _ in outputs]",
        "return [context[0] for context in contexts]",
        CUT_CHAINS,
    ),
    "the parts": ("prompter.py", "limit=dataset.limit(plm.tokenizer.encode)", "limit=1", CHAINS),
    "a metric": ("evaluate.py", "= all(hits)", "= not all(hits)", "results.json"),
    "a recipe": ("settings.py", '"icap": Recipe(1.5e-3', '"icap": Recipe(3e-3', ICAP),
    "a default": ("settings.py", "hide_context=True", "hide_context=False", ICAP),
}
WITH_ANOTHER_PLM = {
    "the loss, in enhancement": (
        "prompter.py",
        'labels, reduction="sum"',
        'labels, reduction="sum", label_smoothing=0.5',
        PLM,
    ),
    "enhancement's pairs": ("data.py", "else forms[-1:]", "else forms[:1]", PLM),
    "enhancement's recipe": ("settings.py", "Recipe(3e-3, 80", "Recipe(1e-3, 80", PLM),
    "enhancement's model": (
        "train.py",
        "        pairs = data.enhance_pairs(",
        "        plm.decoder.requires_grad_(False); pairs = data.enhance_pairs(",
        PLM,
    ),
    "the oracle's start": (
        "train.py",
        "return describe_reader(parts).build()",
        "return deepcopy(parts.plm)",
        "weights/oracle.safetensors",
    ),
}

_COMMAND = """
import os, runpy, sys
os.chdir(root)
sys.path[:] = [root, *(path for path in sys.path if not path.startswith(ours) or "site-" in path)]
sys.stdout = sys.stderr = open("output.txt", "w", buffering=1)
sys.argv = words
__import__("torch").set_num_threads(1)
runpy.run_path(words[0], run_name="__main__", init_globals={})
"""


def python(root, *words):
    """Run a script in a copy of the source, and return its output. torch is loaded only once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    names = {"root": str(root), "ours": str(ROOT), "words": list(map(str, words))}
    process = context.Process(target=exec, args=(_COMMAND, names))
    process.start()
    process.join()
    return (root / "output.txt").read_text()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = copy_source(tmp_path_factory.mktemp("unedited"))
    assert "| icap " in python(root, "train.py", *FLAGS)
    return root


@pytest.fixture
def root(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "checkout")


def edit(path, old, new):
    text = path.read_text("utf-8")
    assert text.count(old) == 1
    path.write_text(text.replace(old, new), "utf-8")


def differs(root, folder, name):
    return (root / "runs/world" / name).read_bytes() != (root / folder / name).read_bytes()


@pytest.mark.parametrize("name", ON_THE_SAME_PLM)
def test_an_edit_takes_effect_in_a_variant(root, name):
    file, old, new, result = ON_THE_SAME_PLM[name]
    edit(root / file, old, new)
    assert "| icap " in python(root, "train.py", *FLAGS, "--from", "runs/world", "--out", "NEW")
    assert differs(root, "NEW", result) and not differs(root, "NEW", PLM)


@pytest.mark.parametrize("name", ["the prompter's context", "the place of the prompts"])
def test_an_ablation_survives_every_command_and_a_wrong_picture_is_left_out(root, name):
    edit(root / ON_THE_SAME_PLM[name][0], *ON_THE_SAME_PLM[name][1:3])
    assert "Answer:" in python(root, "evaluate.py", "runs/world", "--ask", "Who is")
    assert "Trained under other code" in python(root, "evaluate.py", "runs/world", "--probe")
    assert "Wrote" in python(root, "evaluate.py", "runs/world", "--report", "page.html")
    page = (root / "page.html").read_text("utf-8")
    assert "Trained under other code" in page and "the mean prompt" not in page
    assert ("</span> | " in page) == (name == "the place of the prompts")  # a picture with a fact


@pytest.mark.parametrize("name", WITH_ANOTHER_PLM)
def test_an_edit_to_what_a_variant_copies_takes_effect_in_a_new_run(root, name):
    file, old, new, result = WITH_ANOTHER_PLM[name]
    edit(root / file, old, new)
    assert "runs/world-2: " in python(root, "train.py", *FLAGS)
    assert differs(root, "runs/world-2", result)


def test_an_edit_to_a_comment_trains_nothing(root):
    before = contents(root / "runs/world")
    edit(root / "prompter.py", "# A softmax needs", "# The softmax needs")
    edit(root / "model.py", "Decode greedily.", "Decode.")
    assert "runs/world: " in python(root, "train.py", *FLAGS)
    assert contents(root / "runs/world") == before


NOTEBOOK = """
import pathlib, runpy, sys, train
name, old, new, *flags = sys.argv[1:]
del sys.modules["train"]
for folder in ("first", "second"):
    sys.argv = ["train.py", *flags, "--out", folder]
    try:
        runpy.run_path("train.py", run_name="__main__")
    except SystemExit as stop:
        print(stop.code)
    path = pathlib.Path(name)
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
"""


@pytest.mark.parametrize("name", ["the schedule", "the loss"])
def test_a_notebook_records_the_code_that_ran_or_says_to_restart(root, name):
    """`%run train.py` reads that file again, but not the modules that it imports."""
    file, old, new, result = ON_THE_SAME_PLM[name]
    (root / "notebook.py").write_text(NOTEBOOK)
    output = python(root, "notebook.py", file, old, new, *FLAGS)
    if file == "prompter.py":
        assert "prompter.py changed after Python imported it" in output and "Restart" in output
        assert not (root / "second").exists()
    else:
        assert differs(root, "second", result) and not differs(root, "first", result)
        assert source.differing(*(Run.open(root / n).source for n in ("first", "second"))) == [file]


SCRIPT = """
import at_the_top, prompter, train

class Mine(prompter.ICap):
    options = {"size": 2}

    def prompt(self, contexts):
        from helpers import in_a_function
        return super().prompt(contexts)

def unused():
    import never_imported

prompter.METHODS["mine"] = Mine
train.main()
"""


@pytest.mark.parametrize("name", ["at_the_top.py", "helpers/in_a_function.py", "mine.py"])
def test_the_modules_that_a_script_imports_are_source_too(root, name):
    (root / "helpers").mkdir()
    for helper in ("at_the_top.py", "helpers/in_a_function.py", "never_imported.py"):
        (root / helper).write_text("size = 2\ntoken = 'a secret'\n")
    (root / "mine.py").write_text(SCRIPT)
    command = ["mine.py", *SMOKE, "--method", "mine", "--read-rows", "oracle", "--out", "a"]
    assert "hiding the context" in python(root, *command)
    assert "hiding the context" in python(root, "evaluate.py", "a")
    edit(root / "never_imported.py", "2", "3")
    assert "| mine " in python(root, *command)
    edit(root / name, "2", "3")
    assert f"error: a was trained under other code ({name})" in python(root, *command)
    python(root, *command, "--from", "a", "--out", "NEW")
    (side,) = json.loads(python(root, "evaluate.py", "a", "NEW", "--compare", "--json"))["others"]
    assert (side["code_changed"], side["diff"]) == ([name], {})
    assert side["changed"] == ({"--size": [2, 3]} if name == "mine.py" else {})
    assert not any(
        b"a secret" in file or b"class Mine" in file for file in contents(root / "NEW").values()
    )


def test_a_method_in_the_scripts_folder_is_source(root):
    (root / "scripts").mkdir()
    (root / "scripts/mine.py").write_text("import train\nsize = 2\ntrain.main()")
    for out, size in (("a", "3"), ("b", "4")):
        assert "| icap " in python(
            root, "scripts/mine.py", *FLAGS, "--train-seed", size, "--out", out
        )
        (root / "scripts/mine.py").write_text(f"import train\nsize = {size}\ntrain.main()")
    assert "other code (scripts/mine.py)" in python(root, "scripts/mine.py", *FLAGS, "--out", "a")
    assert "differ in scripts/mine.py" in python(root, "evaluate.py", "a", "b")


def test_a_spare_copy_that_nothing_imports_is_no_source(root):
    (root / "icap/search_old.py").write_text("token = 'a secret'")
    assert "runs/world: " in python(root, "train.py", *FLAGS)
    python(root, "train.py", *FLAGS, "--from", "runs/world", "--out", "NEW")
    python(root, "evaluate.py", "runs/world", "NEW", "--compare", "--report", "NEW/page.html")
    files = contents(root / "NEW")
    assert "page.html" in files and not any(b"a secret" in file for file in files.values())


EDITED_MEANWHILE = """
import pathlib, sys, time
sys.dont_write_bytecode = False
import train, mine
time.sleep(0.02)
pathlib.Path("mine.py").write_text("size = 3")
train.main(sys.argv[1:])
"""


def test_a_users_module_that_was_edited_after_its_import_is_refused(root):
    (root / "mine.py").write_text("size = 2")
    (root / "notebook.py").write_text(EDITED_MEANWHILE)
    assert "mine.py changed after Python imported it" in python(root, "notebook.py", *FLAGS)

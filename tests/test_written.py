"""Written procedures, in the forms that people write them."""

import json
import re

import pytest

import lap_nb
from lap_nb import LapError
from lap_nb.cli.main import main
from lap_nb.problem.dataset import Action, Dataset, Step, Video
from lap_nb.written.procedures import dataset_procedures, read_written, with_unfilmed

STEPS = ("Boil the water", "Add 1.5 spoons of tea", "Pour the milk")
A, B, C = STEPS
NUMBERED = f"1. {A}\n2. {B}\n3. {C}\n"
BULLETS = f"- {A}\n- {B}\n- {C}\n"
NEEDS = "- water\n- tea\n- milk\n"
PREAMBLE = "My aunt makes this every day at four o'clock, whatever the weather,\nand so do I.\n"
MARKERS = [
    "{n}. ", "{n}) ", "{n}.", "({n}) ", "{n}: ", "{n} - ", "{n}.\t", "0{n}. ", "1. ", "{n}.\u00a0", "{n}、",
    "Step {n}: ", "STEP {n} - ", "Step {n}\n", "**Step {n}:** ", "**{n}.** ", "### Step {n}: ", "## {n}. ",
    "- ", "* ", "+ ", "-", "• ", "•\t", "– ",
    "- [ ] ", "- [x] ", "[ ] ", "☐ ", "{n}. [X] ", "    - ", "\t{n}. ",
    "> {n}. ", "- Step {n}: ", "",
]  # fmt: skip
FORMS = {
    "sections": f"# Tea\n\n{PREAMBLE}\n## Ingredients\n{NEEDS}\n## Method\n{NUMBERED}\n## Notes\n- hot",
    "all bullets": f"# Tea\n## Equipment\n- pot\n- mug\n## Ingredients\n{NEEDS}## Directions\n{BULLETS}",
    "numbered ingredients": f"# Tea\n## Ingredients\n1. water\n2. tea\n## Steps\n{NUMBERED}",
    "flat headings": f"# Tea\n# Ingredients\n{NEEDS}# Instructions\n{NUMBERED}",
    "no blank lines": f"Tea\nIngredients:\n{NEEDS}Method:\n{NUMBERED}Tips:\n- hot",
    "capitals": f"Tea\n\nServes 2\n\nINGREDIENTS\nwater\ntea\n\nMETHOD\n{NUMBERED}\nEnjoy!",
    "underlined": f"Tea\n===\n\nIngredients\n-----------\n{NEEDS}\nSteps\n-----\n{BULLETS}",
    "bold labels": f"# Tea\n**Ingredients**\n{NEEDS}**Method:**\n{BULLETS}",
    "a sentence as label": f"# Tea\nFor this you will need:\n{NEEDS}\nThen follow these steps:\n{BULLETS}",
    "no heading for steps": f"# Tea\nIngredients:\n{NEEDS}\n{NUMBERED}",
    "no headings at all": f"# Tea\n{NEEDS}\n{NUMBERED}",
    "amounts": f"# Tea\n- 2 cups of water\n- ½ cup of milk\n- tea\n\nNow make it.\n\n{BULLETS}",
    "an unusual heading": f"# Tea\n## Ingredients\n{NEEDS}## Let's brew\n{BULLETS}",
    "grouped ingredients": f"Tea\n\nIngredients:\nBrew:\n- tea\nTo serve:\n- milk\n\nMethod:\n{BULLETS}",
    "parts": f"# Tea\n## Method\n### Brew\n1. {A}\n2. {B}\n### Finish\n1. {C}",
    "numbers carry on": f"# Tea\n1. {A}\n2. {B}\n\nWait for a while.\n\n## At the table\n3. {C}",
    "details": f"# Tea\n1. {A}\n   - fresh\n   - cold\n2. {B}\n\n   Not more.\n3. {C}",
    "wrapped": f"# Tea\n1. Boil\n   the water\n2. Add 1.5 spoons\nof tea\n3. {C}",
    "markup": f"# Tea\n1. **Boil** the `water` ![a pot](pot.jpg)\n2. {B}\n3. Pour the [milk](milk.md)",
    "hidden": f"---\ntags:\n- hot\n- drink\n---\n# Tea\n<!--\n1. Shop\n-->\n{NUMBERED}\n```\n1. code\n```",
    "a table": f"# Tea\n## Ingredients\n| What | Much |\n|---|---|\n| tea | 1 |\n\n## Method\n{NUMBERED}",
    "an outline": f"- Tea\n  1. {A}\n  2. {B}\n  3. {C}",
    "paragraphs": f"# Tea\n{PREAMBLE}\n## Method\n{A}\n\n{B}\n\n{C}",
    "spanish": f"# Tea\n## Ingredientes\n{NEEDS}## Preparación\n{BULLETS}",
    "steps from zero": f"Tea\n0. {A}\n1. {B}\n2. {C}",
    "ingredients with no amounts": f"# Tea\n{NEEDS}\nAnd now.\n\n{BULLETS}",
    "unknown headings": f"# Tea\n## Sastojci\n{NEEDS}## Priprema\n{BULLETS}## Savjeti\n- Drink the tea hot",
    "Finnish": f"# Tea\n## Ainekset\n1. water\n2. tea\n## Ohje\n{NUMBERED}## Vinkit\n- Hot",
    "facts first": f"# Tea\n## Timing\n- 5 minutes\n- 2 cups\n## Steps\n{NUMBERED}## With\n- Jam\n- Egg",
    "no list": f"# Tea\n* 1 pot\n* tea\n* milk\n\n{A}\n\n{B}\n\nTo finish:\n\n{C}\n\nSource: my aunt",
    "a list within a step": f"# Tea\n- [ ] {A}\n- [ ] {B}\n    1. black\n    2. green\n- [ ] {C}",
    "details by one space": f"# Tea\n- {A}\n - fresh\n - cold\n- {B}\n- {C}",
    "a warning between": f"# Tea\n## Steps\n1. {A}\n2. {B}\n\n**Warning**\n\nIt is hot.\n\n3. {C}",
    "a protocol": f"Tea\n\nMaterials:\n\n{NEEDS}\nWhat we did:\n\n{NUMBERED}",
    "no space after #": f"#Tea\n##Materials\n{NEEDS}##Procedure\n{BULLETS}",
    "all in front matter": f"---\ntitle: 'Tea'\ningredients:\n{NEEDS}directions:\n{BULLETS}---\nNice.",
    "a title in front matter": f'+++\ntitle = "Tea"\n+++\n## Steps\n{NUMBERED}',
    "a recipe on the side": f"# Tea\n## Steps\n{BULLETS}### Syrup\n"
    "#### Ingredients\n- sugar\n#### Method\n- Melt\n- Cool",
}


@pytest.fixture
def read(tmp_path):
    def read(text, name="recipe.md", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_written(tmp_path / name)

    return read


@pytest.mark.parametrize("marker", MARKERS)
def test_every_marker_gives_the_same_steps(read, marker):
    lines = [marker.format(n=n) + step for n, step in enumerate(STEPS, 1)]
    (tea,) = read("# Tea\n\n" + "\n".join(lines))
    assert (tea.task, tea.steps, tea.edges) == ("Tea", STEPS, ((0, 1), (1, 2)))


@pytest.mark.parametrize("form", FORMS)
def test_every_layout_gives_the_same_steps(read, form):
    assert [(one.task, one.steps) for one in read(FORMS[form])] == [("Tea", STEPS)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_from_windows(read, encoding):
    (one,) = read("Café\r\n\r\n• Sauté it\r\n• Serve it\r\n", "notes.txt", encoding)
    assert (one.task, one.steps) == ("Café", ("Sauté it", "Serve it"))


@pytest.mark.parametrize(
    "text",
    [
        f"# Drinks\n{PREAMBLE}## Contents\n- Tea\n- Cocoa\n## Tea\n{NUMBERED}## Cocoa\n- Warm\n- Stir",
        f"# Drinks\n## 1. Tea\n{BULLETS}## 2. Cocoa\n- Warm\n- Stir",
        f"# Tea\n## Ingredients\n{NEEDS}## Steps\n{BULLETS}# Cocoa\n## Steps\n1. Warm\n2. Stir",
        f"# Tea\n\n{A}\n\n{B}\n\n{C}\n\n# Cocoa\nWarm\nStir",
        f"Drinks\n\nTea\n{NUMBERED}\nCocoa\n1. Warm\n2. Stir",
        f"Tea:\n{BULLETS}Cocoa:\n- Warm\n- Stir",
        f"Tea\nIngredients:\n{NEEDS}Steps:\n{BULLETS}\nCocoa\nTools:\n- milk\nSteps:\n- Warm\n- Stir",
    ],
)
def test_several_tasks_in_a_file(read, text):
    assert [(one.task, one.steps) for one in read(text)] == [("Tea", STEPS), ("Cocoa", ("Warm", "Stir"))]


def test_steps_keep_their_words(read):
    steps = (
        "Cut 2*3 and 4*5 cm",
        "Type <name> & press",
        "2-3 eggs go in",
        "Add:\n   - salt\n   - oil",
        "切る",
    )
    (one,) = read("".join(f"{n}. {step}\n" for n, step in enumerate(steps, 1)))
    assert (one.task, one.steps) == ("recipe", (*steps[:3], "Add: salt; oil", "切る"))


def test_what_was_passed_over_is_shown(read):
    (tea,) = read(
        f"# Tea\n## Ingredients\n{NEEDS}## Steps\n1. {A}\n   - fresh\n2. {B}\n\nWait a bit.\n\n4. {C}"
    )
    assert tea.notes == (
        "not steps: the list of 3 at line 3, under 'Ingredients'",
        "not steps: what is indented under line 7",
        "not a step: line 11",
        "the numbers jump from 2 to 4 at line 13",
    )
    assert "2. Add 1.5 spoons of tea" in repr(tea) and tea.notes[0] in repr(tea)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        (f"# Tea\n{PREAMBLE}", "no list of two steps"),
        (f"# Tea\n## Ingredients\n{NEEDS}", "no list of two steps"),
        (f"# Drinks\n**Tea**\n{NUMBERED}**Cocoa**\n1. Warm\n2. Stir", "can be read in two ways"),
        (f"1. {A}\n3. {C}\n2. {B}", "line 3: step 2 follows step 3"),
        (f"# Tea\n{NUMBERED}# tea\n{NUMBERED}", "two tasks called"),
        ("- stir\n" * 201, "the limit is 200"),
        ("x" * 250_001, "over 250 KB"),
    ],
    ids=lambda value: value[:20],
)
def test_unclear_text_is_refused_with_its_reason(read, text, message):
    with pytest.raises(LapError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "task", "steps"),
    [
        ("Making saline\nWeigh it.\nNote: be exact.\n- Stir.\nLabel it.", "Making saline", 4),
        ("Weigh it\nStir it\nLabel it", "notes", 3),
        ("Boil Water\nDrop Teabag\nPour Milk", "notes", 3),
        ("- Open the lid\n- 2 minutes at full speed\n- 5 minutes on ice", "notes", 3),
        ("- Jack: raise the car\n- Wheel: swap it\n- Nuts: tighten them", "notes", 3),
        (
            "# 茶\n## 原料\n- 茶叶\n- 开水\n## 用量\n- 茶叶 5 克\n- 开水 1 杯\n"
            "## 操作\n- 把茶叶放进杯子里\n- 倒入开水并等待",
            "茶",
            2,
        ),
        ("# Tea\n1. Boil\n2. Slide <!-- left\n3. For the pot, warm it\n   - well\n4. Pour", "Tea", 4),
    ],
)
def test_structure_decides(read, text, task, steps):
    assert [(one.task, len(one.steps)) for one in read(text, "notes.txt")] == [(task, steps)]


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("# Tart\n## Pastry\n1. Rub\n2. Roll\n## Filling\n1. Beat\n2. Pour it on the pastry", ([4], [2, 2])),
        (f"# Tea\n## Steps\n{NUMBERED}## Syrup\n1. Melt\n2. Cool", ([3], [5])),
        (
            "# Pizza\n## Dough\n1. Mix\n2. Knead\n## Sauce\n1. Chop\n2. Simmer\n## Oven\n1. Top\n2. Bake",
            ([6], [2] * 3),
        ),
        (
            "# Tea\n1. Boil water\n2. Steep\n## Tipps\n1. Use the softest water\n2. Never steep too long",
            ([4], [2]),
        ),
        ("# Wall\n## Preparation\n- Sand it\n- Wash it\n## Painting\n- Prime it\n- Paint it", ([2], [4])),
        ("# Tea\n- 1 pot\n- 2 cups\n\nBoil it. Pour it. Drink it.", ([3], None)),
        ("# Tea\n- Pot\n- Mug\n\nBoil the water well.\n\nPour it out slowly.", ([2], [2])),
    ],
)
def test_two_readings_are_shown_and_one_flag_chooses(tmp_path, capsys, text, counts):
    (path := tmp_path / "recipe.md").write_text(text)
    assert main(["check", str(path)]) == 1
    assert re.search(r"1: .*\n  2: .*\n.*--reading", capsys.readouterr().err)
    for reading, expected in enumerate(counts, 1):
        assert main(["check", str(path), "--reading", str(reading)]) == (0 if expected else 1)
        if expected:
            assert [len(one.steps) for one in read_written(path, reading=reading)] == expected
    first = read_written(path, reading=1)[0].steps
    assert lap_nb.next_steps(path, f"text:{first[0]}", reading=1).plans[0].names == [*first[1:]]


def test_a_datasets_tasks_choose_between_two_readings(tmp_path):
    (tmp_path / "procedures.md").write_text(
        "# Drinks\n**Tea**\n1. boil\n2. pour\n\n**Cocoa**\n1. warm\n2. pour"
    )
    videos = tuple(Video(task, task, "train", (Step(0, 0, 1),)) for task in ("tea", "cocoa"))
    dataset = Dataset("custom", tuple(map(Action, ("boil", "pour", "warm"))), videos)
    found = dataset_procedures(dataset, tmp_path)
    assert {task: one.actions for task, one in found.items()} == {"tea": (0, 1), "cocoa": (2, 1)}


def graph(edges, **more):
    steps = {"0": "START", "1": "Pour-Pour the milk", "2": "Boil-Boil water", "3": "Add-2 bags", "4": "END"}
    return json.dumps({"steps": steps | more, "edges": edges})


def test_a_graph_is_put_in_an_order_that_it_allows(read):
    (tea,) = read(graph([[0, 2], [0, 3], [2, 1], ["3", "1"], [1, 4]]), "tea.json")
    assert (tea.steps, tea.edges) == (("Boil water", "Add 2 bags", "Pour the milk"), ((0, 2), (1, 2)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (graph([[1, 2], [2, 3], [3, 1]]), "has a cycle: 1 "),
        (graph([[2, 2]]), "has a cycle: 2 "),
        (graph([[1, 9]]), "names step 9"),
        (graph([[1, 2, 3]]), "is not a pair"),
        (graph([], **{"5": None}), "step 5 has no text"),
        ('{"steps": {"1": "a", "1": "b", "2": "c"}, "edges": []}', "twice"),
        ('{"steps": {}, "edges": []}', "fewer than two"),
        ("[]", "is not a task graph"),
        ("", "is empty"),
    ],
)
def test_a_bad_graph_gets_one_error(read, text, message):
    with pytest.raises(LapError, match=message):
        read(text, "tea.json")


def test_procedures_beside_a_dataset(tmp_path):
    actions = (Action("stir", "cocoa"), Action("stir", "hot tea"), Action("boil", "hot tea", "Boil water"))
    dataset = Dataset("custom", actions, (Video("a", "hot tea", "train", (Step(2, 0, 1), Step(1, 1, 2))),))
    assert dataset_procedures(dataset, tmp_path) == {}
    path = tmp_path / "procedures.md"
    path.write_text("# Hot Tea\n1. Stir.\n2. boil water\n3. Stir\n# Toast\n1. Slice\n2. Grill")
    whole = with_unfilmed(dataset, tmp_path)
    assert whole.actions == (*actions, Action("Slice", "Toast", "Slice"), Action("Grill", "Toast", "Grill"))
    found = dataset_procedures(whole, tmp_path)
    assert {task: one.actions for task, one in found.items()} == {"hot tea": (1, 2, 1), "Toast": (3, 4)}

    path.write_text("# Hot tea\n1. Boyl\n2. Stir")
    with pytest.raises(LapError, match="'Boyl' of 'hot tea' is no action.*'boil'"):
        dataset_procedures(dataset, tmp_path)
    path.write_text("# Hot tee\n1. Boil\n2. Stir")
    with pytest.raises(LapError, match="Did you mean 'hot tea'"):
        with_unfilmed(dataset, tmp_path)

"""Builders for a synthetic `custom` dataset and random text models that need no download."""

import json

import numpy as np
import torch

from lap_nb.datasets.custom import inspect_folder

ACTIONS = [
    "boil water",
    "drop teabag",
    "grind beans",
    "pour milk",
    "slice bread",
    "spread jam",
    "stir cup",
    "warm toast",
]
ORDERS = {"drink": [[0, 1, 3, 6], [2, 0, 6, 3]], "snack": [[4, 7, 5, 6], [7, 4, 6, 5]]}
SECONDS_A_STEP = 12


def write_dataset(folder, videos=24, splits=("train", "train", "train", "train", "val", "test")):
    """Videos of four steps, whose features show the action under way plus noise."""
    random, rows = np.random.default_rng(0), ["video,task,split,action,start,end"]
    looks = random.normal(size=(len(ACTIONS), 16))
    (folder / "features").mkdir(parents=True)
    for number in range(videos):
        task = list(ORDERS)[number % 2]
        order, split = ORDERS[task][number // 2 % 2], splits[number // 4 % len(splits)]
        for place, action in enumerate(order):
            start = SECONDS_A_STEP * place + 2
            rows.append(f"v{number:02},{task},{split},{ACTIONS[action]},{start},{start + 8}")
        features = looks[order].repeat(SECONDS_A_STEP, axis=0)
        noisy = features + 0.3 * random.normal(size=features.shape)
        np.save(folder / "features" / f"v{number:02}.npy", noisy.astype(np.float32))
    (folder / "steps.csv").write_text("\n".join(rows) + "\n")
    graphs = [
        {
            "action": name,
            "before": [
                [thing, "is", "untouched"],
                [thing, "lies on", "table"],
                ["hand", "reaches for", thing],
            ],
            "after": [[thing, "has had", verb], [thing, "is", "ready"], ["hand", "leaves", thing]],
            "question": f"What happened to the {thing}?",
            "answer": f"Someone did {name}.",
        }
        for name, (verb, thing) in zip(ACTIONS, map(str.split, ACTIONS), strict=True)
    ]
    (folder / "graphs.json").write_text(
        json.dumps({"format": "lap_nb.state_graphs", "version": 1, "graphs": graphs})
    )


def write_text_models(folder):
    """A one-layer GPT-2 in `folder/gpt2` and a one-layer sentence encoder in `folder/bert`."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import BertConfig, BertModel, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = ByteLevelBPETokenizer()
    words.train_from_iterator(ACTIONS, min_frequency=1, special_tokens=["<end>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words._tokenizer, eos_token="<end>", pad_token="<end>"
    )
    torch.manual_seed(0)
    size = {"vocab_size": len(tokenizer), "initializer_range": 0.3}
    gpt2 = GPT2Config(n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0, **size)
    bert = BertConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, **size
    )
    for name, model in (("gpt2", GPT2LMHeadModel(gpt2)), ("bert", BertModel(bert))):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def tiny_options(folder):
    """Settings under which every method learns the dataset in `folder/data`."""
    return {
        "dataset": "custom",
        "data": str(folder / "data"),
        "cache": str(folder / "cache"),
        "decoder": str(folder / "gpt2"),
        "text_encoder": str(folder / "bert"),
        "captioner_steps": 60,
        "captioner_batch": 16,
        "feature_noise": 0.5,
        "planner_steps": 80,
        "planner_batch": 32,
        "planner_width": 32,
        "hsr_steps": 30,
        "schema_steps": 60,
        "vpn_steps": 60,
        "captions": 5,
    }


def as_arguments(options):
    """`options` as arguments of `lap-nb run`."""
    return [part for name, value in options.items() for part in ("--set", f"{name}={value}")]


def check_folder(folder, **settings):
    """Every error and warning that `lap-nb check` finds in a custom folder."""
    return inspect_folder(folder, decode=True, **settings).problems

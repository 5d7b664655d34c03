"""The tiny dataset as video files, with a random frame encoder."""

import av
import numpy as np
import torch
from tiny import ACTIONS, ORDERS

SECONDS_A_STEP = 4


def write_filmed(folder):
    """Six videos in which each action is a colour. Returns the settings that use them."""
    from transformers import BitImageProcessorPil, Dinov2Config, Dinov2Model

    (folder / "data" / "videos").mkdir(parents=True)
    random, rows = np.random.default_rng(0), ["video,task,split,action,start,end"]
    colours = random.integers(20, 236, (len(ACTIONS), 3))
    orders = [(task, order) for task in ORDERS for order in ORDERS[task]]
    for number, split in enumerate(["train"] * 4 + ["val", "test"]):
        task, order = orders[number % 4]
        for place, action in enumerate(order):
            start = SECONDS_A_STEP * place
            rows.append(f"v{number},{task},{split},{ACTIONS[action]},{start + 1},{start + 3}")
        with av.open(folder / "data" / "videos" / f"v{number}.mp4", "w") as file:
            stream = file.add_stream("mpeg4", rate=1, width=32, height=32)
            for colour in colours[order].repeat(SECONDS_A_STEP, axis=0):
                picture = (colour + random.integers(-20, 20, (32, 32, 3))).astype(np.uint8)
                file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
            file.mux(stream.encode())
    (folder / "data" / "steps.csv").write_text("\n".join(rows) + "\n")
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    Dinov2Model(Dinov2Config(image_size=32, patch_size=16, **shape)).save_pretrained(folder / "encoder")
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    BitImageProcessorPil(**sizes).save_pretrained(folder / "encoder")
    return {"data": str(folder / "data"), "frame_encoder": str(folder / "encoder")}

"""The user's class behind runs/own."""

import torch
from safetensors.torch import load_file, save_file

import lap_nb


class Nearest(lap_nb.Method):
    class Options(lap_nb.Options):
        k: int = 1

    def fit(self, data):
        self.known = {"starts": data.ends()[0].features.mean(1), "plans": data.plans()}

    def plan(self, starts, goals):
        distances = torch.cdist(starts.features.mean(1), self.known["starts"])
        return self.known["plans"][distances.topk(self.options.k, largest=False).indices[:, -1]]

    def save(self, folder):
        save_file(self.known, folder / "known.safetensors")

    def restore(self, folder):
        self.known = load_file(folder / "known.safetensors")

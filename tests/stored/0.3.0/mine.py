"""The user's classes behind runs/parts."""

from difflib import SequenceMatcher
from itertools import pairwise

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize

import lap_nb


class Reciter(lap_nb.Captioner):
    class Options(lap_nb.Options):
        neighbours: int = 5

    def fit(self, data):
        clips, actions = data.steps()
        self.known = {"features": normalize(clips.features.mean(1)), "actions": actions}

    def caption(self, clips):
        likeness = normalize(clips.features.mean(1)) @ self.known["features"].T
        nearest = self.known["actions"][likeness.topk(self.options.neighbours).indices]
        return [[self.descriptions[action] for action in actions] for actions in nearest.tolist()]

    def save(self, folder):
        save_file(self.known, folder / "known.safetensors")

    def restore(self, folder):
        self.known = load_file(folder / "known.safetensors")


class Letters(lap_nb.Matcher):
    def scores(self, captions, descriptions):
        return [[SequenceMatcher(None, said, text).ratio() for text in descriptions] for said in captions]


class Bigram(lap_nb.Planner):
    class Options(lap_nb.Options):
        smoothing: float = 0.01

    def fit(self, data):
        boundary, self.counts = len(data.dataset.actions), {}
        for task, videos in data.sequences().items():
            self.counts[task] = torch.zeros(boundary + 1, boundary + 1)
            for video in videos:
                for before, after in pairwise([boundary, *video, boundary]):
                    self.counts[task][before, after] += 1

    def next_scores(self, histories, task):
        last_steps = [history[-1] for history in histories]
        return (self.counts[task][last_steps] + self.options.smoothing).log()

    def save(self, folder):
        save_file(self.counts, folder / "counts.safetensors")

    def restore(self, folder):
        self.counts = load_file(folder / "counts.safetensors")

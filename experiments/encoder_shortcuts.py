"""What early exits and 8-bit weights would save and cost the default classifier, on development rows.

    python experiments/encoder_shortcuts.py --data DIR [--cache FILE]

An exit is a head on the mean of an early layer. A row leaves there if the head is confident and finds it familiar.
The exits are simulated, so their gain is given in layers. The 8-bit layers round weights and inputs as a CPU without
VNNI must, to 7 and 8 bits, with a scale for each token so that a vector does not depend on its batch.
"""

import argparse
import csv
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from everlearn.classifier.head import CalibrationRow, Head, solve
from everlearn.classifier.ridge import choose_ridge
from everlearn.classifier.statistics import RidgeStatistics
from everlearn.components.random_features import RandomFourierFeatures
from everlearn.config import DEFAULT_ABSTAIN, Hardware
from everlearn.models import batching
from everlearn.models.sentence import DEFAULT_ENCODER, SentenceEncoder

EXITS, LAYERS = (0, 2, 4, 6), 12
Rows = list[tuple[str, str | None]]
"""Texts and their labels. An out-of-scope text has none."""


class RoundedLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(rounded(inputs, 127), self.weight, self.bias)


def rounded(values: Tensor, levels: int) -> Tensor:
    scale = values.abs().amax(dim=-1, keepdim=True) / levels
    return (values / scale).round() * scale


def data_sets(folder: Path) -> dict[str, tuple[Rows, Rows]]:
    def table(name: str) -> Rows:
        with (folder / "support" / name).open(encoding="utf-8", newline="") as file:
            return [(row["text"], row.get("label")) for row in csv.DictReader(file)]

    outside = [(text, None) for text, _ in table("clinc150/dev-out-of-scope.csv")]
    records = json.loads((folder / "CL_Benchmark/SC/SST-2/train.json").read_bytes())
    sst2 = [(row["sentence"].removeprefix("Text: ").strip(), row["label"]) for row in records]
    return {
        "CLINC150": (table("clinc150/train.csv")[::4], table("clinc150/dev.csv")[::2] + outside),
        "SST-2": (sst2[:1000], sst2[1000:1500] + outside),
    }


def layer_means(encoder: SentenceEncoder, rows: Rows) -> Tensor:
    """Return unit vectors, as (rows, 1 + layers, width)."""
    windows = [windows[0] for windows in encoder.windows([text for text, _ in rows], 1)]
    means = torch.zeros(len(rows), 1 + LAYERS, encoder.dimensions(0))
    for batch in batching.padded_batches([*map(len, windows)], 1024, 64):
        ids, mask = batching.pad([windows[index] for index in batch], encoder.tokens.pad_id, encoder.device)
        states = encoder.network.steps({"input_ids": ids, "attention_mask": mask.long()})["all_layer_embeddings"]
        means[batch] = torch.stack([(state * mask[..., None]).sum(dim=1) for state in states], dim=1)
    return normalize(means, dim=2)


def vectors(means: Tensor, depth: int) -> Tensor:
    return normalize(torch.cat([means[:, depth], means[:, depth // 2]], dim=1))


def fit(train: Tensor, rows: Rows, features: RandomFourierFeatures) -> Head:
    labels = [(label,) for _, label in rows]
    statistics = RidgeStatistics.from_rows(features, train, labels)
    calibration_rows = [CalibrationRow(train[index], [labels[index]]) for index in range(0, len(rows), 5)]
    return solve(statistics, features, choose_ridge(statistics), False, calibration_rows, balance=True)


def report(name: str, rows: Rows, head: Head, probabilities: Tensor, abstains: Tensor, layers: float) -> None:
    inside, (confidences, best) = torch.tensor([label is not None for _, label in rows]), probabilities.max(dim=1)
    right = torch.tensor([head.labels[index] == label for index, (_, label) in zip(best, rows, strict=True)])
    gaps = (confidences - right.float())[inside]
    error = torch.zeros(11).index_add_(0, (10 * confidences[inside]).long(), gaps).abs().sum() / len(gaps)
    shares = (right[inside].float().mean(), abstains[~inside].float().mean(), error)
    print(f"| {name} | {layers:.1f} |", " | ".join(f"{100 * share:.1f}" for share in shares), "|", flush=True)


def try_shortcuts(name: str, train: Rows, test: Rows, means: dict[str, Tensor]) -> None:
    features = RandomFourierFeatures(2 * means["train"].shape[2], 3072, 1.0)
    heads = {depth: fit(vectors(means["train"], depth), train, features) for depth in (*EXITS, LAYERS)}
    outputs = {depth: head(x := vectors(means["test"], depth), features(x)) for depth, head in heads.items()}
    full, threshold = heads[LAYERS], heads[LAYERS].threshold(DEFAULT_ABSTAIN)
    eight_bit = full(x := vectors(means["8-bit"], LAYERS), features(x))
    for title, (probabilities, familiarity) in {"No shortcut": outputs[LAYERS], "8 bits": eight_bit}.items():
        report(f"{name} | {title}", test, full, probabilities, familiarity < threshold, LAYERS)
    for confidence, share in ((0.8, 0.05), (0.9, 0.25), (0.98, 0.25), (0.98, 0.5)):
        probabilities, abstains = outputs[LAYERS].probabilities.clone(), outputs[LAYERS].familiarity < threshold
        layers = torch.full((len(test),), float(LAYERS))
        for depth in reversed(EXITS):
            early, familiarity = outputs[depth]
            leaves = (early.amax(dim=1) >= confidence) & (familiarity >= heads[depth].threshold(share))
            probabilities[leaves], abstains[leaves], layers[leaves] = early[leaves], False, depth
        title = f"Exit at confidence {confidence}, for the {1 - share:.0%} most familiar"
        report(f"{name} | {title}", test, full, probabilities, abstains, float(layers.mean()))


@torch.no_grad()
def main(data: Path, cache: Path | None) -> None:
    sets = data_sets(data)
    if not (means := load_file(cache) if cache and cache.exists() else {}):
        encoder = SentenceEncoder(DEFAULT_ENCODER, Hardware(device="cpu"))
        for name, (train, test) in sets.items():
            means |= {f"{name} train": layer_means(encoder, train), f"{name} test": layer_means(encoder, test)}
        for module in encoder.network.modules():
            if isinstance(module, nn.Linear):
                module.__class__, module.weight.data = RoundedLinear, rounded(module.weight, 63)
        means |= {f"{name} 8-bit": layer_means(encoder, test) for name, (_, test) in sets.items()}
        if cache:
            save_file(means, cache)
    print("| Data | Shortcut | Mean layers | Accuracy | Out-of-scope rows caught | Calibration error |")
    for name, (train, test) in sets.items():
        try_shortcuts(name, train, test, {part: means[f"{name} {part}"] for part in ("train", "test", "8-bit")})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, help="a file that keeps the layers' means between runs")
    main(**vars(parser.parse_args()))

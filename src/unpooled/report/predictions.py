"""Prediction models: how one was trained, and how well it predicts."""

from collections.abc import Iterator

from unpooled.report.blocks import Block, Table, Text
from unpooled.report.estimates import folded_records
from unpooled.report.layout import number
from unpooled.report.material import Material, Part


def training(material: Material, part: Part) -> Iterator[Block]:
    data = part.data
    text = f"{data['formula']}, by {data['model']}, {data['family']}, with {data['parameters']:,} parameters."
    if losses := [each["loss"] for each in data["history"] if "loss" in each]:
        text += f" The training loss went from {number(losses[0])} to {number(losses[-1])}."
    yield Text(text, title="Model")
    yield from folded_records("history", "Each round of training", data["history"])


def evaluation(material: Material, part: Part) -> Iterator[Block]:
    data = part.data
    text = f"AUC {data['auc']:.3f}; log-loss {data['log_loss']:.4f}; Brier score {data['brier']:.4f}."
    if data["auc_noise"]:
        text += f" Noise gives the AUC a standard error of {data['auc_noise']:.3f}."
    if folds := data["fold_aucs"]:
        text += f" Over {len(folds)} folds, the AUC runs from {min(folds):.3f} to {max(folds):.3f}."
    yield Text(text)
    rows = [[each["n"], number(each["predicted"]), number(each["observed"])] for each in data["calibration"]]
    caption = "Calibration, in groups from the lowest predicted risk up"
    yield Table("calibration", caption, ["N", "Predicted", "Observed"], rows, words=0)

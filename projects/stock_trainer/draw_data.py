"""Draws the day and night scenes that `my_project` registers."""

from pathlib import Path

from my_project import ROOT

from dgod_d2.data.generated import write_scenes

if __name__ == "__main__":
    if Path(ROOT).exists():
        raise SystemExit(f"{ROOT} exists already.")
    for seed, (split, count) in enumerate({"day": 400, "night": 200, "test": 100}.items()):
        print(write_scenes(Path(ROOT, f"{split}.json"), count, night=split != "day", seed=seed))
